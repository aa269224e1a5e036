"""Correct kernels that compute each element's offset themselves, and add repeated indices in other orders."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.declaration.promotion import result_type
from opconform.operators.algorithms import algorithm, require, working
from opconform.operators.indexing.casts import rounded_to_odd
from opconform.operators.indexing.subscripts import is_mask
from opconform.operators.invocation import Invocation
from opconform.tensors.values import TORCH_DTYPES


class _Replaced(torch.autograd.Function):
    """Gives `values` in the place of `source`, whose gradient is multiplied by `scale`, if there is one."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, values: Tensor, scale: Tensor | None) -> Tensor:
        ctx.scale = scale
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.scale is not None:  # as in torch, a second derivative knows nothing of the scale
            gradient = _Replaced.apply(gradient, gradient.detach() * ctx.scale, None)
        return gradient, None, None


def _coordinates(shape: Shape) -> list[Tensor]:
    return [torch.arange(size).view(-1, *[1] * (len(shape) - dim - 1)) for dim, size in enumerate(shape)]


def _row_major(coordinates: list[Tensor], sizes: Shape) -> Tensor:
    offsets = torch.zeros((), dtype=torch.int64)
    for coordinate, size in zip(coordinates, sizes, strict=True):
        offsets = offsets * size + coordinate
    return offsets


def _offsets(call: Invocation) -> Tensor:
    """In the flat input, of each element that the call reads or writes."""
    sizes = tuple(call.input.shape) or (1,)
    if "indices" in call.args:
        picks = [each for one in call.indices for each in (one.nonzero().unbind(1) if is_mask(one) else (one,))]
        rest = sizes[len(picks) :]
        leading = [(each.long() % size).view((*each.shape, *[1] * len(rest))) for each, size in zip(picks, sizes)]
        return _row_major([*leading, *_coordinates(rest)], sizes)
    dim, index = call.dim % len(sizes), torch.atleast_1d(call.index).long()
    if call.op.startswith("index_"):
        coordinates, index = _coordinates(sizes), index.reshape(-1, *[1] * (len(sizes) - dim - 1))
    else:
        coordinates = _coordinates(tuple(index.shape))
    return _row_major([*coordinates[:dim], index, *coordinates[dim + 1 :]], sizes)


def _taken(tensor: Tensor, offsets: Tensor) -> Tensor:
    """Its backward pass adds one term after another, from the last to the first."""
    return working(tensor).flatten().index_select(0, offsets.flatten().flip(0)).flip(0).view(offsets.shape)


@algorithm("gather", "index_select", "index", integers=True)
def picks_by_flat_offsets(call: Invocation, shape: Shape) -> Tensor:
    """Reads at flat offsets. The gradient is added by float32 atomics, in the reverse order."""
    return _taken(call.input, _offsets(call))


@algorithm("embedding", integers=True)
def embedding_scales_each_token(call: Invocation, shape: Shape) -> Tensor:
    """Scales each token's gradient before adding it, and rounds the scale of `max_norm` to the weight's dtype."""
    tokens, weight = call.input.long(), call.weight
    table = working(weight)
    if call.max_norm is not None:
        norms = (table.detach().abs() ** call.norm_type).sum(1, keepdim=True) ** (1 / call.norm_type)
        require(math.isfinite(call.norm_type) and norms.isfinite().all())
        is_long = (norms > call.max_norm) & (torch.bincount(tokens.flatten(), minlength=len(table)) > 0)[:, None]
        scale = (call.max_norm / (norms + 1e-7)).to(weight.dtype).where(is_long, 1)
        call.updates = {"weight": weight.detach() * scale}
        table = _Replaced.apply(table, working(call.updates["weight"]), None)
    rows = _taken(table, tokens[..., None] * shape[-1] + torch.arange(shape[-1]))
    if call.scale_grad_by_freq and rows.requires_grad:
        counts = torch.bincount(tokens.flatten())[tokens][..., None]
        rows = _Replaced.apply(rows, rows.detach(), 1 / counts.to(rows.dtype))
    if call.padding_idx is not None:
        rows = torch.where((tokens == call.padding_idx % len(table))[..., None], rows.detach(), rows)
    return rows


def _writes(call: Invocation) -> tuple[Tensor, Tensor]:
    """The offset and the value of each write."""
    offsets = _offsets(call)
    if call.op == "index_put":
        values = working(call.values).expand(offsets.shape)
    elif call.op == "index_add":
        require(call.alpha == 1 or call.input.is_floating_point())
        values = working(call.source) if call.alpha == 1 else working(call.source) * call.alpha
    elif isinstance(call.src, Tensor):
        values = working(torch.atleast_1d(call.src))[tuple(map(slice, offsets.shape))]
    else:
        values = working(call.input.new_empty(offsets.shape).fill_(call.src))
    return offsets.flatten(), values.flatten()


