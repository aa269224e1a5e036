"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from opconform.cases.model import Arguments, Call, Shape, TensorSpec
from opconform.cases.names import OUTPUT
from opconform.declaration import FLOATS, Flag, Independent, Number, Operator, Output, Reduced, SameAs, Tensor
from opconform.declaration.binding import reshaped
from opconform.errors import CaseError

QUERY, KEY, VALUE, MASK = "query", "key", "value", "attn_mask"
HEADS, GROUP, QUERIES, KEYS, HEAD_SIZE, VALUE_SIZE = "heads", "group", "queries", "keys", "head size", "value size"
#: What one score costs beside its products, in products.
_SCORE_COST = 48


class MaskDtypes(SameAs):
    def choices(self, leader: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys((leader, "bool", "f32")))


def _broadcast(*shapes: Shape) -> Shape | None:
    sizes = []
    for axis in range(-max(map(len, shapes)), 0):
        found = {shape[axis] for shape in shapes if -axis <= len(shape)} - {1}
        if len(found) > 1:
            return None
        sizes.append(found.pop() if found else 1)
    return tuple(sizes)


def scale_of(args: Arguments) -> float:
    return 1 / math.sqrt(args[QUERY].shape[-1] or 1) if args["scale"] is None else args["scale"]


class Attention(Operator):
    """Patterns cannot say that one head of keys serves a group of query heads, so it works out its sizes itself."""

    def __init__(self) -> None:
        super().__init__(
            "scaled_dot_product_attention",
            params={
                QUERY: Tensor("*batch *heads queries head_size", broadcasts=True),
                KEY: Tensor("*batch *key_heads keys head_size", broadcasts=True),
                VALUE: Tensor("*batch *key_heads keys value_size", broadcasts=True),
                MASK: Tensor("*batch *heads queries keys", "M", None, broadcasts=True),
                "dropout_p": Number(0),
                "is_causal": Flag(),
                "scale": Number(None),
                "enable_gqa": Flag(),
            },
            results={"output": Output("*batch *heads queries value_size")},
            axes={
                "batch": Independent(),
                "heads": Reduced(ranks=lambda args: int(len(args[QUERY].shape) > 2)),
                "key_heads": Reduced(ranks="heads"),
                "queries": Reduced(),  # a causal row depends on its position
                "keys": Reduced(),
                "head_size": Reduced(),
                "value_size": Reduced(),
            },
            dtypes={"T": FLOATS, "M": MaskDtypes("T", or_for_halves="f32")},
            has_second_derivative=False,  # fused kernels have none
        )

    def canonical(self, args: Arguments) -> Arguments:
        checked = super().canonical(args)
        if checked["dropout_p"] != 0:
            raise CaseError(f"{self.name}: dropout is random, so only dropout_p=0 can be judged; leave dropout_p out")
        return checked | {"dropout_p": 0}

    def check_dtypes(self, tensors: Mapping[str, Any]) -> None:
        super().check_dtypes({name: each for name, each in tensors.items() if (name, each.dtype) != (MASK, "bool")})

    def optional_dtypes(self, call: Call) -> str | None:
        return None if call.args[MASK] and call.args[MASK].dtype == "bool" else super().optional_dtypes(call)

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        query, key, value = (tuple(args[name].shape) for name in (QUERY, KEY, VALUE))
        if min(map(len, (query, key, value))) < 2 + args["enable_gqa"] or query[-1] != key[-1] or key[-2] != value[-2]:
            return None
        if args["enable_gqa"]:
            if any(each[-3] != query[-3] and (not each[-3] or query[-3] % each[-3]) for each in (key, value)):
                return None
            key, value = ((*each[:-3], query[-3], *each[-2:]) for each in (key, value))
        outer = _broadcast(query[:-2], key[:-2])
        if outer is None or (batch := _broadcast(outer, value[:-2])) is None:
            return None
        scores = (*outer, query[-2], key[-2])
        if args[MASK] is not None and (args["is_causal"] or _broadcast(scores, tuple(args[MASK].shape)) != scores):
            return None
        return {OUTPUT: (*batch, query[-2], value[-1])}

    def group(self, args: Arguments) -> int | None:
        """How many query heads share one head of keys and values. None where those two differ in that."""
        if not args["enable_gqa"]:
            return 1
        query, key, value = (args[name].shape[-3] for name in (QUERY, KEY, VALUE))
        return query // key if key == value and query else None

    def _outer_names(self, rank: int) -> list[str]:
        """Of the axes before the last two."""
        return [*(f"dimension {axis}" for axis in range(rank - 4)), "batch", HEADS][-(rank - 2) :] if rank > 2 else []

    def extents(self, args: Arguments) -> dict[str, int]:
        """`heads` counts those of the keys. A value size that equals the head size changes with it."""
        if (shape := self.output_shape(args)) is None:
            return {}
        sizes, group = dict(zip(self._outer_names(len(shape)), shape)), self.group(args)
        if group is None:
            del sizes[HEADS]
        elif args["enable_gqa"]:
            sizes |= {HEADS: shape[-3] // group, GROUP: group}
        sizes |= {QUERIES: shape[-2], KEYS: args[KEY].shape[-2], HEAD_SIZE: args[KEY].shape[-1]}
        return sizes if shape[-1] == sizes[HEAD_SIZE] else sizes | {VALUE_SIZE: shape[-1]}

    def _shapes(self, sizes: Mapping[str, int], output: Shape) -> dict[str, Shape]:
        """Of each tensor, were it not broadcast. 0 stands for heads that are no extent."""
        outer = [sizes.get(name, 0) for name in self._outer_names(len(output))]
        grouped = [*outer[:-1], outer[-1] * sizes[GROUP]] if GROUP in sizes else outer
        return {
            QUERY: (*grouped, sizes[QUERIES], sizes[HEAD_SIZE]),
            KEY: (*outer, sizes[KEYS], sizes[HEAD_SIZE]),
            VALUE: (*outer, sizes[KEYS], sizes.get(VALUE_SIZE, sizes[HEAD_SIZE])),
            MASK: (*grouped, sizes[QUERIES], sizes[KEYS]),
        }

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        if (output := self.output_shape(args)) is None:
            return args
        old, new, changed = self._shapes(self.extents(args), output), self._shapes(extents, output), dict(args)
        for name in (name for name in old if args[name] is not None):
            axes = zip(args[name].shape[::-1], old[name][::-1], new[name][::-1])
            shape = tuple(after if size == before else size for size, before, after in axes)
            changed[name] = reshaped(args[name], shape[::-1])
        return changed

    def with_lower_ranks(self, args: Arguments) -> Iterator[Arguments]:
        """Down to a batch of heads, which is what fused kernels take."""
        shape = self.output_shape(args)
        if shape is not None and len(shape) > 4 and shape[0] == 1:
            yield {
                name: replace(each, shape=each.shape[1:], layout="contiguous", strides=None)
                if isinstance(each, TensorSpec) and len(each.shape) == len(shape)
                else each
                for name, each in args.items()
            }

    def separate_axes(self, args: Arguments, wrt: tuple[str, ...]) -> dict[int, int]:
        """The outer axes along which no gradient is summed, counted from the end, each with its number of parts."""
        shape, parts = self.output_shape(args) or (), {}
        for axis in range(-len(shape), -2):
            group = self.group(args) if axis == -3 else 1
            sizes = [args[name].shape[axis] if -axis <= len(args[name].shape) else 1 for name in wrt]
            if group and 1 not in sizes:
                parts[axis] = shape[axis] // group
        return parts

    def pieces(self, call: Call) -> int:
        return math.prod(self.separate_axes(call.args, call.differentiated).values())

    def terms(self, args: Arguments) -> int:
        (*_, keys, size), value_size = args[KEY].shape, args[VALUE].shape[-1]
        return keys * (size + value_size + _SCORE_COST) // max(value_size, 1)


ATTENTION = Attention()
OPERATORS = [ATTENTION]
