"""The declaration of a norm that keeps running statistics: batch norm and instance norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opconform.cases.model import Arguments, Fill, Shape
from opconform.declaration import Operator, Tensor, readers
from opconform.declaration.params import REQUIRED

STATISTICS = ("running_mean", "running_var")


class Statistic(Tensor):
    """It may be None, even where torch gives it no default and a kernel must so be told."""

    def __init__(self, *, required: bool, positive: bool = False) -> None:
        fill = Fill("uniform", (0.5, 2)) if positive else None
        super().__init__("channels", "W", REQUIRED if required else None, fill=fill, differentiable=False)
        self.read = readers.optional(readers.tensor)


class RunningNorm(Operator):
    """`switch` is the flag that makes it use the input's own statistics, and update the running ones."""

    def __init__(self, name: str, switch: str, *, per_instance: bool, **declaration: Any) -> None:
        super().__init__(name, **declaration)
        self.switch, self.per_instance = switch, per_instance

    def bind(self, positional: Sequence[Any], keywords: Arguments) -> Arguments:
        """A line may leave the statistics out."""
        unnamed = [name for name in list(self.params)[len(positional) :] if name in STATISTICS and name not in keywords]
        return super().bind(positional, {**keywords, **dict.fromkeys(unnamed)})

    def default_of(self, name: str) -> Any:
        return None if name in STATISTICS else super().default_of(name)

    def with_fitting_out(self, args: Arguments) -> Arguments:
        """The statistics are written as a pair, so where the shrinker drops one, the other goes too."""
        return {**args, **dict.fromkeys(STATISTICS)} if any(args[name] is None for name in STATISTICS) else args

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        shapes = super().result_shapes(args)
        if shapes is None:
            return None
        batch, _, *image = args["input"].shape
        given = sum(args[name] is not None for name in STATISTICS)
        if not args[self.switch]:
            return shapes if given == 2 else None
        return None if given == 1 or math.prod(image) * (1 if self.per_instance else batch) == 1 else shapes

    def terms(self, args: Arguments) -> int:
        return 1
