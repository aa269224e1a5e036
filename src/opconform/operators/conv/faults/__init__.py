"""Faulty convolutions, for the self-test."""
