"""Operators that pick, place, join, select and cast elements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opconform.cases.model import Arguments, Call, ResultSpec, Shape
from opconform.cases.names import OUTPUT
from opconform.declaration import (
    FLOATS,
    FP8,
    INTEGERS,
    Choice,
    Computed,
    Dim,
    Dtypes,
    Flag,
    Independent,
    Index,
    Integer,
    Mask,
    Number,
    Operator,
    Output,
    Param,
    Reduced,
    SameAs,
    Tensor,
    Tensors,
)
from opconform.declaration.operator import COPY_DATA, SUM_DATA
from opconform.declaration.promotion import Operand, is_scalar, promoted
from opconform.declaration.readers import integers
from opconform.operators.indexing.base import Moving, position
from opconform.operators.indexing.subscripts import Subscripting

#: The dtypes of an operator that torch has for fp8 too, and those of the others.
STORED = Dtypes((*FLOATS, *INTEGERS, "bool"), optional=FP8)
COMPUTED = Dtypes(STORED.usual)
POSITIONS = Dtypes(("i64", "i32"))
#: Older versions of torch gather and scatter by int64 only.
WIDE_POSITIONS = Dtypes(("i64",), optional=("i32",))
SUBSCRIPTS = Dtypes(POSITIONS.usual, rare=("bool", "u8"))
#: The last two are for gradients, which are sums.
PICKED_DATA = (*COPY_DATA, "whole", "positive")

_ALONG, _PICKS = "*before along *after", "*before picks *after"
_AROUND = {"before": Independent(ranks=(1, 0, 2, 3)), "after": Independent(ranks=(0, 1, 2, 3))}
_ELEMENTS = {"elements": Independent(ranks=(2, 1, 4, 3, 0))}


class Embedding(Moving):
    def reaches(self, args: Arguments) -> dict[str, int]:
        return {"input": args["weight"].shape[0]} if args["weight"].shape else {}

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        shapes, padding = super().result_shapes(args), args["padding_idx"]
        return (
            shapes
            if shapes and (not padding or -args["weight"].shape[0] <= padding < args["weight"].shape[0])
            else None
        )

    def differentiable(self, tensors: Mapping[str, Any], results: Mapping[str, ResultSpec]) -> tuple[str, ...]:
        """The weight has a gradient even where `max_norm` rewrites it."""
        return super().differentiable(tensors, {OUTPUT: results[OUTPUT]})

    def pieces(self, call: Call) -> int:
        return max(call.args["weight"].shape[1], 1) if call.args["max_norm"] is None else 1


class IndexedAlong(Moving):
    """It has an `index` into the dimension `dim` of its input."""

    def reaches(self, args: Arguments) -> dict[str, int]:
        dim = position(args["dim"], len(args["input"].shape))
        return {} if dim is None else {"index": _sizes(args["input"])[dim]}


def _sizes(tensor: Any) -> Shape:
    """A 0-d tensor counts as one of a single element."""
    return tuple(tensor.shape) or (1,)


def _lies_within(index: Any, tensor: Any, but: int | None = None) -> bool:
    """An empty index is not checked at all."""
    pairs = enumerate(zip(_sizes(index), _sizes(tensor)))
    fits = len(_sizes(index)) == len(_sizes(tensor)) and all(own <= size for at, (own, size) in pairs if at != but)
    return fits or 0 in index.shape


class Gather(IndexedAlong):
    def irregular_shape(self, args: Arguments) -> Shape | None:
        """The index may be smaller than the input in any dimension."""
        dim = position(args["dim"], len(args["input"].shape))
        fits = dim is not None and _lies_within(args["index"], args["input"], dim)
        return tuple(args["index"].shape) if fits else None


class Scatter(Gather):
    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        """The source may also be larger than the index, but it does not broadcast."""
        fits = self.is_in_range(args) and self.irregular_shape(args) is not None
        fits = fits and (is_scalar(args["src"]) or _lies_within(args["index"], args["src"]))
        return {OUTPUT: tuple(args["input"].shape)} if fits else None

    def result_specs(self, args: Arguments) -> dict[str, ResultSpec]:
        specs = super().result_specs(args)
        return specs if args.get("reduce") is None else {OUTPUT: specs[OUTPUT]._replace(differentiable=False)}

    def differentiable(self, tensors: Mapping[str, Any], results: Mapping[str, ResultSpec]) -> tuple[str, ...]:
        """torch has the source's gradient only where it has the shape of the index."""
        names = super().differentiable(tensors, results)
        return tuple(name for name in names if name != "src" or tensors[name].shape == tensors["index"].shape)


