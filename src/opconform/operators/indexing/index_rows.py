"""The spaces of the operators that take indices."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator

from opconform.cases.model import Arguments, Fill, Shape, TensorSpec
from opconform.cases.names import parameter_of
from opconform.cases.vocabulary import DTYPES, FP8
from opconform.operators.declared_space import lacking
from opconform.operators.indexing.space import (
    COMMON,
    LACKS,
    PLACES,
    REACHES,
    SMALL,
    WIDTHS,
    MovingSpace,
    around,
    indices,
    split,
)
from opconform.operators.indexing.subscripts import PLAIN_MASK, true_count
from opconform.operators.space import Pick

#: Numbers of indices at which kernels change their method: a loop for few, shared memory for more, a sort for many.
_COUNTS = (17, 131, 3100)
_VECTORS = tuple({"width": width, "picks": picks, "along": 37} for width, picks in ((64, 33), (128, 20), (40, 67)))


class IndexedSpace(MovingSpace):
    """It takes `picks` positions from `along`, in each of `width` lanes."""

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.extents = {"picks": (4, 1, 2, 5, 7), "along": (6, 1, 2, 5, 7), "width": (3, 1, 2, 5, 7)}
        self.options = {"reach": REACHES, "index dtype": ("i64", "i32")}

    def overwrites(self, pick: Pick) -> bool:
        return False

    def adjusted(self, pick: Pick) -> Pick:
        if pick["along"] == 0:
            pick["picks"] = 0
        elif not pick.get("crowded") and pick["picks"] > SMALL:
            # Among few places a wrong index is often right by luck, and a lost write is covered by a later one.
            room = pick["picks"] * (3 if pick["picks"] * pick["width"] < 20_000 else 1)
            pick["along"] = max(pick["along"], room if self.overwrites(pick) else 5)
        return pick

    def selection(self, name: str, pick: Pick, args: Arguments, rng: random.Random) -> Fill | None:
        return indices(pick["reach"], pick["along"], pick["picks"], rng)

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from self.vectorised(rng, _VECTORS)
        yield from self.past_a_launch(rng, {"picks": 259, "along": 259, "width": 257})
        yield from self._crowds(rng)
        for along, dtype in itertools.product((300, 40_000, 70_000), ("i64", "i32")):  # past 8, 15 and 16 bits
            options = {**self.any_options(rng, 0.7), "reach": rng.choice(self.options["reach"][::2])}
            yield {**options, "along": along, "picks": 67, "width": 1, "frugal": True, "index dtype": dtype}
        for dtype in WIDTHS:
            yield {**self.any_options(rng, 0.5), "dtype": dtype, "width": 259, "picks": rng.choice((5, 19, 33))}
        for name, choices in self.options.items():  # each option beside many indices
            for choice in dict.fromkeys(choices[1:]):
                sizes = {"picks": rng.choice(_COUNTS[:2]), "along": 41, "width": rng.choice((8, 5))}
                yield {**sizes, name: choice, "dtype": rng.choice(COMMON)}

    def _crowds(self, rng: random.Random) -> Iterator[Pick]:
        """Many indices to each place. Whole numbers show one lost term, and positive data a sum kept in half."""
        for dtype, picks, data in itertools.product(COMMON, _COUNTS, ("whole", "positive")):
            sizes = {"picks": picks, "along": rng.choice((3, 7, picks // 8)), "width": rng.choice((1, 4, 9))}
            yield {
                **self.any_options(rng, 0.7),
                **self.sensitive,
                **sizes,
                "dtype": dtype,
                "data": data,
                "crowded": True,
                "frugal": True,
            }
        for dtype in self.dtypes[3:]:
            yield {**self.sensitive, "dtype": dtype, "picks": 131, "along": 29, "width": 5, "crowded": True}


class IndexedAlongSpace(IndexedSpace):
    """gather and index_select, and the operators that write as they read."""

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.options |= {"place": tuple(PLACES), "counted": ("forwards", "backwards")}
        self._is_elementwise = self.operator.patterns["index"] != self.operator.patterns["index"][:1]
        if self._is_elementwise:
            self.options["fit"] = ("equal", "smaller index", *(("larger source",) if "src" in self.tensors else ()))
        if op == "scatter":
            self.options |= {"source": ("tensor", "number"), "reduce": (None, None, "add", "multiply")}
        if op == "index_add":
            self.options["alpha"] = (1, 2, -1, 0.3, 0)

    def overwrites(self, pick: Pick) -> bool:
        return "reduce" in pick and pick["reduce"] != "add"

    def adds(self, pick: Pick) -> bool:
        return super().adds(pick) or bool(pick.get("reduce"))

    def adjusted(self, pick: Pick) -> Pick:
        if pick.get("reduce") == "multiply" and (pick["picks"] > SMALL or pick["data"] != "special"):
            pick["data"] = "signed"  # a product of several large or small values is beyond float32
        if self._is_elementwise and pick["reach"] in ("ascending", "descending") and pick["picks"] > 12:
            pick["reach"] = "anywhere"
        return super().adjusted(pick)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        before, after, dim = around(pick, rng)
        picked = (*before, pick["picks"], *after)
        if pick.get("fit") == "smaller index":
            before, after = _larger(before, rng), _larger(after, rng)
        args: Arguments = {"input": (*before, pick["along"], *after), "dim": dim}
        args["index"] = picked if self._is_elementwise else (pick["picks"],)
        info = DTYPES[pick["dtype"]]
        if "source" in self.tensors:
            args |= {"source": picked, "alpha": pick["alpha"] if info.is_float else math.ceil(abs(pick["alpha"]))}
        if "src" in self.tensors:
            args["src"] = _larger(picked, rng) if pick["fit"] == "larger source" else picked
        if pick.get("source") == "number":
            args["src"] = rng.choice((0.1, -1.5, 1) if info.is_float else (1, 3, int(info.highest)))
        return args | ({"reduce": pick["reduce"]} if "reduce" in pick else {})


def _larger(shape: Shape, rng: random.Random) -> Shape:
    """By a little on each axis, unless that would multiply the size of a large tensor."""
    return tuple(size + rng.randint(1, 2) * (math.prod(shape) < 512 or size == max(shape)) for size in shape)


class EmbeddingSpace(IndexedSpace):
    def __init__(self) -> None:
        super().__init__("embedding")
        self.options |= {
            "tokens rank": (2, 1, 0, 3),
            "padding": ("none", "first", "last", "from the end", "middle"),
            "scale_grad_by_freq": (False, True),
            "renorm": (None, None, 2, 1, 3, math.inf),
        }

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from super().aimed(rng)
        for dtype, width in itertools.product(COMMON, (768, 4096)):
            yield {**self.any_options(rng, 0.6), "dtype": dtype, "width": width, "along": 9, "picks": 7}

    def adjusted(self, pick: Pick) -> Pick:
        if not DTYPES[pick["dtype"]].has_gradient:
            pick["renorm"] = None
        if pick["renorm"] and pick["data"] in ("large", "special"):
            pick["data"] = "signed"
        if pick["pass"] == "second derivative":
            pick["scale_grad_by_freq"] = False
        if pick["padding"] != "none" and pick["reach"] == "anywhere" and pick["along"] > pick["picks"] <= 64:
            pick["reach"] = {"first": "ends", "middle": "anywhere"}.get(pick["padding"], "descending")
        return super().adjusted(pick)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        size, width, power = pick["along"], pick["width"], pick["renorm"]
        padding = {"first": 0, "last": size - 1, "from the end": rng.choice((-1, -size)), "middle": (size - 1) // 2}
        tokens = split(pick["picks"], pick["tokens rank"] or int(not 0 < pick["picks"] <= SMALL), rng)
        args: Arguments = {
            "input": tokens if width < 512 else tuple(n if n == pick["picks"] else 1 for n in tokens),
            "weight": (size, width),
            "padding_idx": padding.get(pick["padding"]) if size else None,
            "scale_grad_by_freq": pick["scale_grad_by_freq"],
        }
        if power and width:  # about half of the rows of the usual data are longer than this
            usual = (width / (power + 1)) ** (1 / power) if power < math.inf else 0.5 ** (1 / width)
            args |= {"max_norm": float(f"{usual:.3g}"), "norm_type": power}
        return args


_MASKS = {
    "mask": PLAIN_MASK,
    "sparse mask": Fill("values", (0, 0, 1, *[0] * 34)),
    "full mask": Fill("values", (1,)),
    "empty mask": Fill("values", (0,)),
}


class SubscriptSpace(IndexedSpace):
    """index and index_put. With a mask, `along` is the length of its last dimension."""

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.options |= {
            "reach": ("anywhere", "negative", "negative ends", *REACHES[1:]),
            "subscripts": ("one", "two", "outer", "three", "scalar beside", "mask", "mask of two", "mask beside"),
            "mask": tuple(_MASKS),
            "picks rank": (1, 2, 0, 3),
            "rest rank": (1, 0, 2),
        }
        if op == "index_put":
            self.options |= {"accumulate": (False, True), "values lack": LACKS}
            self.sensitive = {"accumulate": True}

    def overwrites(self, pick: Pick) -> bool:
        return pick.get("accumulate") is False

    def adds(self, pick: Pick) -> bool:
        return bool(pick.get("accumulate"))

    def adjusted(self, pick: Pick) -> Pick:
        if pick["dtype"] in FP8 and pick.get("accumulate"):
            pick["accumulate"] = False
        if "mask" in pick["subscripts"]:
            pick["along"], pick["picks"] = max(pick["along"], pick["picks"]), 1
        return super().adjusted(pick)

    def _is_mask(self, name: str, pick: Pick) -> bool:
        return name == "indices[0]" and "mask" in pick["subscripts"]

    def dtype_of(self, name: str, pick: Pick) -> str:
        return "bool" if self._is_mask(name, pick) else super().dtype_of(name, pick)

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """A stride of 0 would change how many elements a mask picks."""
        is_repeated = self._is_mask(name, pick) and layout in ("expanded", "broadcast")
        return super().laid_out(shape, "strided" if is_repeated else layout, pick, name)

    def selection(self, name: str, pick: Pick, args: Arguments, rng: random.Random) -> Fill | None:
        if self._is_mask(name, pick):
            return _MASKS[pick["mask"]]
        size = args["input"].shape[int(name.removeprefix(parameter_of(name)).strip("[]"))]
        return indices(pick["reach"], size, pick["picks"], rng)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        kind, along, count = pick["subscripts"], pick["along"], pick["picks"]
        rest = split(pick["width"], pick["rest rank"] or int(not 0 < pick["width"] <= SMALL), rng)
        is_thin = pick.get("frugal") or count * pick["width"] > 4096 or along * pick["width"] > 4096
        picks = split(count, pick["picks rank"] or int(not 0 < count <= SMALL), rng)
        picks = tuple(size if size == count or not is_thin else 1 for size in picks)
        few = 2 if is_thin else rng.choice((3, 4))
        pair = (few, along) if rng.random() < 0.5 else (along, few)
        indexed, subscripts, picked = {
            "one": ((along,), [picks], picks),
            "two": (pair, [picks, picks], picks),
            "outer": ((few, along), [(2, 1), (count,)], (2, count)),
            "three": ((*pair, 2), [picks, lacking(picks, "some axes", rng), picks], picks),
            "scalar beside": ((few, along), [(), picks], picks),
            "mask": ((along,), [(along,)], ()),
            "mask of two": ((few, along), [(few, along)], ()),
            "mask beside": ((along, few), [(along,), (1,)], ()),
        }[kind]
        if "mask" in kind:
            picked = (true_count(TensorSpec("bool", subscripts[0], fill=_MASKS[pick["mask"]])) or 0,)
        args: Arguments = {"input": (*indexed, *rest), "indices": subscripts}
        if "accumulate" in pick:
            args |= {"values": lacking((*picked, *rest), pick["values lack"], rng), "accumulate": pick["accumulate"]}
        return args

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from super().aimed(rng)
        for kind, along in itertools.product(("mask", "mask of two"), (1031, 70_000)):  # a mask is counted in blocks
            yield {"subscripts": kind, "along": along, "rest rank": 0, "frugal": True, "dtype": rng.choice(WIDTHS)}
