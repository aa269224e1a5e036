"""Compares the memory format of a kernel's results with that of torch's own on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from opconform.cases.geometry import geometry
from opconform.cases.layouts import layout_of
from opconform.cases.model import Call, TensorSpec, with_tensors
from opconform.cases.names import is_result, result_label
from opconform.engine.verdict import wrong
from opconform.numerics.evaluation import Operands, Tensors
from opconform.operators.invoke import USER_FUNCTIONS
from opconform.operators.reference import Reference
from opconform.results.model import Result, Symptom

CONTIGUOUS, CHANNELS_LAST = "contiguous", "channels_last"
_CHANNELS_LAST_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}

#: The formats that each result has. A tensor with dimensions of size 1 may have both, and a strided one has none.
Formats = dict[str, tuple[str, ...]]


def torch_format(name: str, rank: int) -> torch.memory_format:
    return torch.contiguous_format if name == CONTIGUOUS else _CHANNELS_LAST_BY_RANK[rank]


def formats_of(tensor: Tensor) -> tuple[str, ...]:
    last = _CHANNELS_LAST_BY_RANK.get(tensor.dim())
    formats = (CONTIGUOUS,) if tensor.is_contiguous() else ()
    return (*formats, CHANNELS_LAST) if last and tensor.is_contiguous(memory_format=last) else formats


def judged_formats(call: Call, results: Tensors) -> Formats:
    """Of the results, and of the first tensor's gradient. Autograd gives a parameter's gradient its own strides."""
    first, written = next(iter(call.tensors)), call.written.values()
    return {
        name: formats_of(each)
        for name, each in results.items()
        if (is_result(name) and name not in written) or name == first
    }


def in_doubt(call: Call, got: Formats) -> Formats:
    """Those that depend on what torch gives.

    Where the first tensor is not plainly channels-last, torch's own devices differ: contiguous is right then, and so is
    channels-last if any argument has it.
    """
    if _is_channels_last(call.input):
        return got
    odd = {name: formats for name, formats in got.items() if CONTIGUOUS not in formats}
    if odd and any(map(_passes_for_channels_last, call.all_tensors.values())):
        return {name: formats for name, formats in odd.items() if CHANNELS_LAST not in formats}
    return odd


def _passes_for_channels_last(tensor: TensorSpec) -> bool:
    strides = geometry(tensor.shape, tensor.layout, tensor.strides).strides
    if layout_of(tensor.layout).name == CHANNELS_LAST:
        return True
    return formats_of(torch.empty_strided(tensor.shape, strides, device="meta")) == (CHANNELS_LAST,)


def _is_channels_last(tensor: TensorSpec) -> bool:
    """Plainly so: its strides are no contiguous tensor's."""
    shape = tensor.shape
    has_both_axes = len(shape) in _CHANNELS_LAST_BY_RANK and shape[1] > 1 and max(shape[2:]) > 1 and 0 not in shape
    return has_both_axes and layout_of(tensor.layout).name == CHANNELS_LAST


def torchs_formats(call: Call, reference: Reference, operands: Operands) -> Formats:
    """Empty where torch cannot say. Only the first tensor keeps its strides: the CPU crashes on some others."""
    if reference.operator in USER_FUNCTIONS:
        return {}
    first, strided = next(iter(operands.tensors.items()))
    tensors = {name: each.contiguous() for name, each in operands.tensors.items()} | {first: strided.detach()}
    differentiates = first in operands.wrt and not call.written and not reference.harms_torch(operands.args)
    try:
        with torch.set_grad_enabled(differentiates):
            leaf = tensors[first].requires_grad_(differentiates)
            results = reference.results(with_tensors(operands.args, tensors))
            if differentiates:
                outputs = [results[name] for name in operands.incoming]
                (results[first],) = torch.autograd.grad(outputs, leaf, list(operands.incoming.values()))
    except RuntimeError:  # the CPU lacks the dtype, or refuses the layout
        return {}
    return judged_formats(call, results)


def odd_format(got: Formats, torchs: Formats) -> Result | None:
    for name, formats in got.items():
        if (expected := torchs.get(name)) and set(expected).isdisjoint(formats):
            has = formats[0] if formats else "neither contiguous nor channels_last"
            return wrong(Symptom.FORMAT, f"{result_label(name)}: it is {has}, where torch's is {expected[0]}", name)
    return None
