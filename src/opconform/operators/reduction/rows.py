"""The family's spaces. Each has two extents, `rows` and `length`, and a form that says where they lie."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from opconform.cases.data import input_fill
from opconform.cases.model import Arguments, Call, DtypeName, Fill, Shape
from opconform.cases.names import GRADIENT
from opconform.cases.vocabulary import DTYPES, FLOATS, HALVES
from opconform.declaration.operator import SUM_DATA
from opconform.operators.reduction import spec
from opconform.operators.reduction.along import Along
from opconform.operators.space import Axes, Pick, Space

#: A form has a letter for each dimension: L has the length and R the rows, and l and r are short. The operator works
#: along L and l. A form that ends in a dot is reduced whole, with no `dim`.
ONE_DIM = ("rRL", "LR", "rLR", "RL", "RLr", "L", "rLrRr")
WHOLE = ("lLl.", "L.")
SEVERAL_DIMS = ("rRlL", "lLR", "lRLl", "LrlR", "lL", "rlRlrL")
#: Kernels differ for the innermost dimension, the outermost and one between.
MAIN_FORMS = ONE_DIM[:3]

#: As (rows, length): past a warp, a block and a split, with tails and without, and tall as well as wide.
SIZES = ((67, 33), (5, 300), (261, 19), (3, 1031), (35, 131), (64, 64), (2, 4101), (8, 512))
PAST_16_BITS = 2**16 + 1037
LAYOUTS = ("contiguous", "transposed", "channels_last", "strided", "offset", "cropped", "reordered", "expanded")
#: A mark is the one value that decides its slice. They lie at the ends of slices, or all along them.
MARKS = ("last marks", "spread marks")
NON_FINITE_MARKS = {"nan marks": math.nan, "infinite marks": math.inf, "minus infinite marks": -math.inf}
ORDER_DATA = (
    "signed",
    "ties",
    "positive",
    "negative",
    "offset",
    "large",
    "lowest",
    "small",
    "special",
    "minus infinity",
)
#: Short dimensions have size 1 where they would take a tensor past so many elements, or a row's own "room".
ROOM = 6000


def _mixed(axes: Axes, count: int, rng: random.Random) -> Iterator[Pick]:
    """`count` rows, in which each axis goes through its choices in an order of its own, again and again."""

    def shuffled(choices: Sequence[Any]) -> Iterator[Any]:
        while True:
            yield from rng.sample(list(choices), len(choices))

    for values in itertools.islice(zip(*map(shuffled, axes.values())), count):
        yield dict(zip(axes, values))


def _sizes(form: str, pick: Pick, rng: random.Random) -> list[int]:
    sizes = [{"L": pick["length"], "R": pick["rows"]}.get(letter, 1) for letter in form]
    short = [position for position, letter in enumerate(form) if letter.islower()]
    if "R" not in form and (short or pick["rows"] > max(pick["length"], 7)):  # a vector has only one size to try
        sizes[short.pop(0) if short else 0] = pick["rows"]
    for position in short:
        size = rng.choice((2, 1, 2) if pick.get("frugal") else (2, 3, 2, 4))
        fitting = [each for each in (size, min(size, 2)) if each * math.prod(sizes) <= pick.get("room", ROOM)]
        sizes[position] = max(fitting, default=1)
    return sizes


def _product(**axes: Sequence[Any]) -> list[Pick]:
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


class AlongSpace(Space):
    operator: Along
    #: Whether the operator only compares its values, so that they may reach the ends of the range.
    copies = False
    #: A value that outweighs the rest of its slice, and the range of the rest.
    mark = (1000, -3, 3)
    #: Lengths that real models have.
    usual_lengths: Sequence[int] = (64, 768, 4096)
    #: The length at which a slice is split among many blocks.
    longest = 2**18 + 77

    def __init__(self, operator: Along, forms: Sequence[str], data: Sequence[str] = SUM_DATA, **options: Sequence[Any]):
        super().__init__(operator, 0)
        self.extents = {"rows": (3, 1, 2, 5, 7), "length": (6, 1, 2, 5, 7)}
        self.reduced, self.usual, self.data = ("length",), {"length": self.usual_lengths}, data
        self.options = {"form": forms, "counted": ("forwards", "backwards"), **options}
        self.options |= {"keepdim": (False, True)} if "keepdim" in operator.params else {}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        form = pick["form"]
        sizes = _sizes(form.rstrip("."), pick, rng)
        args = {name: pick[name] for name in self.options if name in self.operator.params}
        dims = [position for position, letter in enumerate(form) if letter in "Ll"]
        if pick["counted"] == "backwards":  # several dimensions come out of order, and not all from the same end
            dims = [each - len(sizes) * (at == 0 or rng.random() < 0.5) for at, each in enumerate(reversed(dims))]
        dim = None if form.endswith(".") else dims[0] if len(dims) == 1 else tuple(dims)
        return {**args, "input": tuple(sizes), "dim": dim}

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        layout = layout.replace("channels_last", "transposed") if len(shape) == 2 else layout
        return super().laid_out(shape, layout, pick, name)

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        data, dtype = pick["data"], pick["dtype"]
        if name == GRADIENT:
            return self.companion_fill(data)
        if data == "signed" and pick["length"] > 7 and pick["salt"] % 2:  # one lost element would hide among the rest
            data = MARKS[0]
        if data.endswith("marks"):
            return self.marks(data, pick, args)
        return self.plain_fill(data, dtype)

    def plain_fill(self, data: str, dtype: str) -> Fill | None:
        return input_fill(data, dtype, copies=self.copies)

    def mark_for(self, pick: Pick) -> tuple[float, int, int]:
        return self.mark

    def marks(self, data: str, pick: Pick, args: Arguments) -> Fill | None:
        """About every second slice gets a mark, each at another place."""
        info, shape, form = DTYPES[pick["dtype"]], args["input"], pick["form"]
        length = math.prod(size for size, letter in zip(shape, form) if letter in "Ll")
        slices = max(math.prod(shape) // max(length, 1), 1)
        step = 2 * length + 1 if data in (MARKS[0], "lone marks") else (length + length // slices) | 1
        if data == MARKS[1] and slices == 1:
            step = length // 3 + 1
        value, low, high = self.mark_for(pick)
        if info.lowest == 0 and min(value, low) < 0:  # the same order, without negative numbers
            least = int(min(value, low))
            value, low, high = value - least, low - least, high - least
        if pick["dtype"] == "bool":
            value, low, high = (1, 0, 0) if value > high else (0, 1, 1)
        value = NON_FINITE_MARKS.get(data, value) if info.is_float else min(value, info.highest)
        return Fill("marks", (value, step, low, high))

    def aimed(self, rng: random.Random) -> Iterator[Pick | list[Pick]]:
        """Each group has every combination of a few axes, with other choices beside them in turn."""
        forms = self.options["form"]
        main = (*MAIN_FORMS, *(each for each in (WHOLE[0], SEVERAL_DIMS[2]) if each in forms))
        dtypes = [each for each in (*self.dtypes, *self.rare_dtypes[:2]) if each != "f64"]
        own = {name: each for name, each in self.options.items() if name not in ("form", "counted", "keepdim")}
        flags = {name: each for name, each in own.items() if len(each) == 2}
        dense, floats = LAYOUTS[:1], FLOATS[:3]
        groups = [
            _product(dtype=dtypes, form=main, layouts=dense, size=((9, 531),)),
            _product(dtype=dtypes, form=main[:2], layouts=dense, size=((16, 256), (1061, 5))),
            _product(dtype=floats, form=main[:1], layouts=LAYOUTS[3:6], size=((4, 64),)),
            _product(dtype=dtypes, form=main[:1], layouts=LAYOUTS[1:5], size=((2, 1061),)),
            _product(dtype=floats, form=main[2:3], layouts=LAYOUTS[1:5], size=((3, 1061),)),
            _product(dtype=floats, form=(main[1], *main[3:]), layouts=LAYOUTS[1:3], size=((19, 131),)),
            _product(dtype=dtypes[:4], size=((1, PAST_16_BITS),), data=MARKS[:1], form=("L",), layouts=dense),
            _product(form=main, layouts=LAYOUTS[3:]),
            _product(form=forms, size=((261, 19), (2, 4101))),
            _product(form=main, data=(*NON_FINITE_MARKS, "special"), dtype=("f32", rng.choice(HALVES))),
            _product(form=main, size=((2, PAST_16_BITS), (PAST_16_BITS, 2)), data=MARKS[:1], layouts=dense),
            _product(dtype=dtypes, size=((2, 8209),), data=("positive", "large" if self.copies else MARKS[0])),
            _product(form=("L",), size=((1, self.longest),), dtype=("f32",), data=MARKS[:1], layouts=dense),
            _product(**flags, size=SIZES[:4] + SIZES[6:7], data=("ties", "spread marks")) if flags else [],
        ]
        for name, choices in own.items():
            groups += [_product(dtype=floats, **{name: choices}), _product(form=main[:2], **{name: choices})]
        if self.operator.has_out:
            groups.append(
                _product(form=main[:3], size=SIZES[:1], **{"out layout": ("strided", "transposed", "offset")})
            )
        telling = (*MARKS, *(each for each in self.data if each not in ("special", "minus infinity", "large")))
        beside: Axes = {**self.options, "dtype": (*dtypes, "f32"), "data": telling, "size": SIZES}
        beside |= {"layouts": dense * 4 + LAYOUTS[1:5], "pass": ("backward", "backward", "forward")}
        for group in groups:
            for row, others in zip(group, _mixed(beside, len(group), rng)):
                pick = others | row
                yield pick | dict(zip(("rows", "length"), pick["size"]), room=17_000)
        yield from self._after_a_split(main)

    def _after_a_split(self, forms: Sequence[str]) -> Iterator[list[Pick]]:
        """A split kernel keeps partial results and counters, which the next call may find as they were left."""
        for form, dtype in zip(forms, itertools.cycle(FLOATS[:2])):
            pick = {"form": form, "dtype": dtype, "rows": 2, "pass": "forward", "data": "spread marks"}
            yield [
                {**pick, "length": 5003},
                {**pick, "length": 5003, "data": "positive"},
                {**pick, "length": 2503, "data": "negative"},
            ]


class SumSpace(AlongSpace):
    """For the operators that take `dtype=`."""

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        if self.operator.original and pick["dtype"] == "bool":  # a bool tensor cannot hold its own running sum
            pick = {**pick, "dtype": "u8"}
        return super().call(pick, repeat)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        dtype = self.result_dtype(pick)
        return {**super().arguments(pick, rng), "dtype": dtype and DtypeName(dtype)}

    def result_dtype(self, pick: Pick) -> str | None:
        dtype, result, salt = pick["dtype"], pick["result"], pick["salt"]
        is_float = DTYPES[dtype].is_float
        if self.operator.original:
            return None if result == "default" else dtype
        if self.op == "mean" and not is_float:
            return "f32"
        if result == "wider":
            return "f32" if dtype in HALVES else "f64" if dtype == "f64" else dtype if is_float else "i32"
        if result == "narrower":
            return HALVES[salt % 2] if is_float else ("i16", "i8", "u8")[salt % 3]
        if result == "other kind":
            return ("i32", "i64")[salt % 2] if is_float else "f32"
        return None

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        dtype, result = pick["dtype"], args["dtype"] and args["dtype"].name
        if name != GRADIENT and result and DTYPES[dtype].is_float and (result in HALVES or not DTYPES[result].is_float):
            # Within the range of the result's dtype. Whole numbers convert to a half exactly, and have one right sum.
            is_whole = result in HALVES and pick["data"] in ("signed", "whole")
            return Fill("ints" if is_whole else "uniform", (-9, 9))
        return super().fill(name, pick, args)

    def plain_fill(self, data: str, dtype: str) -> Fill | None:
        """Integers overflow their own dtype, and int64 has digits that a double lacks."""
        if DTYPES[dtype].is_float or data in ("whole", "small"):
            return super().plain_fill(data, dtype)
        return (
            input_fill(data, dtype, copies=True)
            if dtype != "i64" or data == "large"
            else Fill("ints", (-(2**54), 2**55))
        )


class VarianceSpace(AlongSpace):
    mark = (100, -3, 3)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        args = super().arguments(pick, rng)
        if args["correction"] == "a third":  # it still shows in a long slice
            args["correction"] = pick["length"] // 3
        return args

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name != GRADIENT and pick["data"] == "offset" and max(pick["length"], pick["rows"]) > 500:
            return Fill("normal", (20, 1))  # in a long sum, a higher mean may rightly drown the spread
        return super().fill(name, pick, args)


class NormSpace(SumSpace):
    mark = (-100, 1, 4)

    def mark_for(self, pick: Pick) -> tuple[float, int, int]:
        if pick["data"] == "lone marks":  # the other slices are zero throughout
            return -3, 0, 0
        return (0, 1, 4) if pick["ord"] == 0 else (-1, 30, 90) if pick["ord"] < 0 else self.mark

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        """An unusual order takes powers, which must stay within the range."""
        if pick["ord"] not in (0, 1, 2, math.inf, -math.inf) and pick["data"] in ("large", "small", "offset"):
            pick = {**pick, "data": "negative"}
        return AlongSpace.fill(self, name, pick, args)


class LogSumExpSpace(AlongSpace):
    mark = (12, -3, 3)
    usual_lengths = (64, 1000, 32000)

    def plain_fill(self, data: str, dtype: str) -> Fill | None:
        """Wide values overflow an exp that lacks its shift, and low ones are drowned by a spare lane of zero."""
        ranges = {"wide": (-100, 100), "low": (-120, -110)}
        if data in ranges and DTYPES[dtype].lowest < 0:
            return Fill("uniform", ranges[data])
        return super().plain_fill(data, dtype)


class OrderSpace(AlongSpace):
    copies = True
    usual_lengths: Sequence[int] = (8, 64, 1000, 32000)

    def mark_for(self, pick: Pick) -> tuple[float, int, int]:
        """All on the side of zero on which a spare lane of zero would win."""
        is_largest = self.op.endswith("max") or pick.get("largest") or pick.get("descending")
        return (-1, -120, -2) if is_largest else (1, 2, 120)


class SortSpace(OrderSpace):
    usual_lengths = (8, 64, 1024)
    longest = 2**17 + 77


class TopKSpace(OrderSpace):
    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        k, length = pick["k"], pick["length"]
        if isinstance(k, str):
            k = {"half": (length + 1) // 2, "all": length}[k]
        elif k > length and k not in self.options["k"]:  # k is being tried for its own sake
            length = k + rng.choice((0, 3, k // 2))
        return super().arguments({**pick, "length": length, "k": min(k, length)}, rng)


class TruthSpace(AlongSpace):
    def __init__(self, operator: Along) -> None:
        super().__init__(operator, ALL_FORMS, ("signed", "spread marks", "no marks", "whole", "small", "special"))

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        """Most calls are on bool, so rows that name a common dtype take that as often."""
        if pick["dtype"] == "f32" and pick["data"] == "signed" and pick["salt"] % 3:
            pick = {**pick, "dtype": "bool"}
        return super().call(pick, repeat)

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        """On random data nearly every slice would have the same answer."""
        data = pick["data"]
        if data == "no marks":
            return Fill("values", (int(self.op == "all"),))
        is_plain = data in self.data[3:] and pick["length"] <= 7
        return super().fill(name, pick if is_plain or data.endswith("marks") else {**pick, "data": MARKS[0]}, args)

    def mark_for(self, pick: Pick) -> tuple[float, int, int]:
        """A true value may be negative, vanish in a cast, or have no bit in its lowest bytes."""
        info = DTYPES[pick["dtype"]]
        odd = [1, *([0.25, -1e-4] if info.is_float else [int(info.highest + 1) // 2] * (info.highest > 1))]
        value = [*odd, *[-1] * (info.lowest < 0)][pick["salt"] // 3 % (len(odd) + (info.lowest < 0))]
        if self.op == "any":
            return value, 0, 0
        return (0, 1, 9) if value > 0 else (0, -9, -1)


ALL_FORMS = (*ONE_DIM, *WHOLE, *SEVERAL_DIMS)
_RESULTS = ("default", "wider", "narrower", "other kind")
_ORDERS = (2, 1, math.inf, -math.inf, 0, 3, 0.5, 1.5, -1, -2)
_BOTH = (False, True)

_TOPK = TopKSpace(
    spec.TOPK, ONE_DIM, ORDER_DATA, k=(3, 1, "half", "all", 8, 50), largest=_BOTH[::-1], sorted=_BOTH[::-1]
)
_TOPK.sized_options = _TOPK.slow_sizes = ("k",)

SPACES = [
    SumSpace(spec.SUM, ALL_FORMS, result=_RESULTS),
    SumSpace(spec.MEAN, ALL_FORMS, result=_RESULTS[:3]),
    SumSpace(spec.CUMSUM, ONE_DIM, result=_RESULTS),
    VarianceSpace(spec.VAR, ALL_FORMS, (*SUM_DATA, "constant"), correction=(1, 0, 2, 0.5, "a third")),
    NormSpace(spec.VECTOR_NORM, ALL_FORMS, (*SUM_DATA, "lone marks"), ord=_ORDERS, result=_RESULTS[:2]),
    LogSumExpSpace(
        spec.LOGSUMEXP,
        (*ONE_DIM, *SEVERAL_DIMS),
        ("signed", "wide", "low", "whole", "positive", "offset", "small", "special", "minus infinity"),
    ),
    *(OrderSpace(operator, ALL_FORMS, ORDER_DATA) for operator in (spec.AMAX, spec.AMIN)),
    *(OrderSpace(operator, (*ONE_DIM, *WHOLE), ORDER_DATA) for operator in (spec.ARGMAX, spec.ARGMIN)),
    *map(TruthSpace, (spec.ANY, spec.ALL)),
    _TOPK,
    *(SortSpace(each, ONE_DIM, ORDER_DATA, descending=_BOTH, stable=_BOTH) for each in (spec.SORT, spec.ARGSORT)),
]