class IndexSelect(IndexedAlong):
    def irregular_shape(self, args: Arguments) -> Shape | None:
        """With a 0-d index or input."""
        shape, dim = tuple(args["input"].shape), position(args["dim"], len(args["input"].shape))
        if dim is None or _sizes(args["index"]) != (1,):
            return None
        return shape and (*shape[:dim], 1, *shape[dim + 1 :])


class IndexAdd(IndexSelect):
    def irregular_shape(self, args: Arguments) -> Shape | None:
        return tuple(args["input"].shape) if super().irregular_shape(args) == tuple(args["source"].shape) else None


class Cat(Moving):
    def irregular_shape(self, args: Arguments) -> Shape | None:
        """A member of the shape [0] is skipped, whatever the rank of the others."""
        members = tuple(each for each in args["tensors"] if tuple(each.shape) != (0,))
        if len(members) == len(args["tensors"]):
            return None
        return self.output_shape({**args, "tensors": members}) if members else (0,)


class Stack(Moving):
    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        return None if _stacked_at(args) != position(args["dim"], _rank(args) + 1) else super().result_shapes(args)


def _rank(args: Arguments) -> int:
    return len(args["tensors"][0].shape)


def _stacked_at(args: Arguments) -> int:
    return args["dim"] % (_rank(args) + 1)


def _tiled(args: Arguments, axes: dict[str, Shape]) -> Shape:
    rank = max(len(args["dims"]), len(axes["elements"]))
    sizes, counts = ((1,) * (rank - len(each)) + tuple(each) for each in (axes["elements"], args["dims"]))
    return tuple(size * count if count >= 0 else count for size, count in zip(sizes, counts))


class Triangle(Moving):
    def __init__(self, name: str) -> None:
        super().__init__(
            name,
            params={"input": Tensor("*batch rows columns"), "diagonal": Integer(0, least=0)},
            results={"output": Output("*batch rows columns")},
            axes={"batch": Independent(ranks=(0, 1, 2, 3)), "rows": Reduced(), "columns": Reduced()},
            dtypes={"T": COMPUTED},
            data=COPY_DATA,
            torch=f"torch.{name}",
            kin="triangle",
            has_out=True,
            has_in_place=True,
        )

    def pieces(self, call: Call) -> int:
        return max(super().pieces(call) * call.input.shape[-2], 1)


def _scatter(name: str, params: dict[str, Param], **details: Any) -> Operator:
    return Scatter(
        name,
        params={"input": Tensor(_ALONG), "dim": Dim("along"), "index": Index(_PICKS, "along", "I"), **params},
        results={"output": Output(_ALONG)},
        axes={**_AROUND, "along": Reduced(), "picks": Reduced()},
        dtypes={"T": COMPUTED, "I": WIDE_POSITIONS},
        torch=f"torch.{name}",
        has_out=True,
        has_in_place=True,
        **details,
    )


_INDEXED = Reduced(ranks=lambda args: len(args["indices"]))
_PICK_RANKS = (1, 2, 0, 3)

