"""Activations, and the softmaxes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opconform.cases.model import Arguments, Shape
from opconform.cases.names import OUT, OUTPUT
from opconform.declaration import (
    FLOATS,
    Choice,
    Dim,
    DtypeArgument,
    Dtypes,
    Flag,
    Independent,
    Number,
    Operator,
    Output,
    Param,
    Reduced,
    SameAs,
    Tensor,
)
from opconform.declaration.operator import INPLACE


class Pointwise(Operator):
    def __init__(self, name: str, params: Mapping[str, Param], **details: Any) -> None:
        super().__init__(
            name,
            params={"input": Tensor("*elements"), **params},
            results={"output": Output("*elements")},
            axes={"elements": Independent(ranks=(2, 1, 4, 3, 0, 5))},
            **details,
        )

    def in_place(self) -> Operator:
        """`relu_` is a function of `torch.nn.functional`, and has no `inplace`."""
        twin = super().in_place()
        twin.torch, twin.params = None, {name: each for name, each in self.params.items() if name != INPLACE}
        return twin


class Softmax(Operator):
    def __init__(self, name: str) -> None:
        super().__init__(
            name,
            params={
                "input": Tensor("*outer classes *inner"),
                "dim": Dim("classes"),
                "dtype": DtypeArgument("R", FLOATS[:3]),
            },
            results={"output": Output("*outer classes *inner", "R")},
            axes={
                "outer": Independent(ranks=(1, 0, 2, 3)),
                "inner": Independent(ranks=(0, 1, 2, 3)),
                "classes": Reduced(usual=(10, 128, 197, 1000, 4096)),
            },
            dtypes={"T": FLOATS, "R": SameAs("T")},
            has_out=True,
        )

    def bind(self, positional: Sequence[Any], keywords: Arguments) -> Arguments:
        """Without `dim`, `torch.nn.functional` chooses one by the rank."""
        given = {**dict(zip(self.params, positional)), **keywords}
        if given.get("dim") is None and hasattr(given.get("input"), "shape"):
            dim = 0 if len(given["input"].shape) in (0, 1, 3) else 1
            if len(positional) > 1:
                positional = (positional[0], dim, *positional[2:])
            else:
                keywords = {**keywords, "dim": dim}
        return super().bind(positional, keywords)

    def torch_name(self, args: Arguments) -> str:
        """Only the function of `torch` takes `out=`."""
        return f"torch.{self.name}" if args.get(OUT) is not None else super().torch_name(args)

    def check_dtypes(self, tensors: Mapping[str, Any]) -> None:
        """With `dtype=` an input of any dtype is cast first. Without it the CPU is the judge."""

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        if not args["input"].shape:  # it counts as a row of one
            return {OUTPUT: ()} if args["dim"] in (0, -1) else None
        return super().result_shapes(args)


RELU = Pointwise(
    "relu", {INPLACE: Flag()}, dtypes={"T": Dtypes((*FLOATS, "i32", "i64", "i8"), ("i16", "u8"))}, has_in_place=True
)
LEAKY_RELU = Pointwise(
    "leaky_relu", {"negative_slope": Number(0.01, (0.2, 0, 1, 2.5, -0.3)), INPLACE: Flag()}, has_in_place=True
)
GELU = Pointwise("gelu", {"approximate": Choice(("none", "tanh"), "none")}, has_out=True)
SILU = Pointwise("silu", {INPLACE: Flag()})
SOFTPLUS = Pointwise(
    "softplus", {"beta": Number(1.0, (2, 0.3, 10, -1.5)), "threshold": Number(20.0, (2, 0.5, -1, 50))}, has_out=True
)
HARDSWISH = Pointwise("hardswish", {INPLACE: Flag()})
SOFTMAX, LOG_SOFTMAX = Softmax("softmax"), Softmax("log_softmax")

POINTWISE = [RELU, LEAKY_RELU, GELU, SILU, SOFTPLUS, HARDSWISH]
OPERATORS = [*POINTWISE, SOFTMAX, LOG_SOFTMAX]
