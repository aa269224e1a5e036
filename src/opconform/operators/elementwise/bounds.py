"""What is right for each elementwise operator."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.numerics.estimate import Estimate
from opconform.operators.elementwise import answers, formulas
from opconform.operators.elementwise.errors import ErrorRule
from opconform.operators.elementwise.reference import ElementwiseReference
from opconform.operators.elementwise.spec import OPERATORS
from opconform.tensors.values import TORCH_DTYPES

_SELECTIONS = ("neg", "abs", "clamp", "maximum", "minimum")
#: Each elementary function's slope, from its input and its result.
_SLOPES: dict[str, Callable[[Estimate, Estimate], Estimate]] = {
    "sqrt": lambda x, y: 0.5 / y,
    "rsqrt": lambda x, y: y * y * y * -0.5,
    "reciprocal": lambda x, y: -(y * y),
    "exp": lambda x, y: y,
    "log": lambda x, y: x.reciprocal(),
    "sin": lambda x, y: x.cos(),
    "cos": lambda x, y: -x.sin(),
    "erf": lambda x, y: (-(x * x)).exp() * (2 / math.sqrt(math.pi)),
    "tanh": lambda x, y: 1 - y * y,
    "sigmoid": lambda x, y: y * (1 - y),
}


def _is_minus_zero(x: Tensor) -> Tensor:
    """There the sign of a root's infinite slope goes by the form in which it is written."""
    return (x == 0) & x.signbit()


def _elementary(name: str) -> ErrorRule:
    formula = formulas.function(getattr(Estimate, name), _SLOPES[name])
    return ErrorRule(formula, is_unsure=_is_minus_zero if name in ("sqrt", "rsqrt") else None)


def _has_no_real_power(x: Tensor, e: Tensor) -> Tensor:
    """Autograd rounds e - 1, which may make it a whole number, or an odd one even."""
    return x.signbit() & ((e != e.round()) | (e.abs() > 255))


#: An operator that is not named gives booleans or integers, and is exact.
RULES = {
    "add": ErrorRule(formulas.add, has_steps=True),
    "sub": ErrorRule(lambda a, b, alpha: formulas.add(a, -b, alpha), has_steps=True),
    "mul": ErrorRule(Estimate.mul, kept_wide=("other",)),
    "div": ErrorRule(lambda a, b, mode: formulas.divide(a, b), kept_wide=("other",)),
    "pow": ErrorRule(formulas.power, uses_own_dtypes=True, also_right=answers.root, is_unsure=_has_no_real_power),
    "lerp": ErrorRule(
        formulas.lerp,
        has_steps=True,
        kept_wide=("weight",),
        uses_own_dtypes=True,
        also_right=answers.interpolated,
        difference=("weight", "end", "input"),
    ),
    "addcmul": ErrorRule(formulas.addcmul, has_steps=True, kept_wide=("value",), uses_own_dtypes=True),
    "addcdiv": ErrorRule(formulas.addcdiv, has_steps=True, kept_wide=("value",), uses_own_dtypes=True),
    **{name: _elementary(name) for name in _SLOPES},
    **{name: ErrorRule(formulas.selection(getattr(torch, name)), is_exact=True) for name in _SELECTIONS},
}
_ROUNDED = {
    "trunc": ErrorRule(kept_wide=("other",), also_right=answers.truncated),
    "floor": ErrorRule(kept_wide=("other",), also_right=answers.floored),
}


class DivisionReference(ElementwiseReference):
    def rule(self, args: Arguments) -> ErrorRule:
        return _ROUNDED.get(args["rounding_mode"]) or super().rule(args)

    def _invoke(self, operator: Any, args: Arguments) -> Tensor:
        """The CPU traps where an integer quotient overflows, and that would end the process."""
        if args["rounding_mode"] == "trunc" and (dtype := self.operator.common_dtype(args)) in ("i32", "i64"):
            a, b = (torch.as_tensor(args[name]).to(TORCH_DTYPES[dtype]) for name in ("input", "other"))
            if ((a == torch.iinfo(a.dtype).min) & (b == -1)).any():
                raise OverflowError(f"the lowest {dtype} divided by -1 does not fit, and stops the CPU's kernel")
        return super()._invoke(operator, args)


REFERENCES = [
    (DivisionReference if "rounding_mode" in each.params else ElementwiseReference)(
        each, RULES.get(each.name, ErrorRule())
    )
    for each in OPERATORS
]
