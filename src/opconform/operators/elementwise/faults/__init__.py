"""Faulty elementwise kernels."""
