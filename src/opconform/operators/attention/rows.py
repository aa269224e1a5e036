"""Attention."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator

from opconform.cases.data import input_fill
from opconform.cases.geometry import geometry
from opconform.cases.layouts import PERMUTED, Layout
from opconform.cases.model import Arguments, Fill, Shape
from opconform.cases.names import GRADIENT
from opconform.operators.attention.data import ADDED, DATA, HIDING, data_fill, mask_fill
from opconform.operators.attention.spec import ATTENTION, HEAD_SIZE, HEADS, KEY, KEYS, MASK, QUERIES, QUERY, VALUE
from opconform.operators.covering import cover
from opconform.operators.space import Axes, Pick, Space

DTYPES = ("f16", "bf16", "f32")
#: The axes that a mask has, of batch, heads, queries and keys. A 1 is broadcast.
MASK_SHAPES = ("bhqk", "qk", "b1qk", "1hqk", "b11k", "hqk", "11qk", "bh1k", "bhq1")
#: As models leave them: heads split from a projection or from a packed one, a part of a cache, and sequence first.
MODEL_LAYOUTS = ("contiguous", "split heads", "packed", "cache", "sequence first")
#: Queries and keys: whole tiles, tails on either side, and each the longer.
PROMPTS = ((64, 64), (128, 128), (65, 65), (131, 131), (33, 200), (150, 47), (17, 129), (64, 192))
LONG_PROMPTS = ((257, 257), (520, 520), (70, 1025), (1030, 40), (256, 512))
HEAD_SIZES = (8, 16, 24, 32, 40, 48, 64, 72, 80, 96, 100, 112, 128, 160, 192, 224, 256, 264, 512)
_ODD_LAYOUTS = ("transposed", "offset", "cropped", "expanded", "strided", "split heads", "repeated heads")
_NON_FINITE = ("special", "nan spike", "infinite spike")


class AttentionSpace(Space):
    def __init__(self) -> None:
        super().__init__(ATTENTION, 0)
        self.data = DATA
        self.extents = {
            "batch": (2, 1, 3),
            HEADS: (3, 1, 2),
            HEAD_SIZE: (8, 1, 3, 16),
            QUERIES: (5, 1, 2, 9),
            KEYS: (7, 1, 2, 5, 17),
        }
        self.reduced = (QUERIES, KEYS)
        self.options = {
            "masking": (None, "causal", *HIDING, *ADDED),
            "mask dtype": ("bool", "same", "f32"),
            "mask shape": MASK_SHAPES,
            "group": (1, 2, 3, "flag alone"),
            "scale": (None, 1, 0.3, 0.02, -0.5),
            "values": ("same", "narrower", "wider"),
            "rank": (4, 3, 5, 2),
            "shared": (None, "key batch", "key heads", "query batch"),
        }
        self.presets = ({}, {"masking": "causal"}, {"masking": "scattered", "mask shape": "b1qk"}, {"group": 2})
        self.sensitive = {"masking": "bias", "mask dtype": "same"}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        batch, heads, size, queries, keys = (pick[name] for name in self.extents)
        rank, is_thin = pick["rank"], pick.get("frugal") or max(batch, heads) > 7
        if is_thin:  # a size is being tried for its own sake, and one key would make the scores idle
            rank, keys = max(rank, 4), max(keys, 2)
        group = pick["group"] if rank > 2 else 1
        query_heads = heads * (group if isinstance(group, int) else 1)
        shared, outer = pick["shared"], (2,) * (rank > 4)
        key_heads = 1 if shared == "key heads" and heads else heads
        key_outer = (*outer, 1 if shared == "key batch" and batch else batch, key_heads)
        query_outer = (*outer, 1 if shared == "query batch" and batch else batch, query_heads)
        value_size = {"same": size, "narrower": size * 2 // 3 or 2, "wider": size + 8}[pick["values"]]
        args = {
            QUERY: (*query_outer, queries, size)[-rank:],
            KEY: (*key_outer, keys, size)[-rank:],
            VALUE: (*key_outer, keys, value_size)[-rank:],
            "is_causal": self._masking(pick) == "causal",
            "scale": pick["scale"],
            "enable_gqa": group != 1,
        }
        if self._masking(pick) not in (None, "causal"):
            sizes = {"b": batch, "h": query_heads, "q": queries, "k": keys, "1": 1}
            args[MASK] = tuple(sizes[letter] for letter in pick["mask shape"])[-rank:]
        return args

    def _masking(self, pick: Pick) -> str | None:
        return ("bias", "holes")[pick["salt"] % 2] if pick.get("mixed dtypes") else pick["masking"]

    def dtype_of(self, name: str, pick: Pick) -> str:
        if name != MASK:
            return pick["dtype"]
        dtype = "f32" if pick.get("mixed dtypes") else pick["mask dtype"]
        return pick["dtype"] if dtype == "same" or (dtype == "bool" and self._masking(pick) in ADDED) else dtype

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name == MASK:
            return mask_fill(self._masking(pick) or "", self.dtype_of(name, pick), args[MASK][-1])
        if pick["data"] in _NON_FINITE and name == pick.get("flawed", (QUERY, KEY, VALUE)[pick["salt"] % 3]):
            return input_fill(pick["data"], pick["dtype"], copies=False)
        return data_fill(name, pick["data"], pick["dtype"], pick[HEAD_SIZE], pick["scale"])

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """Beside the contiguous layout stands the one in which heads were split from a projection."""
        base, dot, offset = layout.partition(".")
        if base == "channels_last" and pick.get("layouts") and name != MASK:
            base = "split heads"
        if base not in (*MODEL_LAYOUTS[1:], "repeated heads"):
            return super().laid_out(shape, layout, pick, name)
        if len(shape) != 4 or (name == MASK and base not in ("cache", "repeated heads")):
            return super().laid_out(shape, f"contiguous{dot}{offset}", pick, name)
        batch, heads, length, size = shape
        if base in ("split heads", "sequence first"):
            return str(Layout(PERMUTED, (0, 2, 1, 3) if base == "split heads" else (2, 0, 1, 3), bool(offset))), None
        if base == "packed":
            return "strides", (3 * length * heads * size, size, 3 * heads * size, 1)
        if name not in (KEY, VALUE, MASK):
            return "contiguous", None
        if base == "repeated heads":
            return "strides", (length * size, 0, size, 1)
        roomy = (batch, heads, length, size + 8) if name == MASK else (batch, heads, length + 8, size)
        return "strides", geometry(roomy, "contiguous").strides

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        for rows in (self._prompts, self._decoding, self._head_sizes, self._masks, self._odd_layouts, self._extremes):
            for pick in rows(rng):
                lengths = dict(zip((QUERIES, KEYS), pick.get("lengths", ())))
                yield {"batch": 1, HEADS: 2, **pick, **pick.get("variant", {}), **lengths}

    def _variants(self) -> list[Pick]:
        """The ways of masking for which fused kernels are compiled apart."""
        return [
            {},
            {"masking": "causal"},
            {"masking": "scattered", "mask shape": "b1qk"},
            {"masking": "bias", "mask shape": "1hqk"},
        ]

    def _prompts(self, rng: random.Random) -> Iterator[Pick]:
        """Several tiles of queries and of keys."""
        chosen: Axes = {"dtype": DTYPES, "variant": self._variants(), "lengths": PROMPTS}
        beside: Axes = {
            HEAD_SIZE: (64, 32, 128, 64, 16),
            "group": (1, 1, 2),
            "layouts": (*MODEL_LAYOUTS, "contiguous", "split heads"),
            "data": ("signed", "signed", "flat", "negative"),
            "scale": (None, None, 0.3),
            "values": ("same", "same", "same", "narrower"),
            "batch": (1, 1, 2),
        }
        for pick in cover(chosen, 3, rng):
            others = {name: rng.choice(choices) for name, choices in beside.items()}
            yield pick | others | {HEADS: 1 if others["batch"] > 1 else 2}
        for pick in cover({**chosen, "lengths": LONG_PROMPTS, "pass": ("backward", "forward")}, 2, rng):
            yield {**pick, HEADS: 1, HEAD_SIZE: rng.choice((16, 32, 64))}
        for dtype in DTYPES:
            for data in ("flat", "positive"):
                yield {"dtype": dtype, "data": data, "lengths": (16, 1025), HEAD_SIZE: 64}
            yield {"dtype": dtype, "data": "positive", "lengths": (2100, 19), HEAD_SIZE: 16, "group": 2, HEADS: 1}
            yield {"dtype": dtype, "masking": "causal", "lengths": (1100, 1100), HEADS: 1, "pass": "forward"}

    def _decoding(self, rng: random.Random) -> Iterator[Pick]:
        """Few queries, for which kernels split the keys among blocks and pack a group's heads into one tile."""
        variants = [*self._variants(), {"masking": "scattered", "mask shape": "b11k"}]
        axes: Axes = {
            "dtype": DTYPES,
            "variant": variants,
            QUERIES: (1, 1, 2, 4, 8),
            KEYS: (38, 128, 257, 515),
            HEAD_SIZE: (64, 128, 96, 32),
            "group": (1, 2, 4, 7),
            "layouts": (*MODEL_LAYOUTS[:4], "repeated heads"),
            "data": ("signed", "flat", "marked"),
            "scale": (None, 0.3),
            "batch": (1, 2),
        }
        for pick in cover(axes, 2, rng):
            yield {**pick, "pass": "backward" if pick[KEYS] < 200 else "forward"}
        long: Axes = {KEYS: (1024, 1025, 2050, 4100), HEAD_SIZE: (64, 64, 128), QUERIES: (1, 1, 3), "group": (1, 4)}
        for pick in cover({**axes, **long, "variant": [variants[0], *variants[2:]], "batch": (1,)}, 2, rng):
            yield {**pick, "pass": "forward", HEADS: 2 if pick[KEYS] < 2000 else 1}
        for dtype, data in zip(DTYPES, ("marked", "marked", "flat")):
            yield {"dtype": dtype, "data": data, "lengths": (1, 16500), HEAD_SIZE: 32, HEADS: 1, "pass": "forward"}
            for group in (8, 16):
                yield {"dtype": dtype, "lengths": (1, 70), HEAD_SIZE: 64, "group": group, "batch": 2}

    def _head_sizes(self, rng: random.Random) -> Iterator[Pick]:
        """Each has a kernel of its own, or is padded to the next that has."""
        axes: Axes = {
            HEAD_SIZE: HEAD_SIZES,
            "dtype": DTYPES,
            "lengths": ((1, 70), (35, 35), (20, 67)),
            "variant": self._variants()[:3],
            "values": self.options["values"][:2],
        }
        return iter(cover(axes, 2, rng))

    def _masks(self, rng: random.Random) -> Iterator[Pick]:
        """Each kind and shape of mask over more than one tile, with heads that it must tell apart."""
        axes: Axes = {name: self.options[name] for name in ("mask dtype", "mask shape")}
        axes |= {"masking": (*HIDING, *ADDED), "dtype": DTYPES, "group": (1, 2)}
        for pick in cover({**axes, "lengths": ((1, 37), (8, 33), (19, 80), (34, 146))}, 2, rng):
            yield {**pick, "batch": 2, HEAD_SIZE: 64 if pick["lengths"][0] < 9 else 16}
        hidden: Axes = {"masking": ("left padding", "masked rows"), "dtype": DTYPES, "mask dtype": ("bool", "same")}
        for pick in cover({**hidden, QUERIES: (1, 18)}, 4, rng):
            yield {**pick, KEYS: 290 if pick["masking"] == "left padding" else 70, HEAD_SIZE: 64}

    def _odd_layouts(self, rng: random.Random) -> Iterator[Pick]:
        """One tensor at a time, at sizes that reach the fused kernels, for decoding and for a prompt."""
        names = (QUERY, KEY, VALUE, MASK, GRADIENT)
        dense = {f"{name} layout": "contiguous" for name in names}
        for name, layout, queries in itertools.product(names, _ODD_LAYOUTS, (4, 24)):
            if (layout == "repeated heads" and name in (QUERY, GRADIENT)) or (layout, name) == ("split heads", MASK):
                continue
            variants = self._variants()
            for dtype in ("f32", rng.choice(DTYPES[:2])):
                pick = {**dense, f"{name} layout": layout, "layouts": None, "dtype": dtype, "batch": 2, HEAD_SIZE: 64}
                variant = rng.choice(variants[2:] if name == MASK else [variants[0], *variants])
                yield {**pick, **variant, "mask shape": "bhqk", "lengths": (queries, rng.choice((24, 32, 35)))}

    def _extremes(self, rng: random.Random) -> Iterator[Pick]:
        sizes: Axes = {"dtype": DTYPES, "variant": self._variants(), "lengths": ((1, 70), (37, 37), (9, 150))}
        for pick in cover({**sizes, "data": ("vast", "vast negative", "offset", "large")}, 2, rng):
            yield {**pick, HEAD_SIZE: 64, "pass": "forward" if "vast" in pick["data"] else "backward"}
        for pick in cover({**sizes, "data": _NON_FINITE[1:], "flawed": (QUERY, KEY, VALUE, GRADIENT)}, 2, rng):
            direction = "backward" if pick["flawed"] == GRADIENT else "forward"
            yield {**pick, HEADS: 4, HEAD_SIZE: 16, "pass": direction}


SPACES = [AttentionSpace()]
