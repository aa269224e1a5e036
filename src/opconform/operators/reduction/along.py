"""Operators whose `dim` says which dimensions of their one tensor they work along. No torch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from opconform.cases.canonical import is_int
from opconform.cases.model import Arguments, Shape, TensorSpec
from opconform.cases.names import OUT
from opconform.declaration import FLOATS, Dtypes, Independent, Operator, Output, Param, Reduced, SameAs, Tensor
from opconform.declaration.binding import Arrangement, Binder, Binding, Dimensions, Slot
from opconform.declaration.readers import per_axis

#: The dimensions that are worked along; the others before the last of those; and the others after it.
LENGTH, OUTER, INNER = "length", "outer", "inner"
#: numpy's keywords, which torch takes too.
_ALIASES = {"x": "input", "a": "input", "axis": "dim", "keepdims": "keepdim"}


def one_or_several(value: Any) -> int | tuple[int, ...]:
    if is_int(value):
        return value
    if not isinstance(value, (tuple, list)) or not all(map(is_int, value)):
        raise TypeError("a whole number, or a tuple of them")
    return value[0] if len(value) == 1 else tuple(value)


@lru_cache(maxsize=1024)
def _arrangement(rank: int, dims: tuple[int, ...]) -> Arrangement:
    ranks, dimensions = dict.fromkeys((OUTER, LENGTH, INNER), 0), []
    for position in range(rank):
        axis = LENGTH if position in dims else INNER if dims and position > dims[-1] else OUTER
        dimensions.append(((axis, ranks[axis]),))
        ranks[axis] += 1
    steps = tuple(("input", position, slots) for position, slots in enumerate(dimensions))
    return Arrangement(ranks, {"input": tuple(dimensions)}, frozenset(), {}, steps)


class _DimBinder(Binder):
    """A pattern cannot say that the groups may be interleaved."""

    def __init__(self, operator: Along) -> None:
        super().__init__(operator.params, operator.patterns, operator.axes)
        self._operator = operator

    def bind(self, args: Arguments) -> Binding | None:
        shape, dims = args["input"].shape, self._operator.dims(args)
        if dims is None:
            return None
        arrangement = _arrangement(len(shape), dims)
        return Binding(arrangement, {slots[0]: shape[position] for _, position, slots in arrangement.steps})


class Along(Operator):
    """Its results keep the input's shape, as those of a scan or a sort do. `results` gives their dtypes."""

    #: Whether `dim=()` means every dimension, as it does for most of torch's reductions, or none.
    empty_dim_is_all = True

    def __init__(
        self,
        name: str,
        params: Mapping[str, Param],
        results: Mapping[str, Any],
        dtypes: Sequence[str] | Dtypes = FLOATS,
        **options: Any,
    ) -> None:
        pattern = f"*{OUTER} *{LENGTH} *{INNER}"
        super().__init__(
            name,
            params={"input": Tensor(pattern), **params},
            results={each: Output(pattern, dtype) for each, dtype in results.items()},
            axes={OUTER: Independent(), LENGTH: Reduced(), INNER: Independent()},
            dtypes={"T": dtypes, **({"R": SameAs("T")} if "dtype" in params else {})},
            **{"torch": f"torch.{name}", "has_out": len(results) == 1, "has_second_derivative": False, **options},
        )
        self.binder = _DimBinder(self)

    def bind(self, positional: Sequence[Any], keywords: Arguments) -> Arguments:
        renamed = {
            name if _ALIASES.get(name) in keywords else _ALIASES.get(name, name): each
            for name, each in keywords.items()
        }
        return super().bind(positional, renamed)

    def dims(self, args: Arguments) -> tuple[int, ...] | None:
        """The positions that it works along, in order. None if `dim` is out of range or repeats itself."""
        rank, dim = len(args["input"].shape), args["dim"]
        given = () if dim is None else per_axis(dim, 1)
        if not given:
            return tuple(range(rank)) if dim is None or self.empty_dim_is_all else ()
        limit = max(rank, 1)  # a 0-d tensor counts as having one dimension
        positions = sorted({each % limit for each in given if -limit <= each < limit})
        return tuple(positions[:rank]) if len(positions) == len(given) else None

    def length(self, args: Arguments) -> int:
        """How many elements are worked along together."""
        return math.prod(args["input"].shape[position] for position in self.dims(args) or ())

    def shape_of_results(self, args: Arguments, dims: tuple[int, ...]) -> Shape | None:
        return tuple(args["input"].shape)

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        dims = self.dims(args)
        shape = None if dims is None else self.shape_of_results(args, dims)
        return None if shape is None else dict.fromkeys(self.results, shape)

    def result_dimensions(self, args: Arguments, binding: Binding) -> dict[str, Dimensions]:
        return dict.fromkeys(self.results, binding.arrangement.dimensions["input"])

    def with_lower_ranks(self, args: Arguments) -> Iterator[Arguments]:
        tensor, dims, dim = args["input"], self.dims(args), args["dim"]
        rank = len(tensor.shape)
        for position, size in enumerate(tensor.shape if rank > 1 else ()):
            if size == 1 and dims != (position,):
                shorter = TensorSpec(tensor.dtype, tensor.shape[:position] + tensor.shape[position + 1 :])
                others = [each for each in per_axis(dim, 1) if dim is not None and each % rank != position]
                moved = tuple(
                    each - (each > position) if each >= 0 else each + (each + rank < position) for each in others
                )
                lowered = None if dim is None else one_or_several(moved)
                yield {**args, "input": replace(shorter, fill=tensor.fill), "dim": lowered}


class Reduction(Along):
    """It gives one value for all the elements that it works along."""

    def shape_of_results(self, args: Arguments, dims: tuple[int, ...]) -> Shape | None:
        sizes = enumerate(args["input"].shape)
        return tuple(
            1 if position in dims else size for position, size in sizes if args["keepdim"] or position not in dims
        )

    def result_dimensions(self, args: Arguments, binding: Binding) -> dict[str, Dimensions]:
        def is_kept(slots: tuple[Slot, ...]) -> bool:
            return args["keepdim"] or slots[0][0] != LENGTH

        return dict.fromkeys(self.results, tuple(filter(is_kept, binding.arrangement.dimensions["input"])))

    def stated_defaults(self, args: Arguments) -> Sequence[str]:
        return ("dim",) if args["dim"] is None and (args["keepdim"] or args.get(OUT) is not None) else ()
