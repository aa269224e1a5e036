"""Turns the calls that a program makes into case lines."""
