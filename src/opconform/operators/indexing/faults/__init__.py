"""Faulty indexing kernels, for the self-test."""
