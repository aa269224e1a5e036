"""Operators that pick, place, join, select and cast elements."""