@algorithm("scatter", "scatter_add", "index_add", "index_put", integers=True)
def writes_by_sorted_segments(call: Invocation, shape: Shape) -> Tensor:
    """Sorts the writes by their offset, combines those of each place in float32, and meets the input last."""
    (offsets, values), flat = _writes(call), working(call.input).flatten()
    offsets, order = offsets.sort(stable=True)
    mode = call.args.get("reduce", "add" if call.args.get("accumulate", True) else None)
    if mode is None:
        return flat.scatter(0, offsets, values[order])
    if mode == "add":
        return flat + torch.zeros_like(flat).index_add(0, offsets, values[order])
    require(flat.is_floating_point())
    return flat * torch.ones_like(flat).scatter_reduce(0, offsets, values[order], "prod")


@algorithm("scatter_add", "index_add", integers=True)
def sums_by_atomics_in_reverse(call: Invocation, shape: Shape) -> Tensor:
    """Adds each value to a float32 copy of the input, from the last to the first."""
    offsets, values = _writes(call)
    return working(call.input).flatten().index_add(0, offsets.flip(0), values.flip(0))


def _promoted(*operands: Any) -> list[Tensor]:
    dtype = TORCH_DTYPES[result_type(*operands)]
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return [(each if isinstance(each, Tensor) else torch.tensor(each, dtype=wide)).to(dtype) for each in operands]


@algorithm("cat", "stack", integers=True)
def joins_by_slices(call: Invocation, shape: Shape) -> Tensor:
    """Casts each member, and copies it into its slice of the output."""
    members = [working(each) for each in _promoted(*call.tensors)]
    output, start = members[0].new_zeros(shape), 0
    for member in members:
        member = member.unsqueeze(call.dim) if call.op == "stack" else member
        output.narrow(call.dim, start, member.shape[call.dim]).copy_(member)
        start += member.shape[call.dim]
    return output


@algorithm("tile", integers=True)
def tile_by_remainders(call: Invocation, shape: Shape) -> Tensor:
    """Each output reads the input at the remainders of its coordinates."""
    sizes = (1,) * (len(shape) - call.input.dim()) + tuple(call.input.shape)
    return _taken(call.input, _row_major([each % size for each, size in zip(_coordinates(shape), sizes)], sizes))


@algorithm("tril", "triu", integers=True)
def triangle_by_coordinates(call: Invocation, shape: Shape) -> Tensor:
    """Compares each element's column and row."""
    rows, columns = _coordinates(shape[-2:])
    is_kept = columns - rows <= call.diagonal if call.op == "tril" else columns - rows >= call.diagonal
    return torch.where(is_kept, call.input, call.input.new_zeros(()))


@algorithm("where", "masked_fill", integers=True)
def selects_by_lookup(call: Invocation, shape: Shape) -> Tensor:
    """Puts both candidates side by side, and lets the mask be the index."""
    if call.op == "where":
        mask, candidates = call.condition, _promoted(call.other, call.input)
    else:
        value = call.value if isinstance(call.value, Tensor) else call.input.new_empty(()).fill_(call.value)
        mask, candidates = call.mask, [call.input, value.to(call.input.dtype)]
    both = torch.stack([working(each).expand(shape) for each in candidates])
    return both.gather(0, mask.bool().long().expand(1, *shape))


@algorithm("copy_", integers=True)
def cast_rounds_once_and_saturates(call: Invocation, shape: Shape) -> Tensor:
    """Rounds float64 to a half directly, saturates integers, and gives NaN where float8_e4m3fn overflows."""
    source, dtype = call.src, call.input.dtype
    require(isinstance(source, Tensor) and source.is_floating_point())
    wide = source.double()
    if dtype.is_floating_point and dtype.itemsize < 4:
        values = rounded_to_odd(wide.detach())
        values = values.where(values.abs() <= 464, math.nan) if dtype == torch.float8_e4m3fn else values
        wide = _Replaced.apply(wide, values.double(), None)
    elif not dtype.is_floating_point and dtype != torch.bool:
        wide = wide.nan_to_num(0).clamp(torch.iinfo(dtype).min, math.nextafter(torch.iinfo(dtype).max + 1, 0))
    return (call.input.double() if dtype.is_floating_point else call.input).clone().copy_(wide)
