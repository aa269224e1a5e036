"""Correct kernels that take another way than torch does."""
