"""The references of the normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.declaration import Operator
from opconform.numerics.bounds import undecided
from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.kinds import BoundKind
from opconform.numerics.normalised import Normalised
from opconform.numerics.precision import HALVES, Precision
from opconform.numerics.stored import with_stored_steps
from opconform.operators.bounded import Bounded
from opconform.operators.norm.running_bounds import RunningNormalised
from opconform.operators.norm.spec import BATCH_NORM, GROUP_NORM, INSTANCE_NORM, LAYER_NORM, RMS_NORM


class NormReference(Bounded):
    def compute(self, args: Arguments) -> Any:
        if args["weight"] is None and args["bias"] is not None:  # torch's backward raises without a weight
            args = {**args, "weight": torch.ones_like(args["bias"])}
        return super().compute(args)


class ContainedNorm(Bounded):
    """A NaN or an infinity in the input must spoil what it spoils in the reference, and nothing else."""

    def __init__(self, operator: Operator, bound: BoundKind | Sequence[BoundKind]) -> None:
        super().__init__(operator, bound)
        self.judges_non_finite = True

    def bounds(self, run: Evaluation) -> Bounds:
        if all(each.isfinite().all() for each in run.results.values()):
            return super().bounds(run)
        x = run.args["input"]
        clean = replace(run, args={**run.args, "input": x.nan_to_num(0, 0, 0)})
        if not clean.is_finite():
            return undecided(run.results, "a parameter or the incoming gradient is not finite")
        bounds = super().bounds(clean)
        return {name: _beside_non_finite(exact, bounds[name]) for name, exact in run.results.items()}


def _beside_non_finite(exact: Tensor, clean: Expected) -> Expected:
    """The order of the steps decides between NaN and infinity."""
    spoilt = ~exact.isfinite()

    def error(precision: Precision) -> Tensor:
        assert clean.error is not None
        return torch.where(spoilt, 0, clean.error(precision))

    def nearest(got: Tensor, precision: Precision) -> Expected:
        return Expected(torch.where(spoilt & ~got.isfinite() & (got != -exact), got.double(), exact), error)

    return Expected(exact, error, otherwise=nearest)


@cache
def default_eps(dtype: torch.dtype) -> float:
    """For a half, older versions of torch take the half's own eps, and newer ones that of float32."""
    if dtype in HALVES and torch.rms_norm(torch.full((1,), 2.0**-8, dtype=dtype, device="cpu"), (1,)) > 0.5:
        return torch.finfo(torch.float32).eps
    return torch.finfo(dtype).eps


class RmsNormReference(ContainedNorm):
    def settled(self, args: Arguments) -> Arguments:
        if args["eps"] is not None or not args["input"].is_floating_point():
            return args
        return {**args, "eps": default_eps(args["input"].dtype)}


class RunningNormReference(ContainedNorm, NormReference):
    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """On every device torch builds these from many kernels."""
        return with_stored_steps(super().second_bounds(run, directions, exact), run)


REFERENCES = [
    NormReference(GROUP_NORM, Normalised()),
    NormReference(LAYER_NORM, Normalised()),
    RmsNormReference(RMS_NORM, Normalised(centred=False)),
    RunningNormReference(BATCH_NORM, RunningNormalised(switch=BATCH_NORM.switch)),
    RunningNormReference(INSTANCE_NORM, RunningNormalised(switch=INSTANCE_NORM.switch, apart=("batch",))),
]
