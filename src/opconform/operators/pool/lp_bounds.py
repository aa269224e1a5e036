"""Power-average pooling.

On every device it is a chain of kernels: a power, an average, a product with the window's size, and a root. Each may
round its result to the call's dtype, and the powers may round their exponents to it. So may each step of the gradient.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.names import OUTPUT
from opconform.declaration.registry import BUILT_IN
from opconform.lazy import lazy
from opconform.numerics.evaluation import Evaluation, Operands
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.pool.lp_spec import LpPool
from opconform.operators.pool.max_bounds import MaxPoolReference
from opconform.operators.reference import Reference

#: In units of roundoff: OpenCL allows `pow` 16 ulps.
POWER_UNITS = 32
#: From the incoming gradient to that of an average: a power and three products. From there on: a power, two products.
ROOT_STEPS, POWER_STEPS = 4, 3


class LpPoolReference(Reference):
    operator: LpPool
    is_linear = False
    judges_non_finite = True

    def widens(self, operands: Operands) -> bool:
        """Under a whole power integers stay so, and their average is cut to one."""
        return not isinstance(operands.args["norm_type"], int)

    def bounds(self, run: Evaluation) -> Bounds:
        if math.isinf(run.args["norm_type"]):
            return self._extreme(run)
        if not run.args["input"].is_floating_point():
            root = run.results[OUTPUT].double()
            share = (2 * POWER_UNITS + 2 * root.log().abs()).mul_(root.abs()).nan_to_num_(0, 0, 0)
            return {OUTPUT: Expected(root, lambda precision: precision.unit * share)}
        chain = cache(lambda precision: _Chain(self.operator, run, precision))
        bounds = {OUTPUT: Expected(run.results[OUTPUT], lambda precision: chain(precision).output_error())}
        if run.wrt:
            bounds["input"] = Expected(run.results["input"], lambda precision: chain(precision).gradient_error())
        return bounds

    def _extreme(self, run: Evaluation) -> Bounds:
        """The largest or the smallest magnitude. Its gradient has a max pool's freedom at ties."""
        bounds = {OUTPUT: Expected(run.results[OUTPUT])}
        if not run.wrt:
            return bounds
        pool, x = MaxPoolReference(BUILT_IN[f"max_pool{self.operator.rank}d"]), run.args["input"]
        side, signs = math.copysign(1, run.args["norm_type"]), x.sign()
        windows = {name: run.args[name] for name in ("kernel_size", "stride", "ceil_mode")}
        args = pool.operator.bind((side * x.abs(),), windows)
        inner = pool.bounds(Evaluation(pool.operator, pool.results, args, run.incoming, run.wrt, run.dtype))["input"]

        is_hidden = bool(((signs == 0) & (inner.exact != 0)).any())
        doubt = "a window's extreme is zero or NaN, which hides its share of the gradient" if is_hidden else None

        def nearest(got: Tensor, precision: Precision) -> Expected:
            assert inner.otherwise is not None
            found = inner.otherwise(torch.where(signs == 0, inner.exact, got * signs), precision)
            return Expected(found.exact * signs, found.error, undecided=doubt)

        return bounds | {"input": Expected(run.results["input"], inner.error, otherwise=nearest)}


