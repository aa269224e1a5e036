"""Turns failures into findings: group, shrink, explain, and write a script."""
