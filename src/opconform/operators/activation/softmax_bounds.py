"""The bounds of `softmax` and `log_softmax`."""

from __future__ import annotations

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.lazy import lazy
from opconform.numerics.estimate import ULPS, Estimate
from opconform.numerics.evaluation import Evaluation
from opconform.numerics.expected import Bounds
from opconform.numerics.precision import HALVES, Precision, precision_for, rounding_of
from opconform.operators.activation.reference import DIVISION, Activation, exp_error, not_finite, units, within

#: The most that a probability may lose, relatively, because its logit was scaled for `exp2` before it was shifted.
PRESCALING = 2.0**-6
#: A logit this far below the largest has no weight, even in float64.
WEIGHTLESS = 1024


class Rows:
    """One call's rows, and the errors of a correct kernel on them."""

    def __init__(self, run: Evaluation) -> None:
        self.run, self.x, self.y, self.dim = run, run.args["input"], run.results[OUTPUT], run.args["dim"]
        self.count = self.x.shape[self.dim] if self.x.dim() else 1
        #: The result's dtype, in which the backward pass gets the saved output.
        self.dtype = run.real["input"].dtype
        self.stored_unit, self.stored_tiny = rounding_of(self.dtype) if self.dtype in HALVES else (0.0, 0.0)
        self._output_errors: dict[Precision, Tensor] = {}

    @lazy
    def top(self) -> Tensor:
        return self.x.amax(self.dim, keepdim=True)

    @lazy
    def gaps(self) -> Tensor:
        return (self.top - self.x).clamp_(max=WEIGHTLESS)

    def total(self, values: Tensor) -> Tensor:
        return values.sum(self.dim, keepdim=True)

    def total_error(self, p: Precision, shares: Tensor, weight_errors: Tensor) -> Tensor:
        """Relative, of the sum of the exponentials. An online softmax rescales it whenever the maximum grows."""
        one = torch.ones((), dtype=torch.float64)
        rescaling = min(self.count - 1, 4 + self.count**0.5) * units(p, 2, 0)
        return self.total(shares * weight_errors) + (p.sum_error(self.count, one, one) + rescaling)

    def output_error(self, p: Precision) -> Tensor:
        if p not in self._output_errors:
            self._output_errors[p] = self._output_error(p)
        return self._output_errors[p]

    def _output_error(self, p: Precision) -> Tensor:
        raise NotImplementedError

    def gradient_error(self, p: Precision) -> Tensor:
        raise NotImplementedError


class SoftmaxRows(Rows):
    def _output_error(self, p: Precision) -> Tensor:
        # Logits that equal the largest are scaled alike, so a row that is masked by a large number stays uniform.
        prescaling = (self.top.abs() * units(p, 2, 0)).clamp_(max=PRESCALING) * self.gaps.sign()
        weights = exp_error(p, self.gaps) + prescaling
        relative = weights + (self.total_error(p, self.y, weights) + units(p, DIVISION + 1, 2))
        return (self.y * relative + p.smallest_normal + p.lenient_tiny).masked_fill_(self.x == -torch.inf, 0)

    def gradient_error(self, p: Precision) -> Tensor:
        """Of `y * (g - sum(y * g))`, from the rounded `y`. CUDA also stores `y * g` in the result's dtype."""
        y, g, sizes = self.y, self.run.gradient, self.run.gradient.abs()
        saved = self.output_error(p) + y * self.stored_unit + self.stored_tiny / 2
        products = y * sizes
        stored = products * self.stored_unit + self.stored_tiny / 2
        mean, magnitude = self.total(y * g), self.total(products)
        mean_error = self.total(saved * sizes + stored) + p.sum_error(self.count, magnitude, mean)
        error = saved * ((g - mean).abs_() + mean_error) + y * (mean_error + mean.abs() * units(p, 3, 2))
        return error + stored + products * units(p, 3, 2)


class LogSoftmaxRows(Rows):
    @lazy
    def shares(self) -> Tensor:
        return self.y.exp()

    def _output_error(self, p: Precision) -> Tensor:
        """The maximum is subtracted first. Added to the logarithm instead, a large one would swallow it."""
        logarithm = self.y.amax(self.dim, keepdim=True).abs() * units(p, 2 * ULPS["log"], 1) + units(p, 8, 1)
        shift = self.total_error(p, self.shares, exp_error(p, self.gaps)) + logarithm
        return self.y.abs().nan_to_num_(0, 0) * units(p, 4, 2) + shift

    def gradient_error(self, p: Precision) -> Tensor:
        """Of `g - exp(y) * sum(g)`, from the rounded `y`."""
        g, sizes, depth = self.run.gradient, self.run.gradient.abs(), self.y.abs().clamp_(max=WEIGHTLESS)
        exponent = self.output_error(p) + depth * self.stored_unit + exp_error(p, depth)
        share_error = (self.y + exponent).exp_() - self.shares + p.smallest_normal + p.lenient_tiny
        total = self.total(g)
        total_error = p.sum_error(self.count, self.total(sizes), total)
        error = share_error * (total.abs() + total_error) + self.shares * (total_error + total.abs() * units(p, 2, 2))
        return error + sizes * units(p, 2, 1)


class SoftmaxReference(Activation):
    """A row that holds NaN or infinity, or only minus infinity, is NaN throughout."""

    rows: type[Rows] = SoftmaxRows

    def settled(self, args: Arguments) -> Arguments:
        """`dtype=` casts the input before anything else."""
        return args if args["dtype"] is None else {**args, "input": args["input"].to(args["dtype"])}

    def bounds(self, run: Evaluation) -> Bounds:
        rows = self.rows(run)

        def output_error(p: Precision) -> Tensor:
            return rows.output_error(precision_for(rows.dtype) if rows.dtype == torch.float64 else p)

        def gradient_error(p: Precision) -> Tensor:
            """It is computed in the result's dtype, and then cast to the input's."""
            if rows.dtype == p.dtype:
                return rows.gradient_error(p)
            error = rows.gradient_error(precision_for(rows.dtype) if p.dtype == torch.float64 else p)
            return error + (run.results["input"].abs() + error) * rows.stored_unit + rows.stored_tiny

        bounds = {OUTPUT: within(rows.y, output_error, lambda _: ())}
        for name in run.wrt:
            bounds[name] = within(
                run.results[name], gradient_error, lambda _: not_finite(~rows.total(run.gradient).isfinite())
            )
        return bounds

    def steps(self, input: Estimate, args: Arguments) -> Estimate:
        return input.unsqueeze(0).softmax(0).squeeze(0) if not input.dim() else input.softmax(args["dim"])


class LogSoftmaxReference(SoftmaxReference):
    rows = LogSoftmaxRows

    def steps(self, input: Estimate, args: Arguments) -> Estimate:
        return input.unsqueeze(0).log_softmax(0).squeeze(0) if not input.dim() else input.log_softmax(args["dim"])
