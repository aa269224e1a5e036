"""Faulty kernels that a suite should catch, and correct ones that it must pass."""
