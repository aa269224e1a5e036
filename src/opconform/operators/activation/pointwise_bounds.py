"""The bounds of the activations that treat each element by itself."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import GRADIENT, OUTPUT, second_name
from opconform.numerics.bounds import exactly
from opconform.numerics.estimate import ULPS, Estimate
from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Bound, Precision
from opconform.operators.activation.reference import (
    DIVISION,
    Activation,
    Answers,
    exp_error,
    largest_number,
    not_finite,
    units,
    within,
)

#: From here on a gate must have reached 0 or 1. An error in it would otherwise grow with the input, without limit.
SATURATED = 16
#: An exponential of less than minus this is zero even in float64.
UNDERFLOWN = 1024


class Curve(Activation):
    """Subclasses bound the function's value and its slope, and name the other answers that are right for each."""

    def value_error(self, x: Tensor, y: Tensor, args: Arguments, p: Precision) -> Tensor:
        raise NotImplementedError

    def slope_error(self, x: Tensor, args: Arguments, p: Precision) -> Bound:
        raise NotImplementedError

    def other_values(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        """At minus infinity the limit is zero, and the formula gives infinity times zero."""
        return [(x == -math.inf, 0.0)]

    def other_slopes(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        return [(x.isinf(), (x > 0).double())]

    def bounds(self, run: Evaluation) -> Bounds:
        x, y, args = run.args["input"], run.results[OUTPUT], run.args
        output = within(y, partial(self.value_error, x, y, args), partial(self.other_values, x, args))
        return {OUTPUT: output} | {name: self._gradient(run, run.gradient, run.results[name]) for name in run.wrt}

    def _gradient(self, run: Evaluation, g: Tensor, exact: Tensor) -> Expected:
        x, args = run.args["input"], run.args

        def error(p: Precision) -> Tensor:
            return g.abs() * self.slope_error(x, args, p) + exact.abs().nan_to_num_(0, 0) * units(p, 2, 2)

        def answers(p: Precision) -> Iterator[tuple[Tensor, Bound]]:
            yield from ((mask, g * slope) for mask, slope in self.other_slopes(x, args, p))
            # At NaN torch's own kernels take either branch, by the element's place in a vector.
            yield from ((x.isnan(), each) for each in (math.nan, 0.0, g, g * args.get("negative_slope", 1)))
            yield from self.at_infinite_gradients(g, exact)

        return within(exact, error, answers)

    def at_infinite_gradients(self, g: Tensor, exact: Tensor) -> Answers:
        """The slope may have underflowed, or be a sum whose terms each meet the infinity."""
        return not_finite(~g.isfinite())


class LeakyRelu(Curve):
    """At zero the slope is that of the negative side, as on all of torch's devices."""

    def value_error(self, x: Tensor, y: Tensor, args: Arguments, p: Precision) -> Tensor:
        return (y.abs() * units(p, 2, 2)).masked_fill_(x > 0, 0)

    def slope_error(self, x: Tensor, args: Arguments, p: Precision) -> Bound:
        return 0.0

    def other_values(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        return super().other_values(x, args, p) if args["negative_slope"] == 0 else ()

    def other_slopes(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        return ()

    def at_infinite_gradients(self, g: Tensor, exact: Tensor) -> Answers:
        return [(g.isinf() & exact.isnan(), 0.0)]

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        name = second_name(GRADIENT)
        return exactly(exact) | {name: self._gradient(run, directions["input"], exact[name])}


class Relu(Activation):
    """It selects, so it is exact: even an infinite gradient is blocked, at zero too."""

    def bounds(self, run: Evaluation) -> Bounds:
        def either_side(got: Tensor, _: Precision) -> Expected:
            is_open = run.args["input"].isnan() & ((got == 0) | got.isnan())
            return Expected(torch.where(is_open, got.double(), run.results["input"]))

        return exactly(run.results) | {name: Expected(run.results[name], otherwise=either_side) for name in run.wrt}

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        return exactly(exact)


class Gelu(Curve):
    """`1 + erf` and `1 + tanh` cancel for negative inputs on every device, so the gate's error is an absolute one."""

    #: Half of `erf`'s error, and the steps around it. `tanh` and its cubic argument together err less.
    GATE = ULPS["erf"] + 4

    def value_error(self, x: Tensor, y: Tensor, args: Arguments, p: Precision) -> Tensor:
        return x.clamp(min=-SATURATED).abs_().mul_(units(p, self.GATE, 4))

    def slope_error(self, x: Tensor, args: Arguments, p: Precision) -> Bound:
        error = units(p, self.GATE + 8, 6)  # x times the density is below a quarter
        if args["approximate"] == "none":
            return error
        # `1 - tanh^2` cancels too, and is then multiplied by half of x times the slope of the cubic.
        size = x.abs().where(x.abs() < SATURATED, 0)
        factor = size * (1 + 3 * 0.044715 * size.square()) * math.sqrt(0.5 / math.pi)
        return factor * units(p, 4 * ULPS["tanh"] + 2, 3) + error

    def other_values(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        """The factor of one half may come last."""
        return [*super().other_values(x, args, p), (2 * x > largest_number(p), math.inf)]

    def other_slopes(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        overflows = (x.abs() ** 3 > largest_number(p)) & (args["approximate"] == "tanh")
        return [(x.isinf() | overflows, (x > 0).double()), (overflows, math.nan)]

    def steps(self, input: Estimate, args: Arguments) -> Estimate:
        return input.gelu(args["approximate"])

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """torch takes the powers of `x` in the input's dtype."""
        overflows = run.args["input"].abs() ** 3 > torch.finfo(run.dtype).max

        def unless_overflow(each: Expected) -> Expected:
            def nearest(got: Tensor, _: Precision) -> Expected:
                return Expected(torch.where(overflows & got.isnan(), math.nan, each.exact), each.error)

            return replace(each, otherwise=nearest)

        return {name: unless_overflow(each) for name, each in super().second_bounds(run, directions, exact).items()}


def _sigmoid_error(z: Tensor, p: Precision) -> Tensor:
    """Relative, for `1 / (1 + exp(-z))` or `exp(z) / (1 + exp(z))`."""
    return exp_error(p, z.clamp(-UNDERFLOWN, 0).neg_()) + units(p, DIVISION + 2, 2)


def _least_sigmoid(p: Precision) -> float:
    """A smaller one may be zero: it is subnormal, or `exp(-z)` has overflowed."""
    return max(p.smallest_normal, 1 / largest_number(p))


class Silu(Curve):
    """The error is a relative one, until the sigmoid underflows."""

    def value_error(self, x: Tensor, y: Tensor, args: Arguments, p: Precision) -> Tensor:
        return y.abs() * (_sigmoid_error(x, p) + units(p, 1, 1)) + _underflow(x, p)

    def slope_error(self, x: Tensor, args: Arguments, p: Precision) -> Bound:
        """The slope is `s * (1 + x * (1 - s))`, where `1 - s` cancels."""
        size = x.clamp(-UNDERFLOWN, 4 * SATURATED).abs_()
        return x.sigmoid() * (_sigmoid_error(x, p) + units(p, 3, 3)) * (1 + size) + 2 * _underflow(x, p)

    def steps(self, input: Estimate, args: Arguments) -> Estimate:
        return input.silu()


def _underflow(x: Tensor, p: Precision) -> Tensor:
    """What a sigmoid that is flushed to zero costs its product with `x`."""
    return x.clamp(-UNDERFLOWN, 0) * -_least_sigmoid(p)


class Hardswish(Curve):
    """At -3 and 3 the slope is the one that the installed torch gives."""

    def value_error(self, x: Tensor, y: Tensor, args: Arguments, p: Precision) -> Tensor:
        """The gate may be `x / 6 + 0.5`, which cancels near -3."""
        return (x.abs() * units(p, DIVISION + 3, 3)).masked_fill_(x < -3, 0)

    def slope_error(self, x: Tensor, args: Arguments, p: Precision) -> Bound:
        return (x >= -3).double() * units(p, DIVISION + 3, 3)

    def other_values(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        """torch divides by six last."""
        return [*super().other_values(x, args, p), (6 * x > largest_number(p), math.inf), (x > 3, x)]

    def other_slopes(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        """Next to a kink, but not on it, `x + 3` may round to the other side."""
        is_near = ((x.abs() - 3).abs() <= units(p, 8, 8)) & (x.abs() != 3)
        return [(is_near, x / 3 + 0.5), (is_near, (x > 0).double()), (x.isinf(), math.nan)]

    def steps(self, input: Estimate, args: Arguments) -> Estimate:
        """torch's releases differ at the kinks."""
        x = input.value
        kink = x.new_tensor(3.0, requires_grad=True)
        with torch.enable_grad():
            is_closed = bool(torch.autograd.grad(self.compute({"input": kink}), kink)[0] > 1)
        is_curved = x.abs() <= 3 if is_closed else x.abs() < 3
        return (input * (input + 3) / 6).where(is_curved, input.where(x > 0, 0))


class Softplus(Curve):
    """The error is a relative one, so `log(1 + exp(x))`, which loses the negative tail, is wrong."""

    def value_error(self, x: Tensor, y: Tensor, args: Arguments, p: Precision) -> Tensor:
        z, scale = x * args["beta"], 1 / abs(args["beta"] or 1)
        size = z.clamp(min=-UNDERFLOWN).abs_()
        passed_on = z.sigmoid() * (exp_error(p, size) + size * units(p, 1, 1)) + p.smallest_normal + p.lenient_tiny
        return passed_on * scale + y.where(y.isfinite(), x).abs_() * units(p, 2 * ULPS["log1p"] + DIVISION + 2, 3)

    def slope_error(self, x: Tensor, args: Arguments, p: Precision) -> Bound:
        z = x * args["beta"]
        return z.sigmoid() * 2 * _sigmoid_error(z, p) + _least_sigmoid(p)

    def other_values(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        z, is_open, overflows = self._doubts(x, args, p)
        smooth = torch.logaddexp(z, torch.zeros_like(z)) / args["beta"]
        return [(is_open, x), (is_open | overflows, smooth), (overflows, x * math.inf)]

    def other_slopes(self, x: Tensor, args: Arguments, p: Precision) -> Answers:
        z, is_open, overflows = self._doubts(x, args, p)
        return [(is_open, 1.0), (is_open | overflows, z.sigmoid()), (overflows, math.nan)]

    @staticmethod
    def _doubts(x: Tensor, args: Arguments, p: Precision) -> tuple[Tensor, Tensor, Tensor]:
        """`beta * x`; where rounding decides its side of the threshold; and where its exponential overflows."""
        beta, threshold = args["beta"], args["threshold"]
        z = x * beta
        is_open = ((z - threshold).abs() <= abs(threshold) * units(p, 4, 3)) & math.isfinite(threshold)
        with np.errstate(over="ignore"):
            are_held = all(float(np.float32(each)) == each for each in (beta, threshold))
        if are_held:  # then a product is exact if it hits the threshold, or if beta is a power of two
            is_open &= (z != threshold) & (abs(math.frexp(beta)[0]) != 0.5)
        return z, is_open, (z > math.log(largest_number(p)) - 1) & (z <= threshold)

    def steps(self, input: Estimate, args: Arguments) -> Estimate:
        is_linear = input.value * args["beta"] > args["threshold"]
        return input.where(is_linear, (input.where(~is_linear, 0) * args["beta"]).exp().log1p() / args["beta"])

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """The curvature `s * (1 - s)` cancels in one tail, and it is the kernel's choice in which."""
        bounds, name = super().second_bounds(run, directions, exact), second_name("input")
        in_steps, size = bounds[name].error, (run.gradient * directions["input"] * run.args["beta"]).abs()
        assert in_steps is not None

        def error(p: Precision) -> Bound:
            return in_steps(p) + size * (units(p, 2 * ULPS["exp"] + DIVISION, 0) + 2 * p.half_unit)

        return bounds | {name: Expected(exact[name], error)}
