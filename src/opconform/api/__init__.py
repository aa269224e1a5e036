"""Checking cases from Python. Torch is imported only for a backend that runs in this process."""

from opconform.api.checking import assert_conforms, check, check_cases
from opconform.api.outcome import Outcome

__all__ = ["Outcome", "assert_conforms", "check", "check_cases"]