class _Chain:
    """Each step's error, carried through the next."""

    def __init__(self, operator: LpPool, run: Evaluation, precision: Precision) -> None:
        self.operator, self.run, self.precision = operator, run, precision
        self.x, self.power, self.size = run.args["input"], run.args["norm_type"], operator.terms(run.args)
        self.unit, self.tiny = precision.unit + precision.half_unit, precision.smallest_normal + precision.half_tiny
        self.largest = torch.finfo(precision.dtype).max * (1 - 4 * self.unit)

    def _average(self, values: Tensor) -> Any:
        args, pool = self.run.args, getattr(F, f"avg_pool{self.operator.rank}d")
        return pool(values, args["kernel_size"], args["stride"] or args["kernel_size"], 0, args["ceil_mode"])

    def _spread(self, values: Tensor) -> Tensor:
        """The transpose of the average."""
        with torch.enable_grad():
            leaf = torch.zeros_like(self.x, requires_grad=True)
            return torch.autograd.grad(self._average(leaf), leaf, values)[0]

    def _power_error(self, base: Tensor, exponent: float) -> Tensor | float:
        """As a share of the result, without its last rounding."""
        shift = abs(torch.tensor(exponent, dtype=torch.float64).to(self.precision.dtype).item() - exponent)
        # Many kernels take the exponential of a rounded product with the logarithm.
        shift += 2 * self.precision.unit * abs(exponent)
        return POWER_UNITS * self.precision.unit + (shift * base.abs().log_().abs_().nan_to_num_(0, 0, 0)).expm1_()

    @lazy
    def _sums(self) -> tuple[Tensor, Tensor, Tensor]:
        """What the root is taken of, its error, and the same sum over absolute values."""
        powers = self.x.pow(self.power)
        sizes = powers.abs()
        own = sizes * (self._power_error(self.x, self.power) + self.unit)
        total, magnitude, inherited = (self.size * self._average(each) for each in (powers, sizes, own))
        error = inherited + self.precision.sum_error(self.size, magnitude, total) + (2 * self.size + 1) * self.tiny
        error += 2 * self.unit * (total.abs() + error)
        error.masked_fill_(magnitude + error > self.largest, math.inf)
        return total, error.masked_fill_((magnitude == 0) | ~total.isfinite(), 0), magnitude

    def _reach(self, exponent: float) -> Tensor:
        """How far the sum's size to this power may be off, without its last rounding."""
        total, error, _ = self._sums
        exact, ends = total.abs().pow(exponent), [(total.abs() + side * error).clamp_(min=0) for side in (-1, 1)]
        low, high = (end.pow(exponent) for end in ends)
        reach = torch.maximum((low - exact).abs_(), (high - exact).abs_())
        return reach + (exact + reach) * self._power_error(total, exponent)

    def output_error(self) -> Tensor:
        (total, error, magnitude), root = self._sums, 1 / self.power
        if root == 1:
            return error
        reach = self._reach(root).nan_to_num_(0, math.inf)
        may_be_negative = (total < error) & (total != magnitude)
        reach.masked_fill_(~self.run.results[OUTPUT].isfinite(), 0)
        if abs(self.power) == 0.5:  # `pow` gives minus infinity a square root, and `sqrt` does not
            reach.masked_fill_(self._average(self.x.isneginf().double()) > 0, math.inf)
        # Where the sum's sign is in doubt, so is whether its root is a number.
        return reach.masked_fill_((may_be_negative & (total > -error)) | error.isinf(), math.inf)

    def gradient_error(self) -> Tensor:
        (total, error, magnitude), power, gradient = self._sums, self.power, self.run.gradient
        root, scale = 1 / power, gradient.abs() * self.size / abs(power)
        slope = total.abs().pow(root - 1)
        size = scale * slope
        reach = self._reach(root - 1)
        own = scale * (reach + self.tiny) + self.tiny * (2 * self.size + 2)
        own += ROOT_STEPS * self.unit * (size + own)
        # torch passes no gradient through a sum of zero, though a plain sum has one.
        own += torch.where(total.abs() <= error, size if root >= 1 else math.inf, 0)
        widest = (slope + reach) * gradient.abs().clamp(min=1) * max(abs(root), 1) * self.size
        own.masked_fill_(error.isinf() | ~total.isfinite() | (widest > self.largest), math.inf)
        if power > 1:  # a window of zeros gives none
            size, own = (each.masked_fill(magnitude == 0, 0) for each in (size, own))
        overlap = math.prod(math.ceil(kernel / stride) for kernel, stride in self.operator.windows(self.run.args))
        sizes = self._spread(size)
        shares = self._spread(own) + self.precision.sum_error(overlap, sizes, sizes)
        shares += self.unit * (sizes + shares) + self.tiny
        inner = abs(power) * self.x.abs().pow(power - 1)
        inner_error = inner * (self._power_error(self.x, power - 1) + POWER_STEPS * self.unit)
        bound = inner * shares + (inner_error + (abs(power) + 1) * self.tiny) * (sizes + shares)
        return bound.masked_fill_(inner.maximum(sizes + shares) > self.largest, math.inf).nan_to_num_(
            math.inf, math.inf
        )
