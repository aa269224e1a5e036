"""Each operator's signature, and the one way to make a `Call`. No torch."""

from opconform.specs.calls import make_call, replace_call
from opconform.specs.registry import SPECS, get_spec, select_operators

__all__ = ["SPECS", "get_spec", "make_call", "replace_call", "select_operators"]
