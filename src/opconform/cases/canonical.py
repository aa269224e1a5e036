"""Checks a tensor's description, and reduces its spellings to one."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from opconform.cases.layouts import PERMUTED, layout_of
from opconform.cases.model import Fill, TensorSpec, literal
from opconform.cases.vocabulary import DTYPES, LAYOUTS
from opconform.errors import CaseError

MAX_RANK = 8
MAX_ELEMENTS = 2**40
WHOLE_FLOAT_LIMIT = 2**53


def is_int(value: object) -> bool:
    return type(value) is int


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def plain_number(value: float) -> float:
    """2.0 as 2. Negative zero stays as it is."""
    if isinstance(value, float) and value.is_integer() and abs(value) < WHOLE_FLOAT_LIMIT and str(value) != "-0.0":
        return int(value)
    return value


def canonical_tensor(tensor: TensorSpec) -> TensorSpec:
    shape, rank = tensor.shape, len(tensor.shape)
    if not all(is_int(size) and size >= 0 for size in shape):
        raise CaseError(f"sizes must be whole numbers from 0, not {literal(shape)}")
    if rank > MAX_RANK:
        raise CaseError(f"a tensor of rank {rank} is past the limit of {MAX_RANK}")
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise CaseError(f"{tensor.dtype}{list(shape)} is too large: the limit is 2^40 elements")
    name = layout_of(tensor.layout).name
    if rank < LAYOUTS.get(name, 0):
        raise CaseError(f"{name} needs rank {LAYOUTS[name]} or more, but the shape is {list(shape)}")
    if name == PERMUTED:
        tensor = replace(tensor, layout=_canonical_permutation(tensor.layout, rank))
    if tensor.strides is not None and (
        len(tensor.strides) != rank or not all(is_int(step) and 0 <= step <= MAX_ELEMENTS for step in tensor.strides)
    ):
        raise CaseError(f"strides() needs one whole number from 0 to 2^40 for each of the {rank} dimensions")
    if tensor.fill is None:
        return tensor
    return TensorSpec(tensor.dtype, shape, tensor.layout, _canonical_fill(tensor.fill, tensor.dtype), tensor.strides)


def _canonical_permutation(text: str, rank: int) -> str:
    layout = layout_of(text)
    order = tuple(axis + rank if axis < 0 else axis for axis in layout.order)
    if sorted(order) != list(range(rank)):
        raise CaseError(f"permuted() must name each of the {rank} dimensions once, not {literal(layout.order)}")
    is_row_major = order == tuple(range(rank))
    return str(layout._replace(name="contiguous" if is_row_major else PERMUTED, order=order))


def _canonical_fill(fill: Fill, dtype_name: str) -> Fill | None:
    dtype, kind = DTYPES[dtype_name], fill.kind
    if kind == "data":
        if len(fill.args) != 1 or not isinstance(fill.args[0], str):
            raise CaseError("data() takes the path of one .npy file, in quotes")
        return fill
    if dtype_name == "bool":
        fill = Fill(kind, tuple(int(each) if isinstance(each, bool) else each for each in fill.args))
    if not all(map(is_number, fill.args)):
        raise CaseError(f"{fill} takes numbers only")
    args = tuple(map(plain_number, fill.args))
    if kind in ("special", "spikes", "normal") and not dtype.is_float:
        raise CaseError(f"{kind}() needs a floating-point dtype, not {dtype_name}; use ints(lo,hi)")
    if kind == "special":
        if args:
            raise CaseError("special() takes no arguments")
        return fill
    if (kind == "ints" or not dtype.is_float) and not all(map(is_int, args)):
        raise CaseError(f"{fill} on {dtype_name} takes whole numbers only")
    if kind == "marks" and not _are_marks(args):
        raise CaseError("marks() takes a value, a step from 1, and whole numbers lo <= hi, as in marks(9,33,-3,3)")
    for value in (args[0], *args[2:]) if kind == "marks" else args:
        if math.isfinite(value) and not dtype.lowest <= value <= dtype.highest:
            raise CaseError(
                f"{value} in {fill} is outside the range of {dtype_name}, {dtype.lowest} to {dtype.highest}"
            )
    if kind == "spikes":
        if len(args) != 1:
            raise CaseError("spikes() takes one value, as in spikes(nan)")
        return Fill(kind, args)
    if kind == "marks":
        return Fill(kind, args)
    if kind == "values":
        if not args:
            raise CaseError("values() needs at least one value")
        return Fill(kind, args)
    return _canonical_range(kind, args, dtype_name)


def _are_marks(args: tuple[Any, ...]) -> bool:
    if len(args) != 4 or not all(is_int(each) and abs(each) < WHOLE_FLOAT_LIMIT for each in args[1:]):
        return False
    return args[1] >= 1 and args[2] <= args[3]


def _canonical_range(kind: str, args: tuple[Any, ...], dtype_name: str) -> Fill | None:
    dtype = DTYPES[dtype_name]
    if not args and kind != "ints":
        return Fill(kind, (0, 1)) if kind == "normal" else None
    if len(args) != 2 or not all(map(math.isfinite, args)):
        raise CaseError(f"{kind}() takes two finite numbers, as in {kind}(0,1)")
    if kind == "normal":
        if args[1] < 0:
            raise CaseError("normal(mean,std) needs a std of 0 or more")
        return Fill(kind, args)
    if args[0] > args[1]:
        raise CaseError(f"{kind}(lo,hi) needs lo <= hi; did you mean {kind}({args[1]},{args[0]})?")
    if not dtype.is_float:
        return None if args == (dtype.lowest, dtype.highest) else Fill("ints", args)
    if kind == "ints" and max(map(abs, args)) > WHOLE_FLOAT_LIMIT:
        raise CaseError(f"ints() on {dtype_name} goes up to 2^53; use uniform()")
    return None if (kind, args) == ("uniform", (-1, 1)) else Fill(kind, args)
