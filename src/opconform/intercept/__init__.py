"""The one place that recognises a torch call as one of our operators, for use inside a `TorchFunctionMode`."""

from opconform.intercept.calls import describe_call, recognise, torch_name

__all__ = ["describe_call", "recognise", "torch_name"]
