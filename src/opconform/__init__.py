"""Checks a device's PyTorch operators against the CPU."""

__version__ = "0.1.0"
