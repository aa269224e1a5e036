"""The references of the operators that write or add values at indices, which may repeat."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.numerics.bounds import undecided
from opconform.numerics.compare import same_values
from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.indexing.copies import SCALING_STEPS, Copies, error_of_copies


def with_wide_index(args: Arguments) -> Arguments:
    """Older versions of torch gather and scatter by int64 only."""
    return {**args, "index": args["index"].long()} if args["index"].dtype == torch.int32 else args


class Writes(Copies):
    """Subclasses say where each value goes, and how it is combined with what is there."""

    #: The parameter that holds the values.
    source: str

    def picked(self, tensor: Tensor, args: Arguments) -> Tensor:
        """For each write, the element of `tensor` at the place that it goes to."""
        raise NotImplementedError

    def written(self, args: Arguments, shape: torch.Size) -> Tensor:
        """For each write, its value."""
        return args[self.source].expand(shape)

    def mode(self, args: Arguments) -> str | None:
        """The name of the combination, add or multiply, or None where a value replaces what is there."""
        return "add"

    def writes(self, args: Arguments) -> tuple[Tensor, Tensor]:
        """The row-major position and the value of each write, in the order of the indices."""
        places = self.picked(torch.arange(args["input"].numel()).view(args["input"].shape), args)
        values = self.written(args, places.shape) if places.numel() else args["input"].new_empty(0)
        return places.flatten(), values.flatten()

    def expected_output(self, run: Evaluation) -> Expected:
        exact = run.results[OUTPUT]
        if self.mode(run.args) is None:
            return Expected(exact, otherwise=partial(self._any_writer, run))
        return Expected(exact, partial(self._combined_error, run) if exact.is_floating_point() else None)

    def _any_writer(self, run: Evaluation, got: Tensor, precision: Precision) -> Expected:
        """Each element by itself may hold the value of any write to it."""
        exact, (places, values) = run.results[OUTPUT], self.writes(run.args)
        flat = got.flatten().to(exact.dtype)
        kept = places[same_values(flat[places], values.to(run.dtype).to(exact.dtype))]
        return Expected(exact.flatten().index_put((kept,), flat[kept]).view(exact.shape))

    def _combined_error(self, run: Evaluation, precision: Precision) -> Tensor:
        exact, (places, values) = run.results[OUTPUT], self.writes(run.args)
        start, sizes = run.args["input"].abs().flatten(), values.abs()
        counts = torch.bincount(places, minlength=exact.numel()).view(exact.shape).double()
        terms = 1 + counts + SCALING_STEPS * bool(self.unscaled(run.args)) * (counts > 0)
        # torch's kernels take a number in the tensor's dtype, so each use of it is rounded once more.
        number_unit = 0 if isinstance(run.args[self.source], Tensor) else precision.half_unit + precision.unit
        if self.mode(run.args) == "add":
            magnitude = start.index_add(0, places, sizes).view(exact.shape)
            rounded = (number_unit * magnitude * (counts > 0)).where(exact.isfinite(), 0)
            return error_of_copies(precision, terms, magnitude, exact) + rounded
        # A partial product is at most that of the factors above 1, which also scales whatever was lost to underflow.
        growth = start.clamp(min=1).scatter_reduce(0, places, sizes.clamp(min=1), "prod").view(exact.shape)
        relative = torch.expm1(counts * (precision.unit + precision.lenient_unit + number_unit))
        error = relative * exact.abs() + counts * (precision.tiny + precision.lenient_tiny) * growth
        error = precision.unless_half_overflow(precision.unless_overflow(error, growth), growth)
        return error.where(exact.isfinite() & (counts > 0), 0)

    def bounds(self, run: Evaluation) -> Bounds:
        bounds = super().bounds(run)
        if self.source in run.wrt and self.mode(run.args) is None:
            bounds[self.source].otherwise = partial(self._winners_only, run, bounds[self.source])
        return bounds

    def _winners_only(self, run: Evaluation, usual: Expected, got: Tensor, precision: Precision) -> Expected:
        """torch gives a gradient to each write, even one that is overwritten. Zero is right for all of them but one."""
        places, _ = self.writes(run.args)
        if got.numel() != len(places):
            return replace(usual, otherwise=None)
        is_zero = got.flatten() == 0
        winners = torch.bincount(places[~is_zero], minlength=run.results[OUTPUT].numel())
        return Expected(usual.exact.masked_fill((is_zero & (winners[places] == 1)).view(got.shape), 0))

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        if self.mode(run.args) is None and len((places := self.writes(run.args)[0]).unique()) < len(places):
            return undecided(exact, "indices repeat, and second derivatives depend on which writes get a gradient")
        return super().second_bounds(run, directions, exact)


class ScatterReference(Writes):
    source = "src"

    def compute(self, args: Arguments) -> Any:
        return super().compute(with_wide_index(args))

    def mode(self, args: Arguments) -> str | None:
        return args.get("reduce", "add")

    def picked(self, tensor: Tensor, args: Arguments) -> Tensor:
        return tensor.gather(args["dim"], args["index"].long())

    def written(self, args: Arguments, shape: torch.Size) -> Tensor:
        if isinstance(source := args["src"], Tensor):
            return torch.atleast_1d(source)[tuple(map(slice, shape or (1,)))]
        return args["input"].new_empty(shape).fill_(source)


class IndexAddReference(Writes):
    source = "source"

    def unscaled(self, args: Arguments) -> Arguments:
        return {} if args["alpha"] == 1 else {"alpha": 1}

    def picked(self, tensor: Tensor, args: Arguments) -> Tensor:
        return tensor.index_select(args["dim"], args["index"])

    def written(self, args: Arguments, shape: torch.Size) -> Tensor:
        return args["source"] * args["alpha"]


class IndexPutReference(Writes):
    source = "values"

    def mode(self, args: Arguments) -> str | None:
        return "add" if args["accumulate"] else None

    def picked(self, tensor: Tensor, args: Arguments) -> Tensor:
        return torch.ops.aten.index(tensor, args["indices"])
