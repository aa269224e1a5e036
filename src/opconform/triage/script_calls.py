"""How a repro script spells a call."""

from __future__ import annotations

import torch

from opconform.cases.model import Call
from opconform.ops.invoke import Kernel, split_arguments, torch_function
from opconform.triage.script_inputs import source_of


class _Name(str):
    """Source, among values."""

    def __repr__(self) -> str:
        return str(self)


def torch_source(call: Call) -> str | None:
    op = f"conv{len(call.tensors['weight'].shape) - 2}d" if call.op == "npu_convolution" else call.op
    if op == "constant_pad_nd":
        return "torch.constant_pad_nd"
    return f"F.{op}" if torch_function(op) is getattr(torch.nn.functional, op, None) else None


def invocation_source(function: str, call: Call, tensors: dict[str, str], kernel: Kernel | None = None) -> str:
    """`tensors` holds each tensor's source. The arguments are passed as `kernel` takes them, or else as torch does."""
    arguments = {**call.args, **{name: _Name(tensors[name]) for name in call.tensors}}
    positional, keywords = split_arguments(call.op, arguments, kernel)
    parts = [*map(source_of, positional), *(f"{name}={source_of(value)}" for name, value in keywords.items())]
    return f"{function}({', '.join(parts)})"
