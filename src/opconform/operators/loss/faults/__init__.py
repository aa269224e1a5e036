"""Faulty losses, for the self-test."""
