"""Watches the torch calls of someone else's code, and recognises those that are our operators."""

from opconform.intercept.calls import describe_call, recognise, torch_name

__all__ = ["describe_call", "recognise", "torch_name"]