OPERATORS: list[Operator] = [
    Embedding(
        "embedding",
        params={
            "input": Index("*tokens", "vocabulary", "I"),
            "weight": Tensor("vocabulary features"),
            "padding_idx": Integer(None, least=0),
            "max_norm": Number(None, (1, 0.5)),
            "norm_type": Number(2, (1, 3)),
            "scale_grad_by_freq": Flag(),
            "sparse": Flag(),
        },
        results={
            "output": Output("*tokens features"),
            "weight": Output("vocabulary features", when="max_norm", updates="weight"),
        },
        # `scale_grad_by_freq` ties the tokens together, and `max_norm` the features.
        axes={"tokens": Reduced(ranks=(2, 1, 0, 3)), "vocabulary": Reduced(), "features": Reduced()},
        dtypes={"T": STORED, "I": POSITIONS},
        data=PICKED_DATA,
    ),
    Gather(
        "gather",
        params={
            "input": Tensor(_ALONG),
            "dim": Dim("along"),
            "index": Index(_PICKS, "along", "I"),
            "sparse_grad": Flag(),
        },
        results={"output": Output(_PICKS)},
        axes={**_AROUND, "along": Reduced(), "picks": Independent()},
        dtypes={"T": COMPUTED, "I": WIDE_POSITIONS},
        data=PICKED_DATA,
        torch="torch.gather",
        has_out=True,
    ),
    IndexSelect(
        "index_select",
        params={"input": Tensor(_ALONG), "dim": Dim("along"), "index": Index("picks", "along", "I")},
        results={"output": Output(_PICKS)},
        axes={**_AROUND, "along": Reduced(), "picks": Independent()},
        dtypes={"T": STORED, "I": POSITIONS},
        data=PICKED_DATA,
        torch="torch.index_select",
        has_out=True,
    ),
    Subscripting(
        "index",
        params={"input": Tensor("*indexed *rest"), "indices": Tensors("*picks", "I")},
        results={"output": Output("*picks *rest")},
        axes={"rest": Independent(), "indexed": _INDEXED, "picks": Independent(ranks=_PICK_RANKS)},
        dtypes={"T": STORED, "I": SUBSCRIPTS},
        data=PICKED_DATA,
        torch="torch.ops.aten.index",
    ),
    Subscripting(
        "index_put",
        params={
            "input": Tensor("*indexed *rest"),
            "indices": Tensors("*picks", "I"),
            "values": Tensor("*picks *rest", broadcasts=True),
            "accumulate": Flag(),
        },
        results={"output": Output("*indexed *rest")},
        axes={"rest": Independent(), "indexed": _INDEXED, "picks": Reduced(ranks=_PICK_RANKS)},
        dtypes={"T": STORED, "I": SUBSCRIPTS},
        data=PICKED_DATA,
        torch="torch.index_put",
        has_in_place=True,
    ),
    _scatter("scatter", {"src": Operand(_PICKS), "reduce": Choice(("add", "multiply"), None)}, data=COPY_DATA),
    _scatter("scatter_add", {"src": Tensor(_PICKS)}, data=SUM_DATA),
    IndexAdd(
        "index_add",
        params={
            "input": Tensor(_ALONG),
            "dim": Dim("along"),
            "index": Index("picks", "along", "I"),
            "source": Tensor(_PICKS),
            "alpha": Number(1, (2, -1, 0.3)),
        },
        results={"output": Output(_ALONG)},
        axes={**_AROUND, "along": Reduced(), "picks": Reduced()},
        dtypes={"T": COMPUTED, "I": POSITIONS},
        torch="torch.index_add",
        has_out=True,
        has_in_place=True,
    ),
    Cat(
        "cat",
        params={"tensors": Tensors("*before member *after", apart="member"), "dim": Dim("member", 0)},
        results={"output": Output("*before joined *after", promoted("tensors"))},
        axes={**_AROUND, "member": Reduced(), "joined": Computed(lambda args, axes: sum(axes["member"]))},
        dtypes={"T": STORED},
        data=COPY_DATA,
        torch="torch.cat",
        has_out=True,
    ),
    Stack(
        "stack",
        params={"tensors": Tensors("*before *after"), "dim": Integer(0, least=0)},
        results={"output": Output("*before count *after", promoted("tensors"))},
        axes={
            **_AROUND,
            "before": Independent(ranks=_stacked_at),
            "count": Computed(lambda args, axes: len(args["tensors"])),
        },
        dtypes={"T": STORED},
        data=COPY_DATA,
        torch="torch.stack",
        has_out=True,
    ),
    Moving(
        "tile",
        params={"input": Tensor("*elements"), "dims": Param(integers)},
        results={"output": Output("*tiled")},
        axes={"elements": Reduced(ranks=(2, 1, 4, 3, 0)), "tiled": Computed(_tiled)},
        dtypes={"T": STORED},
        data=PICKED_DATA,
        torch="torch.tile",
    ),
    Triangle("tril"),
    Triangle("triu"),
    Moving(
        "where",
        params={
            "condition": Mask("*elements", "M", broadcasts=True),
            "input": Operand("*elements"),
            "other": Operand("*elements", "O"),
        },
        results={"output": Output("*elements", promoted("input", "other"))},
        axes=_ELEMENTS,
        dtypes={"T": STORED, "O": SameAs("T"), "M": Dtypes(("bool",), optional=("u8",))},
        data=PICKED_DATA,
        torch="torch.where",
        has_out=True,
    ),
    Moving(
        "masked_fill",
        params={
            "input": Tensor("*elements", broadcasts=True),
            "mask": Mask("*elements", broadcasts=True),
            "value": Operand("", "V"),
        },
        results={"output": Output("*elements")},
        axes=_ELEMENTS,
        dtypes={"T": COMPUTED, "V": SameAs("T")},
        data=COPY_DATA,
        torch="torch.masked_fill",
        has_in_place=True,
    ),
    Moving(
        "copy_",
        params={"input": Tensor("*elements"), "src": Operand("*elements", "S"), "non_blocking": Flag()},
        results={"output": Output("*elements")},
        axes=_ELEMENTS,
        dtypes={"T": STORED, "S": STORED},
        data=(*COPY_DATA, "ties"),
        torch="torch.Tensor.copy_",
    ),
]
