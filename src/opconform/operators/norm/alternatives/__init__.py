"""Correct norms that take another way than torch does."""
