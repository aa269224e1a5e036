"""Faulty pools, for the self-test."""
