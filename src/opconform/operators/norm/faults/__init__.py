"""Faulty norms, for the self-test."""
