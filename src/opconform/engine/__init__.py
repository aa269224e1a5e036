"""Runs cases: one in this process, or many in workers."""
