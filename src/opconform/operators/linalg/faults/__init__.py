"""Faulty products of matrices, for the self-test."""
