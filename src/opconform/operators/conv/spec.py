"""Convolutions."""

from __future__ import annotations

import math
from typing import Any

from opconform.cases.model import Arguments, Call, Shape
from opconform.declaration import (
    FLOATS,
    Computed,
    Dtypes,
    Independent,
    Operator,
    Output,
    Param,
    Reduced,
    Size,
    Tensor,
    Windowed,
)
from opconform.declaration.axes import window_count
from opconform.declaration.readers import collapse, one_or_each, per_axis


class Conv(Operator):
    """`ranks` are the numbers of spatial axes that it takes."""

    def __init__(self, name: str, ranks: tuple[int, ...], *, transposed: bool = False, **details: Any) -> None:
        self.transposed, self._ranks = transposed, ranks
        is_torchs = len(ranks) == 1
        each = one_or_each(ranks[0] if is_torchs else 0)

        def padding(value: Any) -> Any:
            return value if isinstance(value, str) and is_torchs and not transposed else each(value)

        filters = "(groups input_channels) output_channels" if transposed else "(groups output_channels) input_channels"
        params = {
            "input": Tensor("*batch (groups input_channels) *space"),
            "weight": Tensor(f"{filters} *kernel"),
            "bias": Tensor("(groups output_channels)", default=None),
            "stride": Param(each, 1),
            "padding": Param(padding, 0, least=0),
        }
        dilation, groups = Param(each, 1), Size("groups", 1)
        if transposed:
            params |= {"output_padding": Param(each, 0, least=0), "groups": groups, "dilation": dilation}
        else:
            params |= {"dilation": dilation, "groups": groups}
        super().__init__(
            name,
            params=params,
            results={"output": Output("*batch (groups output_channels) *positions")},
            axes={
                "batch": Independent(ranks=(1, 0)),
                "groups": Independent(),
                "input_channels": Reduced(),
                "output_channels": Reduced(),  # by the input's gradient
                "kernel": Windowed(ranks=self.rank, prefix="kernel"),
                "space": Windowed(ranks=self.rank),
                "positions": Computed(self._positions),
            },
            dtypes={"T": Dtypes(FLOATS, rare=("i64",) if is_torchs and not transposed else ())},
            **details,
        )

    def rank(self, args: Arguments) -> int:
        by_weight = len(args["weight"].shape) - 2
        return by_weight if by_weight in self._ranks else self._ranks[0]

    def batch_axes(self, args: Arguments) -> int:
        return len(args["input"].shape) - self.rank(args) - 1

    def drop_redundant(self, args: Arguments) -> None:
        for name in ("stride", "padding", "dilation"):
            args[name] = collapse(args[name], self.rank(args))

    def _positions(self, args: Arguments, axes: dict[str, Shape]) -> Shape | None:
        rank, padding = len(axes["space"]), args["padding"]
        arguments = (args["stride"], 0 if isinstance(padding, str) else padding, args["dilation"])
        strides, pads, dilations = (per_axis(value, rank) for value in arguments)
        extra = per_axis(args.get("output_padding", 0), rank)
        if any(len(values) != rank for values in (strides, pads, dilations, extra)):
            return None
        if min(strides) < 1 or len(axes["batch"]) > 1:
            return None
        windows = list(zip(axes["space"], axes["kernel"], strides, pads, dilations))
        if self.transposed:
            return tuple((n - 1) * s - 2 * p + d * (k - 1) + 1 + e for (n, k, s, p, d), e in zip(windows, extra))
        return axes["space"] if padding == "same" else tuple(window_count(*window) for window in windows)

    def terms(self, args: Arguments) -> int:
        weight = args["weight"].shape
        return (weight[0] // max(args["groups"], 1) if self.transposed else weight[1]) * math.prod(weight[2:])

    def cuts_rows(self, args: Arguments) -> bool:
        """Whether a forward reference can also be cut along the first spatial axis."""
        return bool(self.batch_axes(args)) and not self.transposed and not isinstance(args["padding"], str)

    def pieces(self, call: Call) -> int:
        if call.grad is None and call.output_shape and self.cuts_rows(call.args):
            return call.output_shape[0] * call.output_shape[2] // max(call.args["weight"].shape[2], 1)
        return 1 if set(call.differentiated) - {"input"} else math.prod(call.input.shape[: self.batch_axes(call.args)])

    def scratch(self, args: Arguments) -> float:
        weight = args["weight"].shape  # the unfolded input
        return math.prod(weight[2:]) if self.transposed else math.prod(weight[1:]) * args["groups"] / max(weight[0], 1)


class NpuConvolution(Conv):
    """torch_npu's convolution: conv2d or conv3d by the weight's rank. It has no defaults."""

    takes_keywords = False

    def __init__(self) -> None:
        super().__init__("npu_convolution", (2, 3), kin="conv")

    def torch_name(self, args: Arguments) -> str:
        return f"torch.nn.functional.conv{self.rank(args)}d"

    def equivalent(self, args: Arguments) -> tuple[str, Arguments]:
        return f"conv{self.rank(args)}d", args


OPERATORS = [
    *(Conv(f"conv{rank}d", (rank,)) for rank in (1, 2, 3)),
    *(Conv(f"conv_transpose{rank}d", (rank,), transposed=True) for rank in (1, 2, 3)),
    NpuConvolution(),
]
