"""Carries an error through a formula, step by step, and through its derivatives.

An `Estimate` stands for a tensor inside a correct kernel: its exact value, and how far the kernel's value may be from
that. Each operation passes on what its operands' errors can do to its result, and adds its own rounding. Derivatives
are built from the same operations, so they have bounds too, to any order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opconform.errors import UsageError
from opconform.numerics.precision import Precision, rounding_of

#: From the gradient of a step's result to that of one operand.
Pullback = Callable[["Estimate"], "Estimate"]
Dims = int | tuple[int, ...] | list[int] | None

#: The ulps of each function: the most that CUDA's and OpenCL's tables allow.
ULPS = {
    "exp": 3, "expm1": 3, "log": 3, "log1p": 2, "sqrt": 3, "rsqrt": 2, "reciprocal": 2.5, "pow": 16,
    "tanh": 5, "erf": 16, "sin": 4, "cos": 4,
}  # fmt: skip
#: Tensor methods that only move, repeat or select data.
_MOVEMENTS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "t", "permute", "movedim"),
    *("expand", "contiguous", "clone", "flip", "roll", "narrow", "select", "repeat", "repeat_interleave"),
    *("index_select", "gather", "tril", "triu", "unfold"),
}
#: They give integers or booleans, which no error may change, so they take only values that have none.
_DECISIONS = {"argmax", "argmin", "eq", "ne", "lt", "le", "gt", "ge", "isfinite", "isinf", "isnan"}
#: Functions that are written with the methods of an `Estimate`. `numerics.formulas` fills it.
FORMULAS: dict[str, Callable[..., Any]] = {}
_ORDER = itertools.count()


def is_below(values: Tensor, limit: float) -> bool:
    """Whether every magnitude is. It takes one pass, and NaN is below nothing."""
    return not values.numel() or all(abs(each.item()) < limit for each in values.aminmax())


class Estimate:
    def __init__(
        self, value: Tensor, error: Tensor, precision: Precision, sources: Sequence[tuple[Estimate, Pullback]] = ()
    ) -> None:
        self.value, self.error, self.precision = value, error, precision
        self._sources = [(source, pullback) for source, pullback in sources if source.is_tracked]
        self.is_tracked: bool = bool(self._sources)
        self._order = next(_ORDER)

    @classmethod
    def exact(cls, value: Tensor, precision: Precision, *, tracked: bool = False) -> Estimate:
        estimate = cls(value, torch.zeros_like(value), precision)
        estimate.is_tracked = tracked
        return estimate

    @property
    def shape(self) -> torch.Size:
        return self.value.shape

    @property
    def unit(self) -> float:
        """What one step's rounding may cost, relatively."""
        return self.precision.unit + self.precision.lenient_unit

    def lifted(self, other: Any) -> Estimate:
        """A number or a tensor as a constant, which a kernel holds rounded."""
        if isinstance(other, Estimate):
            return other
        value = torch.as_tensor(other, dtype=torch.float64)
        return Estimate(value, (value.abs() * self.unit).masked_fill(value.half() == value, 0), self.precision)

    def _step(self, value: Tensor, error: Tensor, *sources: tuple[Estimate, Pullback]) -> Estimate:
        """An infinite value is exact. A finite one that the kernel cannot hold has no bound."""
        p = self.precision
        largest = torch.finfo(p.dtype).max if p.half_overflows else p.largest
        error = (error + (p.tiny + p.lenient_tiny)).nan_to_num_(math.inf, math.inf)
        if error.shape == value.shape and is_below(value, largest):
            return Estimate(value, error, p, sources)
        return Estimate(value, error.masked_fill(value.abs() > largest, math.inf).where(~value.isinf(), 0), p, sources)

    def widened(self, error: Tensor | float) -> Estimate:
        """The same value, less certain. Its gradient passes unchanged."""
        return Estimate(self.value, self.error + error, self.precision, [(self, lambda g: g)])

    def rounded(self) -> Estimate:
        """It may be rounded to the call's half dtype on its way, and so may its gradient."""
        if (half := self.precision.half) is None:
            return self
        (unit, tiny), size = rounding_of(half), self.value.abs() + self.error
        error = (self.error + unit * size + tiny / 2).masked_fill(size > torch.finfo(half).max, math.inf)
        return self._step(self.value, error, (self, Estimate.rounded))

    def detach(self) -> Estimate:
        return Estimate(self.value, self.error, self.precision)

    # Arithmetic

    def __add__(self, other: Any) -> Estimate:
        """The rounding goes by the operands' sizes, since a kernel may group or distribute a sum in another way."""
        b = self.lifted(other)
        error = self.error + b.error + self.unit * (self.value.abs() + b.value.abs())
        return self._step(self.value + b.value, error, (self, self._gathering), (b, b._gathering))

    def __mul__(self, other: Any) -> Estimate:
        b = self.lifted(other)
        value = self.value * b.value
        error = self.value.abs() * b.error + (b.value.abs() + b.error) * self.error + self.unit * value.abs()
        return self._step(value, error, (self, lambda g: self._gathering(g * b)), (b, lambda g: b._gathering(g * self)))

    def __neg__(self) -> Estimate:
        return Estimate(-self.value, self.error, self.precision, [(self, Estimate.__neg__)])

    def __sub__(self, other: Any) -> Estimate:
        return self + -self.lifted(other)

    def __rsub__(self, other: Any) -> Estimate:
        return -self + other

    def __truediv__(self, other: Any) -> Estimate:
        return self * self.lifted(other).reciprocal()

    def __rtruediv__(self, other: Any) -> Estimate:
        return self.reciprocal() * other

    def __pow__(self, exponent: float) -> Estimate:
        if exponent in (1, 2, 3):
            return math.prod([self] * (int(exponent) - 1), start=self)
        return self.function(lambda x: x**exponent, ULPS["pow"], lambda _: self ** (exponent - 1) * exponent)

    __radd__ = add = __add__
    __rmul__ = mul = __mul__
    neg, sub, div, pow = __neg__, __sub__, __truediv__, __pow__

    def square(self) -> Estimate:
        return self * self

    def where(self, condition: Tensor, other: Any) -> Estimate:
        """As `Tensor.where`: itself where `condition` holds."""
        b = self.lifted(other)
        sources: list[tuple[Estimate, Pullback]] = [
            (self, lambda g: self._gathering(g.where(condition, 0))),
            (b, lambda g: b._gathering(g.where(~condition, 0))),
        ]
        value, error = torch.where(condition, self.value, b.value), torch.where(condition, self.error, b.error)
        return Estimate(value, error, self.precision, sources)

    def maximum(self, other: Any) -> Estimate:
        """Where the errors leave open which is the larger, the gradient may go to either."""
        b = self.lifted(other)
        gap, doubt = self.value - b.value, self.error + b.error
        is_open = (gap.abs() <= doubt) | (gap == 0)
        share = Estimate((gap.sign() + 1) / 2, is_open.double(), self.precision)
        rest = Estimate(1 - share.value, share.error, self.precision)
        error = torch.where(is_open, self.error.maximum(b.error), torch.where(gap > 0, self.error, b.error))
        sources: list[tuple[Estimate, Pullback]] = [
            (self, lambda g: self._gathering(g * share)),
            (b, lambda g: b._gathering(g * rest)),
        ]
        return Estimate(self.value.maximum(b.value), error, self.precision, sources)

    def amax(self, dim: Dims = (), keepdim: bool = False) -> Estimate:
        """Any element that may be the largest may get the gradient."""
        dims = () if dim is None else dim
        top, least = self.value.amax(dims, keepdim=True), (self.value - self.error).amax(dims, keepdim=True)
        may_win, wins = self.value + self.error >= least, self.value == top
        is_open = may_win & (may_win.sum(dims, keepdim=True) > 1)
        share = Estimate(wins / wins.sum(dims, keepdim=True).double(), is_open.double(), self.precision)
        error = self.error.where(may_win, 0).amax(dims, keepdim=True)
        largest = Estimate(top, error, self.precision, [(self, lambda g: g * share)])
        return largest if keepdim else largest.view(self.value.amax(dims).shape)

    def masked_fill(self, mask: Tensor, value: float) -> Estimate:
        return self.where(~mask, value)

    # Sums

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Estimate:
        value = self.value.sum(dim, keepdim=True)
        terms, magnitude = self.value.numel() // max(value.numel(), 1), self.value.abs().sum(dim, keepdim=True)
        error = self.error.sum(dim, keepdim=True)
        if terms > 1:
            error = self.precision.unless_overflow(error + self.precision.sum_error(terms, magnitude, value), magnitude)
        total = self._step(value, error, (self, lambda g: g._spread(self.shape)))
        return total if keepdim else total.view(value.sum(dim).shape)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Estimate:
        total = self.sum(dim, keepdim)
        return total * (total.value.numel() / max(self.value.numel(), 1))

    def _spread(self, shape: torch.Size) -> Estimate:
        return Estimate(self.value.expand(shape), self.error.expand(shape), self.precision, [(self, self._gathering)])

    def _gathering(self, gradient: Estimate) -> Estimate:
        """The gradient of a result into which this was broadcast, as its own."""
        extra = len(gradient.shape) - len(self.shape)
        dims = [at for at, size in enumerate(gradient.shape) if at < extra or size != self.shape[at - extra]]
        return gradient.sum(dims, keepdim=True).view(self.shape) if dims else gradient

    def __matmul__(self, other: Any) -> Estimate:
        b = self.lifted(other)
        if len(b.shape) == 1:
            return (self @ b.unsqueeze(-1)).squeeze(-1)
        if len(self.shape) == 1:
            return (self.unsqueeze(0) @ b).squeeze(-2)
        p, sizes, other_sizes = self.precision, self.value.abs(), b.value.abs()
        value, magnitude = self.value @ b.value, sizes @ other_sizes
        error = sizes @ b.error + self.error @ (other_sizes + b.error) + p.sum_error(self.shape[-1], magnitude, value)
        return self._step(
            value,
            p.unless_overflow(error, magnitude),
            (self, lambda g: self._gathering(g @ b.mT)),
            (b, lambda g: b._gathering(self.mT @ g)),
        )

    matmul = __matmul__

    @property
    def mT(self) -> Estimate:
        return self.transpose(-1, -2)

    # Functions

    def function(
        self,
        exact: Callable[[Tensor], Tensor],
        ulps: Tensor | float,
        slope: Callable[[Estimate], Estimate],
        floor: float = 0.0,
    ) -> Estimate:
        """A function that is monotonic within the error, to so many ulps plus `floor`. `slope` gets the result."""
        value = exact(self.value)
        moves = [(exact(self.value + side * self.error) - value).abs() for side in (-1, 1)]
        error = torch.maximum(*moves) + (2 * ulps * self.precision.unit + self.precision.lenient_unit) * value.abs()
        result: Estimate = self._step(value, error + floor, (self, lambda g: g * slope(result)))
        return result

    def reciprocal(self) -> Estimate:
        inverse = self.function(torch.reciprocal, ULPS["reciprocal"], lambda y: -(y * y))
        return inverse.widened(torch.where(self.error > self.value.abs(), math.inf, 0))

    def exp(self) -> Estimate:
        """Fast kernels scale the argument for `exp2`, so the error grows with it. The result may be flushed to zero."""
        ulps = ULPS["exp"] + 1.2 * self.value.abs().nan_to_num(0, 0, 0)
        return self.function(torch.exp, ulps, lambda y: y, self.precision.smallest_normal)

    def log(self) -> Estimate:
        """Near 1, fast kernels have only an absolute error."""
        return self.function(torch.log, ULPS["log"], lambda _: self.reciprocal()).widened(8 * self.precision.unit)

    def log1p(self) -> Estimate:
        return self.function(torch.log1p, ULPS["log1p"], lambda _: (self + 1).reciprocal())

    def expm1(self) -> Estimate:
        return self.function(torch.expm1, ULPS["expm1"] + 1.2 * self.value.clamp(0, 1000), lambda _: self.exp())

    def sqrt(self) -> Estimate:
        return self.function(lambda x: x.clamp(min=0).sqrt(), ULPS["sqrt"], lambda y: 0.5 / y)

    def rsqrt(self) -> Estimate:
        return self.function(torch.rsqrt, ULPS["rsqrt"], lambda y: y * y * y * -0.5)

    def tanh(self) -> Estimate:
        return self.function(torch.tanh, ULPS["tanh"], lambda y: 1 - y * y)

    def erf(self) -> Estimate:
        return self.function(torch.erf, ULPS["erf"], lambda _: (-(self * self)).exp() * (2 / math.sqrt(math.pi)))

    def sigmoid(self) -> Estimate:
        ulps = ULPS["exp"] + ULPS["reciprocal"] + 1 + 1.2 * (-self.value).clamp(0, 1000)
        return self.function(torch.sigmoid, ulps, lambda y: y * (1 - y), self.precision.smallest_normal)

    def sin(self) -> Estimate:
        return self.function(torch.sin, ULPS["sin"], lambda _: self.cos()).widened(self.error**2)

    def cos(self) -> Estimate:
        return self.function(torch.cos, ULPS["cos"], lambda _: -self.sin()).widened(self.error**2)

    def softmax(self, dim: int) -> Estimate:
        """Any shift gives the same result, so the maximum brings no error. An online softmax is within this too."""
        weights = (self - self.value.amax(dim, keepdim=True)).exp()
        shares = (weights / weights.sum(dim, keepdim=True)).detach()

        def pullback(g: Estimate) -> Estimate:
            return result * (g - (result * g).sum(dim, keepdim=True))

        result: Estimate = Estimate(shares.value, shares.error, self.precision, [(self, pullback)])
        return result

    # Moving data

    def moved(self, move: Callable[[Tensor], Tensor]) -> Estimate:
        """`move` may copy, repeat and drop elements, and add zeros."""

        def back(values: Tensor) -> Tensor:
            with torch.enable_grad():
                leaf = torch.zeros_like(self.value, requires_grad=True)
                return torch.autograd.grad(move(leaf), leaf, values)[0]

        def pullback(g: Estimate) -> Estimate:
            value, counts = back(g.value), back(torch.ones_like(g.value))
            error = back(g.error) + self.precision.scatter_error(counts, back(g.value.abs()), value)
            return Estimate(value, error, self.precision, [(g, lambda h: h.moved(move))])

        return Estimate(
            move(self.value.contiguous()), move(self.error.contiguous()), self.precision, [(self, pullback)]
        )

    def __getitem__(self, index: Any) -> Estimate:
        return self.moved(lambda values: values[index])

    def __getattr__(self, name: str) -> Any:
        if name in _MOVEMENTS:
            method = "reshape" if name == "view" else name
            return lambda *args, **kwargs: self.moved(lambda values: getattr(values, method)(*args, **kwargs))
        if name in FORMULAS:
            return partial(FORMULAS[name], self)
        if name in _DECISIONS:
            return partial(self._decided, name)
        if name in ("dim", "ndim", "size", "numel", "dtype", "device"):
            return getattr(self.value, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith("_"):  # in place; the formula must go on with what it returns
            return getattr(self, name[:-1])
        raise _unknown(name)

    def _decided(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        if any(each.error.any() for each in (self, *args) if isinstance(each, Estimate)):
            raise UsageError(f"Steps follows {name} only of inputs, since rounding could change it otherwise")
        return getattr(self.value, name)(
            *(each.value if isinstance(each, Estimate) else each for each in args), **kwargs
        )

    def __lt__(self, other: Any) -> Tensor:
        return self._decided("lt", other)

    def __le__(self, other: Any) -> Tensor:
        return self._decided("le", other)

    def __gt__(self, other: Any) -> Tensor:
        return self._decided("gt", other)

    def __ge__(self, other: Any) -> Tensor:
        return self._decided("ge", other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any], kwargs: Any = None) -> Any:
        """`torch.exp(x)` and `F.softmax(x, 1)` mean the methods of the same names."""
        name = function.__name__
        options = {key: each for key, each in (kwargs or {}).items() if each is not None and key != "_stacklevel"}
        if options.get("inplace") is False:
            del options["inplace"]
        if name in ("cat", "stack", "einsum"):  # their first argument is no tensor
            return FORMULAS[name](*args, **options)
        if name == "where" and args[0].dtype == torch.bool:
            args = (args[1], args[0], *args[2:])
        some = next((each for each in args if isinstance(each, Estimate)), None)
        if some is None:
            raise _unknown(name)
        return getattr(some.lifted(args[0]), name)(*args[1:], **options)


def _unknown(name: str) -> UsageError:
    return UsageError(f"Steps cannot follow an error through {name}; give it a formula without that")


def derivatives(seeds: Sequence[tuple[Estimate, Estimate]], leaves: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """The gradients of `leaves`, from pairs of a result and its incoming gradient."""
    pending: dict[int, tuple[Estimate, Estimate]] = {}

    def receive(step: Estimate, gradient: Estimate) -> None:
        earlier = pending.get(step._order)
        pending[step._order] = step, gradient if earlier is None else earlier[1] + gradient

    for result, gradient in seeds:
        receive(result, gradient)
    done = {}
    while pending:
        step, gradient = pending.pop(max(pending))  # a step is younger than all its operands
        done[step._order] = gradient
        for source, pullback in step._sources:
            receive(source, pullback(gradient))
    return {
        name: done.get(leaf._order) or Estimate.exact(torch.zeros_like(leaf.value), leaf.precision)
        for name, leaf in leaves.items()
    }
