"""Reductions, scans and sorts: operators that work along some dimensions of one tensor."""
