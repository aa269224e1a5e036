"""Faulty sorts and topks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.reduction.faults.common import in_rows
from opconform.operators.reduction.views import as_rows, from_rows, height, is_inner, length
from opconform.operators.tricks import GITHUB, Change, as_dense, has_empty_tensor, is_transposed, wrapped
from opconform.operators.variants import fault


def _with_indices(call: Invocation, change: Change, *, when: object) -> Any:
    """The values and their gradient are right, and `change` spoils the rows of indices."""
    result = call.correct()
    if not when or has_empty_tensor(call) or not call.args.get("k", 1):
        return result
    spoil = in_rows(call, change)
    return spoil(result) if call.op == "argsort" else (result[0], spoil(result[1]))


def _ranked_by(call: Invocation, order: Callable[[Tensor], Tensor], *, when: object) -> Any:
    """`order` gives the indices from the rows, and the values and their gradient follow those."""
    result = call.correct()
    if not when or has_empty_tensor(call):
        return result
    indices = order(as_rows(call).detach())
    if call.op == "argsort":
        return from_rows(call, indices)
    return from_rows(call, as_rows(call).gather(1, indices)), from_rows(call, indices)


@fault(
    "topk",
    kind="special-values",
    witness="topk(bf16[512,2].values(nan), 1)",
    source=GITHUB + "intel/torch-xpu-ops/issues/4839",
)
def topk_gives_nan_no_index(call: Invocation) -> Any:
    """From 512 slices on, a slice of NaN gets the index -1."""

    def unset(indices: Tensor) -> Tensor:
        return indices.masked_fill(as_rows(call).isnan().all(1, keepdim=True), -1)

    return _with_indices(call, unset, when=height(call) >= 512)


@fault("topk", kind="layout", witness="topk(f32[3,4].transposed, 2)", source=GITHUB + "flagos-ai/Torch-FL/issues/173")
def topk_ignores_strides(call: Invocation) -> Any:
    """A transposed input is read as if it were contiguous."""
    return call.correct(input=as_dense(call.input)) if is_transposed(call.input) else call.correct()


@fault("topk", kind="ties", witness="topk(f32[3].values(1), 2)")
def topk_repeats_the_index_of_a_tie(call: Invocation) -> Any:
    """Each index is found by looking for its value, so equal values get the same one."""

    def looked_up(indices: Tensor) -> Tensor:
        rows = as_rows(call)
        holds = rows[:, None] == rows.gather(1, indices)[..., None]
        return holds.byte().argmax(2).where(holds.any(2), indices)

    return _with_indices(call, looked_up, when=call.k <= 8)


@fault("topk", kind="parameters", witness="topk(f32[9], 5, sorted=False)")
def topk_unsorted_indices_lose_their_values(call: Invocation) -> Any:
    """With sorted=False the indices come in the input's order, and the values do not."""
    return _with_indices(call, lambda indices: indices.sort().values, when=not call.sorted)


@fault("topk", kind="shape-path", witness="topk(f32[1025], 40)")
def topk_takes_32_from_each_block(call: Invocation) -> Any:
    """The first pass keeps 32 candidates from each block of 1,024, however large k is."""

    def from_candidates(rows: Tensor) -> Tensor:
        blocks = rows.split(1024, 1)
        places = torch.cat([each.argsort(dim=1, descending=call.largest).argsort(1) for each in blocks], 1)
        order = rows.argsort(dim=1, descending=call.largest)
        return order.gather(1, (places.gather(1, order) >= 32).argsort(dim=1, stable=True))[:, : call.k]

    return _ranked_by(call, from_candidates, when=length(call) > 1024 and call.k > 32)


@fault("sort", "topk", kind="ties", witness="grad(sort(f32[2].values(1)))")
def backward_breaks_ties_its_own_way(call: Invocation) -> Any:
    """The backward pass sorts again, and takes equal values in another order than the returned indices have."""
    descending = call.largest if call.op == "topk" else call.descending

    def last_first(rows: Tensor) -> Tensor:
        return (length(call) - 1 - rows.flip(1).argsort(dim=1, descending=descending, stable=True))[
            :, : call.args.get("k")
        ]

    values = _ranked_by(call, last_first, when=call.args.get("sorted", True))[0]
    return values, call.correct()[1]


@fault("sort", "argsort", kind="ties", witness="argsort(f32[2].values(1), descending=True, stable=True)")
def stable_descending_is_a_flip(call: Invocation) -> Any:
    """A descending sort is the ascending one reversed, which reverses equal values too."""
    return _ranked_by(call, lambda rows: rows.argsort(dim=1, stable=True).flip(1), when=call.descending)


@fault("sort", "argsort", kind="special-values", witness="argsort(f32[2].values(0,-0.0), stable=True)")
def radix_sort_parts_the_zeros(call: Invocation) -> Any:
    """Floats are sorted by their bits, so -0 comes before 0."""

    def by_bits(rows: Tensor) -> Tensor:
        keys = rows.double().masked_fill((rows == 0) & rows.signbit(), -1e-300)
        return keys.argsort(dim=1, descending=call.descending, stable=True)

    return _ranked_by(call, by_bits, when=call.input.is_floating_point())


@fault(
    "sort",
    "argsort",
    kind="integer",
    witness="argsort(i64[2].values(4294967296,1))",
    source=GITHUB + "flagos-ai/FlagGems/pull/519",
)
def sort_compares_int64_as_int32(call: Invocation) -> Any:
    """int64 keys are cut to 32 bits."""

    def by_low_bits(rows: Tensor) -> Tensor:
        return rows.int().argsort(dim=1, descending=call.descending, stable=True)

    return _ranked_by(call, by_low_bits, when=call.input.dtype == torch.int64)


@fault("sort", "argsort", kind="size-16bit", witness="argsort(f32[3,65600], 0)")
def sort_of_columns_wraps(call: Invocation) -> Any:
    """Along an outer dimension, the column's index is kept in 16 bits."""
    return _with_indices(call, wrapped(0, 2**16), when=height(call) > 2**16 and not is_inner(call))
