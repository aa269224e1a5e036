"""Correct convolutions that take another way than torch does."""
