"""The rows of `standard`. Most have a few thousand elements and a tail, which costs little more than a few do."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from opconform.cases.model import Fill
from opconform.cases.names import GRADIENT
from opconform.cases.vocabulary import DTYPES
from opconform.operators.elementwise import data
from opconform.operators.elementwise.space import ABSENT, BROADCASTS, NUMBER, ElementwiseSpace
from opconform.operators.elementwise.spec import OPERATORS
from opconform.operators.space import Pick

#: Past 2,048 elements and a multiple of no vector, with sizes that all differ.
RAGGED = ((3, 5, 7, 21), (2, 3, 11, 35), (3, 17, 5, 9))
MATRIX = (17, 131)
#: Whole vectors on every axis, which the fastest kernels ask for.
ALIGNED = (2, 8, 4, 32)
SHAPES = (
    *(
        (),
        (0,),
        (3, 0, 5),
        (1,),
        (3,),
        (7,),
        (16,),
        (2, 33),
        (255,),
        (1024,),
        (4, 1024),
        (8195,),
        (1031, 1),
        (1, 1, 9, 1),
    ),
    *((2, 3, 4, 5, 7), (2, 3, 2, 3, 2, 5), (2, 1, 3, 2, 2, 3, 2, 3)),
)
#: Past the 16-bit limits of a launch: in all, along the last axis, and along the first.
LONG = ((257, 259), (66571,), (65539, 2))
HUGE = (1031, 1027)

_LAYOUTS = ("transposed", "strided", "channels_last", "offset", "expanded", "cropped", "reordered", "channel_slice")
_DENSE = ("channels_last", "transposed", "offset", "reordered.offset")
_FLOATS = ("f32", "f16", "bf16")
#: The first is the input's, and the second the other operands'.
_PROMOTIONS = (
    *(("f16", "f32"), ("f32", "f16"), ("bf16", "f32"), ("f16", "bf16"), ("f32", "i64"), ("i32", "f32"), ("i64", "f16")),
    *(("bf16", "i32"), ("f32", "bool"), ("i32", "i64"), ("i64", "i32"), ("u8", "i8"), ("i8", "u8"), ("bool", "i32")),
    ("f32", "f64"),
)


class AimedSpace(ElementwiseSpace):
    is_aimed_only = True

    def aimed(self, rng: random.Random) -> Iterable[Any]:
        rows = _Rows(self, rng)
        return rows.in_place() if self.operator.original else rows.plain()


class _Rows:
    def __init__(self, space: ElementwiseSpace, rng: random.Random) -> None:
        self.space, self.rng, self.op = space, rng, space.op.removesuffix("_")
        self.operands, self.all = space.tensors, (*space.dtypes, *space.optional_dtypes)
        self.floats = [each for each in _FLOATS if each in self.all]
        self.integers = [each for each in self.all if not DTYPES[each].is_float]
        #: The dtypes that have kernels of their own. A function such as exp has none for integers.
        self.main = [each for each in space.dtypes if each not in ("f64", "i32" if self.floats else "")]
        self._dtypes = itertools.cycle(rng.sample(self.main, len(self.main)))
        self._shapes = itertools.cycle(RAGGED)
        self.options = {name: values for name, values in space.options.items() if name.endswith(" value")}

    def plain(self) -> Iterator[Pick | list[Pick]]:
        yield from self.layouts()
        yield from self.lone_layouts((*self.operands, GRADIENT) if self.floats else self.operands)
        yield from self.outs()
        yield from self.values(self.floats, data.KINDS[1:])
        yield from self.integer_values()
        yield from self.ranges(self.floats)
        yield from self.sizes()
        yield from self.broadcasts()
        yield from self.numbers()
        yield from self.promotions(_PROMOTIONS)
        yield from self.option_values()
        yield from self.neighbours()
        yield from self.second_derivatives()

    def in_place(self) -> Iterator[Pick | list[Pick]]:
        """A kernel that works on a dense copy may forget to copy the result back."""
        written = [each for each in _LAYOUTS if each != "expanded"]
        for (at, layout), (turn, dtype) in itertools.product(enumerate(written), enumerate(self.main)):
            layouts = dict.fromkeys(self.operands, layout if (at + turn) % 3 == 1 else "contiguous")
            direction = {"pass": "backward" if (at + turn) % 2 else "forward"}
            yield self.row(self._laid_out({**layouts, "input": layout}), self._any_option(), direction, dtype=dtype)
        if "i32" in self.space.dtypes:
            yield from (self.row(dtype=each) for each in self.integers if each not in self.main)
        yield from self.lone_layouts(self.operands[1:], _LAYOUTS[:2])
        for dtype in self.main:
            yield self.row(self._any_option(), dtype=dtype, shape=ALIGNED)
        yield from (self.row(data=kind) for kind in ("special pairs", "large"))
        yield from (self.row(shape=shape) for shape in ((), (0, 3), (5,)))
        yield self.row({"pass": "forward"}, shape=LONG[0], layouts=self.rng.choice(("contiguous", "transposed")))
        for name, form in itertools.product(self.operands[1:], ("outer axes", "last axis", "0-d")):
            yield self.row({f"{name} is": form}, self._any_option())
        for name, dtype in itertools.product(self.space.numbers[-1:], self.main):
            layout = self.rng.choice(("contiguous", *written[:3]))
            yield self.row({f"{name} is": NUMBER}, self._any_option(), dtype=dtype, layouts=layout)
        yield from self.promotions((("f16", "f32"), ("f32", "bf16"), ("i32", "i64"), ("f32", "i64")), ("full",))
        for name, values in self.options.items():
            yield from (self.row({name: value}) for value in values[1:])
        yield [self.row({"pass": "forward"}, shape=MATRIX)] * 2

    def row(self, *picks: Pick, **more: Any) -> Pick:
        """The dtypes and the ragged shapes take turns where a row does not name one."""
        pick = {key: value for each in (*picks, more) for key, value in each.items()}
        return {"dtype": pick.get("dtype") or next(self._dtypes), "shape": next(self._shapes), **pick}

    def _laid_out(self, layouts: dict[str, str]) -> Pick:
        names = (*self.operands, GRADIENT)
        return {"layouts": None, **{f"{name} layout": layouts.get(name, "contiguous") for name in names}}

    def _any_option(self) -> Pick:
        return {name: self.rng.choice((values[0], *values[:4])) for name, values in self.options.items()}

    def layouts(self) -> Iterator[Pick]:
        """Each layout on each tensor in each dtype; and one layout on all, which a fast path takes for contiguous."""
        names = (*self.operands, GRADIENT)
        for dtype in self.main:
            step = self.rng.choice((1, 3, 5))
            for turn in range(len(_LAYOUTS)):
                layouts = {name: _LAYOUTS[(turn + step * at) % len(_LAYOUTS)] for at, name in enumerate(names)}
                shape = {"shape": MATRIX} if turn == 0 else {}
                yield self.row(self._laid_out(layouts), self._any_option(), shape, dtype=dtype)
            for layout in _DENSE[: 4 if dtype == self.main[0] else 3] if len(self.operands) > 1 else _DENSE[:1]:
                yield self.row(dtype=dtype, layouts=layout, **({"shape": ALIGNED} if layout == "offset" else {}))
        yield self.row(layouts="offset", shape=ALIGNED)
        yield from (self.row(layouts="npu", shape=(2, 19, 3, 5)) for _ in range(2))

    def lone_layouts(self, names: Sequence[str], layouts: Sequence[str] = _LAYOUTS[:5]) -> Iterator[Pick]:
        """A kernel may look at the strides of one tensor, and take the others to be like it."""
        is_differentiable = self.space.operator.results["output"].differentiable
        for name, layout in itertools.product(names, layouts):
            if name != GRADIENT:
                yield self.row(self._laid_out({name: layout}))
            elif is_differentiable:  # the gradient of a sum is one element, broadcast
                layout = "broadcast" if layout == "expanded" else layout
                yield self.row(self._laid_out({name: layout}), dtype=self.rng.choice(self.floats))

    def outs(self) -> Iterator[Pick]:
        if self.space.operator.has_out:
            for layout in ("contiguous", *(each for each in _LAYOUTS if each != "expanded")):
                for dtype in (self.main[0], self.rng.choice(self.main[1:])):
                    yield self.row({"out layout": layout}, self._any_option(), dtype=dtype)
            yield self.row({"out layout": "offset"}, shape=ALIGNED)
            for layout, out in (
                ("transposed", "contiguous"),
                ("channels_last", "channels_last"),
                ("strided", "transposed"),
            ):
                yield self.row({"out layout": out}, layouts=layout)
            for name, form in itertools.product(self.operands[1:][-1:], (NUMBER, "outer axes")):
                if form != NUMBER or name in self.space.numbers:
                    yield self.row({"out layout": "transposed", f"{name} is": form})

    def values(self, dtypes: Sequence[str], kinds: Sequence[str]) -> Iterator[Pick]:
        if self.op in data.RANGES:  # its ranges have these
            kinds = [each for each in kinds if each not in ("close", "large", "small")]
        for dtype, kind in itertools.product(dtypes, kinds):
            yield self.row(dtype=dtype, data=kind, shape=(7, 75))
        if dtypes:
            yield from (self.row(dtype="f64", data=kind, shape=(7, 75)) for kind in ("signed", "close"))
            yield self.row(data="special pairs", dtype=self.rng.choice(dtypes), layouts="strided", shape=(7, 75))
            yield self.row(data="special pairs", dtype=self.rng.choice(dtypes), shape=ALIGNED)
            for name, form in itertools.product(self.operands[1:], ("0-d", "last axis")):
                yield self.row({f"{name} is": form}, data="special pairs", dtype=self.rng.choice(dtypes), shape=(9, 19))

    def integer_values(self) -> Iterator[Pick]:
        """Sums that wrap round, and neighbours that float32 or float64 cannot tell apart."""
        for dtype in self.integers:
            kinds = ["signed", "extremes"] if dtype != "bool" else ["signed"]
            if "i64" not in self.space.dtypes:
                kinds = ["signed", "large"] if dtype == "i64" else ["signed"]
            elif dtype in ("i64", "i32"):
                kinds += ["close", "negative", "large"]
            for kind, mode in itertools.product(kinds, self._modes()):
                yield self.row(mode, dtype=dtype, data=kind, shape=(3, 175))
            if dtype not in self.main and "i64" in self.space.dtypes:
                for layout in _LAYOUTS[:4] if dtype in ("i32", "bool") else self.rng.sample(_LAYOUTS[:4], 2):
                    yield self.row(self._any_option(), dtype=dtype, layouts=layout)
                for name in self.operands[1:][-1:]:
                    yield self.row({f"{name} is": self.rng.choice(BROADCASTS)}, dtype=dtype, shape=ALIGNED)

    def _modes(self) -> list[Pick]:
        name = "rounding_mode value"
        return [{name: each} for each in self.options[name]] if name in self.options else [{}]

    def ranges(self, dtypes: Sequence[str]) -> Iterator[Pick]:
        for dtype, (low, high) in itertools.product(dtypes, data.RANGES.get(self.op, ())):
            if fill := data.within(dtype, low, high):
                direction = "forward" if dtype == "f16" and 0 < high < 1e-4 else "backward"  # a gradient would overflow
                yield self.row({"input fill": fill, "pass": direction}, dtype=dtype, shape=(7, 147))

    def sizes(self) -> Iterator[Pick]:
        for shape in SHAPES:
            layouts = "reordered" if len(shape) > 5 else "contiguous"
            yield self.row(shape=shape, layouts=layouts)
        for dtype in self.main:
            yield from (self.row(dtype=dtype, shape=shape) for shape in ((), (5,), ALIGNED, (3, 2731)))
            yield self.row({"pass": "backward" if dtype == "f32" else "forward"}, dtype=dtype, shape=LONG[1])
        yield self.row({"pass": "forward"}, shape=LONG[0], layouts="transposed")
        yield self.row({"pass": "forward"}, shape=LONG[2], layouts="cropped")
        yield self.row({"pass": "forward"}, dtype=self.main[0], shape=HUGE)
        yield self.row({"pass": "forward"}, dtype=self.rng.choice(self.main[1:3]), shape=(263, 1027))

    def broadcasts(self) -> Iterator[Pick]:
        """The gradient of a tensor that is broadcast is a sum, and whole numbers show one lost term."""
        if len(self.operands) == 1:
            return
        for name, form in itertools.product(self.operands, BROADCASTS):
            yield self.row({f"{name} is": form}, dtype=self.main[0])
            layout = self.rng.choice(("contiguous", *_LAYOUTS[:3]))
            yield self.row({f"{name} is": form}, self._any_option(), shape=(2, 3, 5, 8), layouts=layout)
        first, *_, last = self.operands
        for one, other in (("last axis", "outer axes"), ("inner axis", "last axis"), ("0-d", "0-d")):
            yield self.row(
                {f"{first} is": one, f"{last} is": other}, shape=MATRIX if one == "last axis" else (3, 4, 5, 7)
            )
        for shape, form in (((0, 5), "outer axes"), ((2, 3, 2, 3, 5), "inner axis"), ((9, 9), "last axis")):
            yield self.row({f"{last} is": form}, shape=shape)
        yield self.row({f"{last} is": "outer axes", "pass": "forward"}, shape=LONG[0])
        for dtype in self.floats:
            positive = {f"{name} fill": Fill("ints", (1, 2)) for name in (*self.operands, GRADIENT)}
            yield self.row({f"{last} is": "outer axes"}, positive, dtype=dtype, shape=(1031, 5))
            if dtype == "f32":
                yield self.row({f"{last} is": "last axis"}, positive, dtype=dtype, shape=(3, 4099))
                yield self.row({f"{first} is": "0-d"}, positive, dtype=dtype, shape=(3, 1031))

    def numbers(self) -> Iterator[Pick]:
        """Kernels keep a path for a Python number, and often one for each of a few values."""
        for name in self.space.numbers:
            is_left = name == "input"
            reals = data.real_numbers(self.op) if self.floats else ()
            reals = (2, 0.5, 10, 1, 0, -2) if is_left and self.op == "pow" else reals[: 3 if is_left else None]
            halves = itertools.cycle(self.floats[1:])
            for number in reals:
                kind = "signed" if number in (0.3, 0.5, 1.5) or self.op == "pow" else self._kind_beside(number)
                for dtype in ("f32", next(halves)) if abs(number) < 1e5 else self.floats:
                    yield self._with_number(name, number, dtype=dtype, data=kind, shape=(3, 67))
            for number, kind in zip(reals[:8], itertools.cycle(("special pairs", "negative"))):
                yield self._with_number(name, number, dtype=self.rng.choice(self.floats), data=kind, shape=(3, 67))
            for dtype in self.integers:
                wholes = data.whole_numbers(self.op, dtype)
                few = wholes if dtype == "i64" and not is_left else (wholes[1], wholes[-1])[: 2 - is_left]
                for number, mode in zip(few, itertools.cycle(self._modes()[::-1][:2])):
                    fill = {} if abs(number) < 2**24 else {"input fill": Fill("ints", (number - 2, number + 2))}
                    kind = "whole" if abs(number) < 3 else "small"
                    yield self._with_number(name, number, fill, mode, dtype=dtype, data=kind, shape=(3, 67))
            for dtype, number in (("i32", 0.5), ("i64", 2.0), ("u8", 1.5), ("bool", 2), ("f16", True)):
                if (
                    dtype in self.all and self.floats and not (is_left and number is True)
                ):  # the number decides the result's dtype, or does not
                    yield self._with_number(name, number, dtype=dtype, data="whole", shape=(3, 67))
            for layout in _LAYOUTS[:4]:
                yield self.row({f"{name} is": NUMBER}, self._any_option(), layouts=layout)
            if self.space.operator.params[name].default is None:
                other = next(each for each in self.space.numbers if each != name)
                for form, kind in itertools.product((NUMBER, "full", "0-d"), ("signed", "whole", "special pairs")):
                    yield self.row({f"{name} is": form, f"{other} is": ABSENT}, data=kind, shape=(3, 67))

    def _kind_beside(self, number: float) -> str:
        """Whole numbers meet a whole one in a tie, and small values show a huge factor."""
        return (
            "small"
            if number == 1e5
            else "large"
            if number in (1e-9, 524288)
            else "whole"
            if number % 1 == 0
            else "signed"
        )

    def _with_number(self, name: str, number: Any, *picks: Pick, **more: Any) -> Pick:
        return self.row({f"{name} is": NUMBER, f"{name} number": number}, *picks, **more)

    def promotions(self, pairs: Sequence[tuple[str, str]], forms: Sequence[str] = ("full", "0-d")) -> Iterator[Pick]:
        """A 0-d tensor changes the result's dtype only if it is of a higher kind."""
        others = itertools.cycle(self.operands[1:])
        for (own, other), name in zip(pairs, others):
            for form in forms if own in self.all and other in self.all else ():
                kind = "large" if {own, other} <= {"i32", "i64", "f32"} and form == "full" else "signed"
                pick = {f"{name} dtype": other, f"{name} is": form}
                if self.op == "lerp":
                    pick = {"weight dtype": other, "weight is": "0-d"}
                layout = self.rng.choice(("contiguous", "contiguous", *_LAYOUTS[:2]))
                yield self.row(pick, self._any_option(), dtype=own, data=kind, shape=(7, 147), layouts=layout)
        if len(self.operands) > 1 and len(forms) > 1 and self.floats:
            yield self.row({"input is": "0-d", **{f"{name} dtype": "f16" for name in self.operands[1:]}}, dtype="f32")

    def option_values(self) -> Iterator[Pick]:
        last = self.operands[-1]
        for name, values in self.options.items():
            for value in values[1:]:
                for dtype in self.main:
                    yield self.row({name: value}, dtype=dtype, data="signed" if dtype in _FLOATS else "negative")
                for form in (*[NUMBER] * (last in self.space.numbers), "0-d", "last axis"):
                    yield self.row({name: value, f"{last} is": form}, shape=(3, 67))
                for kind in ("special pairs", "whole", "large"):
                    yield self.row({name: value}, data=kind, dtype=self.rng.choice(self.floats), shape=(7, 75))

    def neighbours(self) -> Iterator[Pick | list[Pick]]:
        """Calls in a row that differ in one choice, for a cache whose key lacks it; and one call on new data."""
        last, base = self.operands[-1], {"dtype": self.main[0], "shape": (6, 20), "pass": "forward"}
        varied: dict[str, Sequence[Any]] = {name: values[:3] for name, values in self.options.items()}
        varied |= {
            "dtype": self.main[:3],
            "layouts": ("contiguous", "transposed"),
            "shape": ((6, 20), (20, 6), (6, 21)),
        }
        if len(self.operands) > 1:
            varied |= {f"{last} is": ("full", "outer axes", "last axis"), f"{last} dtype": ("same", self.main[1])}
        for name, choices in varied.items():
            yield [{**base, name: choice} for choice in choices]
        for name in self.space.numbers:
            yield [{**base, f"{name} is": NUMBER, f"{name} number": each, "data": "whole"} for each in (2, 1, 0)]
        if len(self.operands) > 1:
            yield [{**base, f"{last} is": "0-d", "pass": "backward"}] * 3
        yield [self.row(shape=(4, 1025), dtype=self.main[0])] * 2
        yield self.row({"pass": "forward"}, repeat=8)

    def second_derivatives(self) -> Iterator[Pick]:
        if self.space.operator.has_second_derivative:
            second, last = {"pass": "second derivative", "shape": (3, 19)}, self.operands[-1]
            yield self.row(second, dtype="f32")
            yield self.row(second, self._any_option(), {f"{last} is": "outer axes"}, dtype="f32", layouts="transposed")
            for name in self.space.numbers[-1:]:
                yield self.row(second, {f"{name} is": NUMBER}, dtype="f16")
        if len(self.operands) > 1 and self.floats:
            yield from (self.row({"pass": "one gradient"}, dtype="f32", shape=(3, 19)) for _ in range(2))


SPACES = [AimedSpace(operator) for operator in OPERATORS]
