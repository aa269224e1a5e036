"""The bounds of a product of matrices. The result and each gradient are sums of products."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.cases.names import GRADIENT, OUTPUT, differentiated_by
from opconform.lazy import lazy
from opconform.numerics.bounds import exactly
from opconform.numerics.compare import largest
from opconform.numerics.evaluation import Evaluation, Operands, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.blocks import Block
from opconform.operators.linalg.spec import LINEAR, MATMUL, OPERATORS, Product
from opconform.operators.reference import Reference

BFLOAT16_FLUSH = 2.0**-126
#: TF32 holds every whole number up to this.
LARGEST_WHOLE = 1024
#: A scale that is a multiple of its reciprocal takes only so much of an exact sum's range.
SCALE_STEPS = 8
#: Above so many elements in all, the matrices of a broadcast gradient are not computed one by one.
MOST_PARTIALS = 2**24
#: autograd scales a direction, multiplies it, and adds the product to the others before the last addition.
SECOND_ORDER_ROUNDINGS = 3


class ProductReference(Reference):
    operator: Product
    uses_matmul = True
    #: Whether a sum is NaN, infinite or finite does not depend on its order.
    judges_non_finite = True

    def bounds(self, run: Evaluation) -> Bounds:
        if not run.dtype.is_floating_point:
            return exactly(run.results)
        product = _Product(self.operator, run)
        return {name: _Sum(product, name).expected() for name in run.results}

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        product = _Product(self.operator, run)
        magnitudes = cache(lambda: product.sizes.second_derivatives({n: d.abs() for n, d in directions.items()}))

        def error(name: str, p: Precision) -> Tensor:
            tensor, magnitude = differentiated_by(name), magnitudes()[name]
            terms = 2 * product.terms(OUTPUT if tensor == GRADIENT else tensor)
            rounding = SECOND_ORDER_ROUNDINGS * (p.half_unit * magnitude + terms * p.half_tiny)
            bound = p.sum_error(terms, magnitude, exact[name]) + rounding
            return bound.masked_fill_(magnitude > torch.finfo(p.dtype).max, math.inf)

        return {name: Expected(each, partial(error, name)) for name, each in exact.items()}

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        if self.operator is LINEAR and (bias := operands.args["bias"]) is not None and bias.dim() > 2:
            return iter([Block()])  # torch would refuse one row of such a bias
        return super().blocks(operands, shape)

    def _values(self, operands: Operands) -> list[Tensor]:
        """A product of no terms still has an addend to scale, and its gradient to sum."""
        return list(operands.tensors.values())


class _Product:
    """What the results of one call share."""

    def __init__(self, operator: Product, run: Evaluation) -> None:
        self.operator, self.run = operator, run
        self.alpha, self.beta = run.args.get("alpha", 1), run.args.get("beta", 1)
        self.addend: Tensor | None = run.args[operator.addend] if operator.addend and self.beta else None
        self.inner = run.args[operator.factors[0]].shape[-1]

    @lazy
    def sizes(self) -> Evaluation:
        """The run on the absolute values of what is finite."""
        run = self.run
        args = {**run.args, **{name: _finite(each).abs_() for name, each in run.tensors.items()}}
        args |= {name: abs(args[name]) for name in ("alpha", "beta") if name in args}
        return replace(run, args=args, incoming={name: _finite(each).abs_() for name, each in run.incoming.items()})

    def terms(self, name: str) -> int:
        """In each element of a result. A scale counts as one more, for its rounding."""
        if name == OUTPUT:
            return max(self.inner + (self.alpha != 1) + (self.addend is not None) * (1 + (self.beta != 1)), 1)
        outputs, elements = self.run.results[OUTPUT].numel(), max(self.run.args[name].numel(), 1)
        if name == self.operator.addend:
            return outputs // elements + (self.beta != 1)
        return outputs * self.inner // elements + (self.alpha != 1)


class _Sum:
    """One result: `scale` times a sum over `operands`, and perhaps an `addend`."""

    def __init__(self, product: _Product, name: str) -> None:
        self.product, self.run, self.name = product, product.run, name
        run, operator = product.run, product.operator
        self.exact, self.terms = run.results[name], product.terms(name)
        self.is_addends = name == operator.addend
        self.scale = product.beta if self.is_addends else product.alpha
        self.addend = product.addend if name == OUTPUT else None
        self.operands = [run.args[each] for each in operator.factors if each != name and not self.is_addends]
        self.operands += [] if name == OUTPUT else [run.gradient]

    def expected(self) -> Expected:
        is_open = (not self.scale or self.run.dtype == torch.bfloat16) and not self._is_finite()
        return Expected(self.exact, self._error, typical=self._typical, otherwise=self._nearest if is_open else None)

    def _is_finite(self) -> bool:
        return all(math.isfinite(each.sum().item()) for each in self.operands)

    @lazy
    def _magnitude(self) -> Tensor:
        return self.product.sizes.results[self.name]

    @lazy
    def _added(self) -> Tensor | float:
        return 0.0 if self.addend is None else _finite(self.addend) * self.product.beta

    @lazy
    def _unbiased(self) -> Tensor:
        """The size of the scaled sum by itself."""
        return _finite(self.exact - self._added).abs_()

    @lazy
    def _running(self) -> Tensor:
        """What an accumulator comes to hold, even where the addend then cancels it."""
        return self._unbiased if self.addend is None else self._unbiased + torch.as_tensor(self._added).abs()

    @lazy
    def _largest(self) -> list[float]:
        return [largest(each) for each in self.operands]

    def _typical(self, p: Precision) -> Tensor:
        return p.typical_error(self.terms, self._magnitude, self._running) + self._roundings(p, 0.0) + self._flushed(p)

    def _error(self, p: Precision) -> Tensor:
        magnitude = self._magnitude
        error = p.sum_error(self.terms, magnitude, self._running)
        if p.product_error and self.run.spread:  # independent roundings mostly cancel
            likely = self._unbiased + 3 * (magnitude * (abs(self.scale) * math.prod(self._largest))).sqrt()
            error -= p.product_error * (magnitude - likely).clamp(min=0)
        if self._is_whole:
            error.masked_fill_(magnitude * (SCALE_STEPS * p.blocks) <= 1 / (p.lenient_unit or p.unit), 0)
        error += self._flushed(p)
        error += self._roundings(p, error)
        error = p.unless_overflow(error, magnitude / min(abs(self.scale) or 1, 1))
        return error.where(self.exact.isfinite() | error.isinf(), 0)

    @lazy
    def _is_whole(self) -> bool:
        """Small whole numbers lose nothing in any order of addition, nor to TF32."""
        tensors = self.operands if self.addend is None else [*self.operands, self.addend]
        return (
            not self.run.spread
            and all(float(scale * SCALE_STEPS).is_integer() for scale in (self.scale, self.product.beta))
            and all(torch.equal(each, each.round().clamp_(-LARGEST_WHOLE, LARGEST_WHOLE)) for each in tensors)
        )

    def _flushed(self, p: Precision) -> float:
        """bfloat16 matrix units flush subnormals."""
        if p.dtype != torch.bfloat16:
            return 0.0
        return self.terms * (1 + max(self._largest)) * max(abs(self.scale), 1) * BFLOAT16_FLUSH

    def _roundings(self, p: Precision, error: Tensor | float) -> Tensor | float:
        """Of the values that torch itself stores in half between two kernels. One that overflows spoils the result."""
        stored = self._stored(p) if p.half_unit else None
        if stored is None:
            return 0.0
        size, count, scale = stored
        rounding = p.half_unit * (size + error) + count * scale * p.half_tiny / 2
        return rounding.masked_fill_(size + error > scale * torch.finfo(p.dtype).max, math.inf)

    def _stored(self, p: Precision) -> tuple[Tensor, int, float] | None:
        """Their total size in the result, their number, and what they are multiplied by afterwards."""
        if self.name == OUTPUT:  # the addend may come after the product was rounded
            return None if self.addend is None else (self._unbiased, 1, 1)
        if self.is_addends:  # the incoming gradient is scaled, and then summed
            is_summed = self.terms > 2 or p.blocks > 1
            return (self._magnitude, self.terms, 1) if is_summed and self.scale not in (0, 1) else None
        if self.scale not in (0, 1):  # the gradient is a product, which is then scaled
            return self._unbiased, 1, abs(self.scale)
        return self._broadcast(p) if self.product.operator is MATMUL else None

    def _broadcast(self, p: Precision) -> tuple[Tensor, int, float] | None:
        """A factor that the batch shares gets a gradient from each matrix, and those are summed."""
        run, factor = self.run, self.run.args[self.name]
        batch = torch.broadcast_shapes(*(run.args[each].shape[:-2] for each in MATMUL.factors))
        count = math.prod(batch) // max(math.prod(factor.shape[:-2]), 1)
        if not batch or (count == 1 and p.blocks == 1):
            return None
        if count * factor.numel() > MOST_PARTIALS:
            return self._magnitude, count, 1
        gradient, matrix = run.gradient, factor
        if factor.dim() == 1:
            lacking = -2 if self.name == MATMUL.factors[0] else -1
            gradient, matrix = gradient.unsqueeze(lacking), factor.unsqueeze(lacking)
        each = run.changed(gradient, **{self.name: matrix.expand(*batch, *matrix.shape[-2:])})[self.name]
        return _finite(each).abs_().sum_to_size(matrix.shape).view(factor.shape), count, 1

    def _nearest(self, got: Tensor, p: Precision) -> Expected:
        """Where infinity meets a zero that a kernel may skip, or a subnormal that it may flush."""
        exact, nan = self.exact, got.isnan()
        if not self.scale:
            run, scale = self.run, "beta" if self.is_addends else "alpha"
            reached = ~replace(run, args={**run.args, scale: 1}).results[self.name].isfinite()
            skipped = torch.zeros_like(exact) if self.addend is None else self.addend * self.product.beta
            exact = torch.where(reached & nan, math.nan, skipped)
        elif any(map(_has_subnormal, self.operands)):
            exact = exact.masked_fill(exact.isinf() & nan, math.nan)
        return Expected(exact, lambda p: self._error(p).maximum(4 * p.unit * _finite(exact).abs()))


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def _has_subnormal(tensor: Tensor) -> bool:
    return bool(((tensor != 0) & (tensor.abs() < BFLOAT16_FLUSH)).any())


REFERENCES = [ProductReference(operator) for operator in OPERATORS]
