"""The choices of an elementwise call: what each operand is, its dtype and its data. Every choice makes a valid call."""

from __future__ import annotations

import math
import random
from typing import Any

from opconform.cases.model import Arguments, Call, Fill, Shape, TensorSpec
from opconform.cases.names import GRADIENT
from opconform.cases.vocabulary import DTYPES, FLOATS
from opconform.declaration.promotion import Operand, can_cast, dtype_name, is_scalar
from opconform.operators.elementwise import data
from opconform.operators.elementwise.spec import Elementwise
from opconform.operators.space import Pick, Space

#: What an operand lacks of the result's shape.
BROADCASTS = ("outer axes", "last axis", "all but channels", "inner axis", "one element", "0-d")
FULL, NUMBER, ABSENT = "full", "number", "absent"
#: An operand's dtype beside the call's own.
_OTHERS = ("same", "f32", "f16", "bf16", "i64", "i32", "u8", "i8", "bool")
_WITHOUT_BOOL = ("pow", "clamp", "addcmul")
#: Above this a size is being tried for its own sake, so the tensor must have a dimension for it.
_SMALL = 7


class ElementwiseSpace(Space):
    """Beside its axes, a pick may have a "shape", a "number" for each operand, and a "fill" for each tensor."""

    operator: Elementwise

    def __init__(self, operator: Elementwise) -> None:
        super().__init__(operator, 0)
        self.data, self.extents = data.KINDS, {"elements": (19, 1, 2, 5, 7)}
        if self.op in _WITHOUT_BOOL:
            self.optional_dtypes = [each for each in self.optional_dtypes if each != "bool"]
        self.options = {"elements rank": (2, 1, 4, 3, 0)}
        self.numbers = [name for name, each in operator.params.items() if isinstance(each, Operand)]
        for name, param in operator.params.items():
            if name not in self.tensors:
                self.options[f"{name} value"] = (param.default, *param.choices)
            elif len(self.tensors) > 1:
                forms = (FULL, *BROADCASTS, *[NUMBER] * (name in self.numbers), *[ABSENT] * (param.default is None))
                self.options[f"{name} is"] = forms
        for name in self.tensors[1:]:
            self.options[f"{name} dtype"] = _OTHERS

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        """Choices that torch refuses together give way: first the other dtypes, then the numbers, then the dtype."""
        if pick["dtype"] not in (*self.dtypes, *self.optional_dtypes):
            pick = {**pick, "dtype": self.dtypes[pick["salt"] % len(self.dtypes)]}
        concessions: list[Pick] = [
            {},
            {f"{name} dtype": "same" for name in self.tensors},
            {f"{name} number": 2 if pick["dtype"] != "bool" else True for name in self.numbers},
            {"dtype": FLOATS[pick["salt"] % 3]},
        ]
        for concession in concessions:
            pick = {**pick, **concession}
            if self._is_valid(args := self._described(pick)):
                break
        if "value" in args and not all(args[name].is_float for name in self.tensors[1:]):
            pick = {**pick, "pass": "forward"}  # autograd scales an integer factor in its own dtype, which may wrap
        return super().call({**pick, "common": self.operator.common_dtype(args)}, repeat)

    def _described(self, pick: Pick) -> Arguments:
        args = self.arguments(pick, random.Random(pick["salt"]))
        return {
            name: TensorSpec(self.dtype_of(name, pick), each) if isinstance(each, tuple) else each
            for name, each in args.items()
        }

    def _is_valid(self, args: Arguments) -> bool:
        operator, op = self.operator, self.op.removesuffix("_")
        given = {name: args[name] for name in self.tensors if args[name] is not None}
        dtypes, common = {name: dtype_name(each) for name, each in given.items()}, operator.common_dtype(args)
        taken = (*self.dtypes, *self.optional_dtypes)
        if any(dtype not in taken for name, dtype in dtypes.items() if not is_scalar(given[name])):
            return False
        if operator.original and operator.results["output"].differentiable and not can_cast(common, dtypes["input"]):
            return False
        is_real = DTYPES[common].is_float
        refusals = {
            "sub": lambda: "bool" in dtypes.values(),
            "div": lambda: common == "bool" or (not is_real and given["other"] in (0, -1)),
            "pow": lambda: not is_real and is_scalar(given["exponent"]) and given["exponent"] < 0,
            "lerp": lambda: (
                len({dtypes[name] for name in dtypes if name != "weight" or _has_dimensions(given[name])}) > 1
            ),
            "addcdiv": lambda: not any(DTYPES[dtypes[name]].is_float for name in self.tensors[1:]),
        }
        return common in taken and not (op in refusals and refusals[op]())

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        shape, forms = self._shape(pick, rng), self._forms(pick)
        args: Arguments = {}
        for name, form in forms.items():
            args[name] = self._number(name, pick) if form == NUMBER else _lacking(shape, form)
        is_real = any(
            isinstance(each, float) or (isinstance(each, tuple) and DTYPES[self.dtype_of(name, pick)].is_float)
            for name, each in args.items()
        )
        for name in self.operator.params.keys() - args.keys():
            value = pick[f"{name} value"]
            if is_scalar(value) and not is_real:
                value = 1 if pick["dtype"] == "bool" else math.ceil(value * 10) if value % 1 else value
                value = abs(value) if "u8" in (self.dtype_of(each, pick) for each in self.tensors) else value
            args[name] = value
        return self.operator.bind((), args)

    def _shape(self, pick: Pick, rng: random.Random) -> Shape:
        if "shape" in pick:
            return pick["shape"]
        size = pick["elements"]
        rank = pick["elements rank"] or int(not 0 < size <= _SMALL)
        shape = [rng.choice((1, 1, 2) if pick.get("frugal") else (2, 3, 1, 4)) for _ in range(rank)]
        if shape:
            shape[-1 if rng.random() < 0.7 else rng.randrange(rank)] = size
        return tuple(shape)

    def _forms(self, pick: Pick) -> dict[str, str]:
        forms = {name: pick.get(f"{name} is", FULL) for name in self.tensors}
        if self.operator.original or all(each == NUMBER for each in forms.values()):
            forms["input"] = FULL
        if forms["input"] == NUMBER and pick.get("out layout") and not DTYPES[pick["dtype"]].is_float:
            forms["input"] = "0-d"  # the bitwise functions take no out= beside a number on the left
        limits = [name for name in self.numbers if self.operator.params[name].default is None]
        if limits and all(forms[name] == ABSENT for name in limits):
            forms[limits[0]] = NUMBER
        if any(forms[name] == NUMBER for name in limits):  # clamp takes numbers or tensors, and not one of each
            forms |= {name: NUMBER for name in limits if forms[name] != ABSENT}
        elif limits and ABSENT not in forms.values() and pick["pass"] != "forward":
            forms["input"] = FULL  # autograd raises for an input that is broadcast between two tensors
        return forms

    def _number(self, name: str, pick: Pick) -> Any:
        if f"{name} number" in pick:
            return pick[f"{name} number"]
        op, dtype = self.op.removesuffix("_"), pick["dtype"]
        numbers = data.real_numbers(op)[:4] if DTYPES[dtype].is_float else data.whole_numbers(op, dtype)[:3]
        number = numbers[pick["salt"] % len(numbers)]
        return number + 1 if name == "max" else number

    def dtype_of(self, name: str, pick: Pick) -> str:
        other = pick.get(f"{name} dtype", "same")
        return pick["dtype"] if other == "same" or pick.get("input is") == NUMBER else other

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if f"{name} fill" in pick:
            return pick[f"{name} fill"]
        if name == GRADIENT:  # a sum of terms of both signs may cancel until its bound says nothing
            is_summed = any(pick.get(f"{each} is") in BROADCASTS for each in self.tensors)
            return Fill("uniform", (-0.2, 1)) if is_summed else None
        op, position, dtype = self.op.removesuffix("_"), self.tensors.index(name), self.dtype_of(name, pick)
        return data.operand_fill(op, name, position, pick["data"], dtype, pick["common"], pick["salt"])

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """For a matrix, the layout that stands beside the contiguous one is the transposed."""
        if len(shape) == 2:
            layout = layout.replace("channels_last", "transposed")
        return super().laid_out(shape, layout, pick, name)


def _has_dimensions(operand: Any) -> bool:
    return not is_scalar(operand) and bool(operand.shape)


def _lacking(shape: Shape, form: str) -> Shape | None:
    if form == ABSENT:
        return None
    kept = {
        "last axis": range(len(shape) - 1),
        "all but channels": (min(len(shape) - 1, 1),),
        "inner axis": [axis for axis in range(len(shape)) if axis != max(len(shape) - 3, 0)],
        "one element": (),
    }.get(form, range(len(shape)))
    sizes = tuple(size if axis in kept else 1 for axis, size in enumerate(shape))
    return {"0-d": (), "outer axes": sizes[-1:]}.get(form, sizes)
