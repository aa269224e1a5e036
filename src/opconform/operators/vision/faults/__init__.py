"""Faulty vision operators, for the self-test."""
