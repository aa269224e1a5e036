"""Reductions, scans and sorts that are wrong on purpose."""
