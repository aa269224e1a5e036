"""Judges the calls of a running program on their real values, for `opconform watch`."""
