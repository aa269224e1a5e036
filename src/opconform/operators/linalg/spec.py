"""Products of matrices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from opconform.cases.model import Arguments, Shape
from opconform.declaration import (
    FLOATS,
    INTEGERS,
    Dtypes,
    Independent,
    Number,
    Operator,
    Output,
    Param,
    Reduced,
    Tensor,
)
from opconform.declaration.axes import Axis


class Product(Operator):
    """`factors` name the two tensors that are multiplied, and `addend` the one that is added, if there is one."""

    def __init__(
        self,
        name: str,
        params: Mapping[str, Param],
        output: str,
        axes: Mapping[str, Axis],
        addend: str | None = None,
        **details: Any,
    ) -> None:
        super().__init__(
            name,
            params=params,
            results={"output": Output(output)},
            axes=axes,
            dtypes={"T": Dtypes(FLOATS, optional=INTEGERS)},  # most matrix units have no integers
            has_out=True,
            **details,
        )
        self.addend = addend
        self.factors = tuple(each for each in self.tensor_params if each != addend)


class Matmul(Product):
    """Only the batch axes broadcast, though the declaration says that all do."""

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        left, right = args["input"].shape, args["other"].shape
        if not left or not right or left[-1] != right[-min(len(right), 2)]:
            return None
        return super().result_shapes(args)

    def with_lower_ranks(self, args: Arguments) -> Iterator[Arguments]:
        """The last batch axis can go too."""
        yield from super().with_lower_ranks(args)
        binding = self.binder.bind(args)
        if binding is not None and binding.axes()["batch"] == (1,):
            yield self.binder.without(args, binding, ("batch", 0))


def _unless_vector(tensor: str) -> Independent:
    """An axis that the result lacks if this tensor is a vector."""
    return Independent(ranks=lambda args: int(len(args[tensor].shape) > 1))


_MATRIX = {"rows": Independent(), "terms": Reduced(), "columns": Independent()}
_BATCH = {"batch": Independent(), **_MATRIX}
_SCALES = {"beta": Number(1), "alpha": Number(1)}

MATMUL = Matmul(
    "matmul",
    {"input": Tensor("*batch *rows terms", broadcasts=True), "other": Tensor("*batch terms *columns", broadcasts=True)},
    "*batch *rows *columns",
    {
        "batch": Independent(ranks=(1, 0, 2, 3, 4)),
        "rows": _unless_vector("input"),
        "terms": Reduced(),
        "columns": _unless_vector("other"),
    },
    torch="torch.matmul",
    kin="mm",
)
MM = Product(
    "mm", {"input": Tensor("rows terms"), "mat2": Tensor("terms columns")}, "rows columns", _MATRIX, torch="torch.mm"
)
BMM = Product(
    "bmm",
    {"input": Tensor("batch rows terms"), "mat2": Tensor("batch terms columns")},
    "batch rows columns",
    _BATCH,
    torch="torch.bmm",
    kin="mm",
)
ADDMM = Product(
    "addmm",
    {
        "input": Tensor("rows columns", broadcasts=True),
        "mat1": Tensor("rows terms"),
        "mat2": Tensor("terms columns"),
        **_SCALES,
    },
    "rows columns",
    _MATRIX,
    "input",
    torch="torch.addmm",
    has_in_place=True,
)
BADDBMM = Product(
    "baddbmm",
    {
        "input": Tensor("batch rows columns", broadcasts=True),
        "batch1": Tensor("batch rows terms"),
        "batch2": Tensor("batch terms columns"),
        **_SCALES,
    },
    "batch rows columns",
    _BATCH,
    "input",
    torch="torch.baddbmm",
    kin="addmm",
    has_in_place=True,
)
LINEAR = Product(
    "linear",
    {
        "input": Tensor("*rows terms"),
        "weight": Tensor("*columns terms"),
        "bias": Tensor("*rows *columns", default=None, broadcasts=True),
    },
    "*rows *columns",
    {"rows": Independent(ranks=(2, 1, 0, 3, 4)), "terms": Reduced(), "columns": _unless_vector("weight")},
    "bias",
)

OPERATORS = [MATMUL, MM, BMM, ADDMM, BADDBMM, LINEAR]
