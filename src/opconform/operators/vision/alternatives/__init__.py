"""Correct vision operators that take another way than torch does."""
