"""Faulty activations, for the self-test."""
