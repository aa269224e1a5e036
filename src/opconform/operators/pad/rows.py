"""Padding."""

from __future__ import annotations

import math
import random

from opconform.cases.model import Arguments
from opconform.cases.vocabulary import DTYPES
from opconform.declaration.registry import BUILT_IN
from opconform.operators.space import Pick, Space


class PadSpace(Space):
    def __init__(self, mode: str, rank: int, op: str = "pad") -> None:
        super().__init__(BUILT_IN[op], rank, mode)
        if mode in ("reflect", "replicate"):  # torch lacks bool and fp8 there
            self.optional_dtypes = ()
        self.mode = mode
        self.options = {"amount": ("uneven", "even", "before", "after", "one axis", "most", "crop", "mixed", "none")}
        self.sized_options = ("pad width",)
        self.presets = ({}, {"amount": "even"})
        self.rarer_presets = ({"amount": "after"}, {"amount": "before"}, {"amount": "none", "pad width": 37})

    def _limit(self, size: int) -> int:
        return {"reflect": size - 1, "circular": size}.get(self.mode, size + 2)

    def _amounts(self, kind: str, size: int, rng: random.Random) -> tuple[int, int]:
        top = min(self._limit(size), 9)
        first, second = (min(amount, top) for amount in rng.sample([1, 2, 3], 2))
        cropped = rng.randint(min(1, size - 1), min(size // 2, 3)) if size > 1 else 0
        kept = min(first, self._limit(size - cropped))  # wider than what the crop leaves has no one meaning
        return {
            "uneven": (first, second),
            "even": (first, first),
            "before": (first, 0),
            "after": (0, first),
            "most": rng.choice([(top, top), (top, second), (first, top)]),
            "crop": rng.choice([(-cropped, -min(1, size - cropped - 1)), (0, -cropped)]),
            "mixed": rng.choice([(-cropped, kept), (kept, -cropped)]),
            "none": (0, 0),
        }[kind]

    def pad(self, shape: list[int], axes: int, pick: Pick, rng: random.Random) -> tuple[int, ...]:
        """Lengthens the last axis of `shape` if a wide pad needs it."""
        only = rng.randrange(axes)
        kinds = [pick["amount"]] * axes
        if pick["amount"] == "one axis":
            kinds = ["uneven" if axis == only else "none" for axis in range(axes)]
        pad = [amount for kind, size in zip(kinds, shape[::-1]) for amount in self._amounts(kind, size, rng)]
        if width := pick.get("pad width"):
            shape[-1] += width * (self.mode in ("reflect", "circular"))
            pad[:2] = rng.choice([(width, 1), (1, width)])
        return tuple(pad)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        shape = list(self.shape(pick, [pick[name] for name in self.spatial]))
        pad = self.pad(shape, self.rank, pick, rng)
        return {"input": tuple(shape), "pad": pad, "mode": self.mode}


class ConstantPadSpace(PadSpace):
    def __init__(self, op: str, rank: int) -> None:
        super().__init__("constant", rank, op)
        self.options["value"] = (0, 1.47, -3, "extreme", "infinite", "nan")
        self.options["padded axes"] = ("spatial", "last", "all", "all but one")
        self.options["leading axes"] = (2, 0, 3) if rank != 2 else (2, 0)
        self.sensitive = {"value": 1.47}
        self.rarer_presets = [each | self.sensitive for each in ({"amount": "even"}, *self.rarer_presets)]
        self.unclustered = ("leading axes", "padded axes") if rank != 2 else ("leading axes",)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        shape = list(self.shape(pick, [pick[name] for name in self.spatial]))
        if pick["leading axes"] == 3:
            shape.insert(0, 2)
        elif pick["leading axes"] == 0 and max(shape[: -self.rank]) < 7:
            shape = shape[-self.rank :]
        axes = {"spatial": self.rank, "last": 1, "all": len(shape), "all but one": max(len(shape) - 1, 1)}
        count = axes[pick["padded axes"]]
        if pick.get("frugal"):  # each padded axis multiplies a long one
            count, pick = min(count, self.rank + 1), {**pick, "amount": rng.choice(["one axis", "one axis", "after"])}
        pad = self.pad(shape, count, pick, rng)
        return {"input": tuple(shape), "pad": pad, "value": self._value(pick)}

    def _value(self, pick: Pick) -> float:
        value, dtype = pick["value"], DTYPES[pick["dtype"]]
        if pick["dtype"] in self.optional_dtypes:
            return 0 if value == 0 else 1.47 if dtype.is_float else 1
        if dtype.is_float:
            extreme = -6e4 if pick["dtype"] == "f16" else -1e30
            named = {"extreme": extreme, "infinite": (-math.inf, math.inf)[pick["salt"] % 3 == 0], "nan": math.nan}
            return named[value] if isinstance(value, str) else value
        # F.pad takes its value through a double, which holds whole numbers up to 2^53.
        highest = min(dtype.highest, 2**53 - 1) if self.op == "pad" else dtype.highest
        whole = {0: 0, 1.47: 7, -3: -3 if dtype.lowest else 200, "extreme": highest, "nan": int(highest) // 3 | 1}
        return whole.get(value, max(dtype.lowest, -(2**53)))


SPACES = [
    *(PadSpace(mode, rank) for mode in ("reflect", "replicate", "circular") for rank in (1, 2, 3)),
    *(ConstantPadSpace(op, rank) for op in ("pad", "constant_pad_nd") for rank in (1, 2, 3)),
]
