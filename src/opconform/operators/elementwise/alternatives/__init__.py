"""Correct elementwise kernels."""
