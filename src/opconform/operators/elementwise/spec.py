"""Arithmetic, elementary functions, selections, comparisons and logic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opconform.cases.model import Arguments
from opconform.declaration import FLOATS, Choice, Dtypes, Independent, Number, Output, Param, SameAs, Tensor, readers
from opconform.declaration.promotion import Operand, Promoting, floating, is_scalar, result_type
from opconform.errors import CaseError

_WORDS, _NARROW = ("i64", "i32"), ("i16", "i8", "u8")
#: A kernel may refuse the integers that models rarely give it.
ANY = Dtypes((*FLOATS, *_WORDS), optional=(*_NARROW, "bool"))
NUMBERS = Dtypes((*FLOATS, *_WORDS), optional=_NARROW)
REALS = Dtypes(FLOATS, optional=(*_WORDS, *_NARROW, "bool"))
BITS = Dtypes((*_WORDS, "bool"), optional=_NARROW)


class Elementwise(Promoting):
    """Its `operands` broadcast against each other, and are promoted to one dtype. `options` follow them.

    Those in `numbers` may be Python numbers, and those in `optional` may be None. Where `is_real` holds for the
    arguments, integers are promoted to float32. A `test` gives booleans.
    """

    def __init__(
        self,
        name: str,
        operands: str = "input",
        dtypes: Dtypes = ANY,
        *,
        numbers: str = "",
        optional: str = "",
        options: Mapping[str, Param] | None = None,
        is_real: Callable[[Arguments], bool] | None = None,
        test: bool = False,
        **details: Any,
    ) -> None:
        self.operands, self._is_real = tuple(operands.split()), is_real
        params: dict[str, Param] = {}
        for each, variable in zip(self.operands, "TUV"):
            if each in optional.split():
                params[each] = Operand("*elements", variable, None)
            elif each in numbers.split():
                params[each] = Operand("*elements", variable)
            else:
                params[each] = Tensor("*elements", variable, broadcasts=len(self.operands) > 1)
        super().__init__(
            name,
            params={**params, **(options or {})},
            results={"output": Output("*elements", "bool" if test else self.common_dtype, differentiable=not test)},
            axes={"elements": Independent(ranks=(2, 1, 4, 3, 0))},
            dtypes={"T": dtypes, **dict.fromkeys("UV"[: len(self.operands) - 1], SameAs("T"))},
            torch=f"torch.{name}",
            **{"has_out": True, "has_in_place": True, "has_second_derivative": not test, **details},
        )

    def common_dtype(self, args: Arguments) -> str:
        """The dtype that torch computes in. `args` may hold real tensors."""
        dtype = result_type(*(args[name] for name in self.operands))
        return floating(dtype) if self._is_real and self._is_real(args) else dtype

    def canonical(self, args: Arguments) -> Arguments:
        if self.original is not None and is_scalar(args["input"]):
            raise CaseError(f"{self.name}: input must be a tensor, since the result is written into it")
        return super().canonical(args)


def _alpha(value: Any) -> Any:
    """Booleans are added with a boolean alpha."""
    return value if isinstance(value, bool) else readers.number(value)


def _functions(*names: str) -> list[Elementwise]:
    return [Elementwise(name, dtypes=REALS, is_real=lambda args: True) for name in names]


def _pairs(names: Sequence[str], dtypes: Dtypes = ANY, **details: Any) -> list[Elementwise]:
    return [Elementwise(name, "input other", dtypes, **details) for name in names]


_BOTH = "input other"
_ALPHA = {"alpha": Param(_alpha, 1, (2, -1, 0.3, 0, -0.001))}
_VALUE = {"value": Number(1, (2, -1, 0.3, 0, -0.001))}
_ROUNDING = {"rounding_mode": Choice(("trunc", "floor"), None)}

OPERATORS = [
    *_pairs(["add"], numbers=_BOTH, options=_ALPHA),
    *_pairs(["sub"], NUMBERS, numbers=_BOTH, options=_ALPHA, kin="add"),
    *_pairs(["mul"], numbers=_BOTH),
    *_pairs(["div"], numbers=_BOTH, options=_ROUNDING, is_real=lambda args: args["rounding_mode"] is None),
    Elementwise("pow", "input exponent", numbers="input exponent"),
    Elementwise("neg", dtypes=NUMBERS),
    Elementwise("abs", dtypes=NUMBERS),
    *_functions("sqrt", "rsqrt", "reciprocal", "exp", "log", "sin", "cos", "erf", "tanh", "sigmoid"),
    Elementwise("clamp", "input min max", optional="min max"),
    *_pairs(["maximum", "minimum"], kin="maximum", has_in_place=False),
    Elementwise("lerp", "input end weight", Dtypes(FLOATS), numbers="weight"),
    Elementwise("addcmul", "input tensor1 tensor2", options=_VALUE),
    Elementwise("addcdiv", "input tensor1 tensor2", REALS, options=_VALUE, kin="addcmul"),
    *_pairs(["eq", "ne"], numbers="other", test=True, kin="eq"),
    *_pairs(["lt", "le", "gt", "ge"], numbers="other", test=True, kin="lt"),
    Elementwise("isfinite", test=True, has_out=False, has_in_place=False),
    *_pairs(["bitwise_and", "bitwise_or"], BITS, numbers=_BOTH, kin="bitwise_and", has_second_derivative=False),
    Elementwise("logical_not", dtypes=Dtypes((*FLOATS, *_WORDS, "bool"), optional=_NARROW), test=True),
]
