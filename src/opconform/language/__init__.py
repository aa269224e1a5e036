"""Reads case lines and case files. Nothing in them is ever executed. No torch."""

from opconform.language.files import read_cases
from opconform.language.lines import parse_case, parse_line

__all__ = ["parse_case", "parse_line", "read_cases"]
