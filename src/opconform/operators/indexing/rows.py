"""The spaces of the operators that join, select and cast, and the list of all the family's spaces."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator

from opconform.cases.model import Arguments, Fill, Shape
from opconform.cases.names import GRADIENT, OUT
from opconform.cases.vocabulary import DTYPES, FP8
from opconform.operators.declared_space import lacking
from opconform.operators.indexing.cast_data import cast_fill
from opconform.operators.indexing.index_rows import EmbeddingSpace, IndexedAlongSpace, SubscriptSpace
from opconform.operators.indexing.space import COMMON, LACKS, PLACES, SMALL, WIDTHS, MovingSpace, around
from opconform.operators.space import Pick

#: Dtypes that promote with most others to a third.
_PARTNERS = ("f32", "f16", "bf16", "i64", "i32", "i8", "u8", "bool")


class JoinSpace(MovingSpace):
    """cat and stack. One member is `length` long."""

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.extents = {"length": (4, 1, 2, 5, 7), "width": (3, 1, 2, 5, 7)}
        self.options = {
            "count": (2, 1, 3, 4, 9),
            "place": tuple(PLACES),
            "counted": ("forwards", "backwards"),
            "partner": (None, None, None, *_PARTNERS[:4]),
        }
        if op == "cat":
            self.options["members"] = ("unequal", "equal", "one empty", "first empty", "legacy empty")

    def dtype_of(self, name: str, pick: Pick) -> str:
        is_odd = name == f"tensors[{max(pick['salt'] % pick['count'], 1)}]" and pick["dtype"] not in FP8
        return (is_odd and pick["partner"]) or pick["dtype"]

    def adjusted(self, pick: Pick) -> Pick:
        if pick["length"] * pick["width"] > 20_000:
            pick["count"] = min(pick["count"], 2)
        return pick

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        before, after, dim = around(pick, rng)
        length, count, members = pick["length"], pick["count"], pick.get("members")
        if members is None:
            shape = (*before, length, *after) if before or after or length > 2 else ()
            dim = len(before) + (pick["place"] == "last") if shape else 0
            return {"tensors": [shape] * count, "dim": dim - (len(shape) + 1) * (pick["counted"] != "forwards")}
        lengths = [length if members == "equal" else rng.choice(pick.get("others", (1, 2, 5))) for _ in range(count)]
        lengths[rng.randrange(count)] = length
        shapes: list[Shape] = [(*before, each, *after) for each in lengths]
        if "empty" in members:
            empty = (0,) if members == "legacy empty" else (*before, 0, *after)
            shapes.insert(0 if members == "first empty" else rng.randint(members == "one empty", count), empty)
        return {"tensors": shapes, "dim": dim}

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        vectors = ({"length": 16, "width": 32, "others": (8, 16)}, {"length": 64, "width": 8, "others": (3, 64)})
        yield from self.vectorised(rng, vectors)
        yield from self.past_a_launch(rng, {"length": 259, "width": 257})
        for count, dtype in itertools.product((17, 33, 65, 130, 260), ("f32", "f16")):  # one launch takes only so many
            pick = {"count": count, "dtype": dtype, "pass": "backward" if count < 100 else "forward"}
            yield {**self.any_options(rng, 0.5), **pick, "frugal": True}
        for first, second in itertools.permutations(_PARTNERS, 2):
            if self.op == "cat" or rng.random() < 0.3:
                yield {"dtype": first, "partner": second, "place": rng.choice(("first", "last"))}
        for dtype, place, layouts in itertools.product(WIDTHS, ("last", "channels"), ("contiguous", "channels_last")):
            sizes = {"length": rng.choice((16, 19, 131)), "width": rng.choice((8, 33)), "others": (8, 3, 32)}
            yield {**sizes, "dtype": dtype, "place": place, "layouts": layouts, "count": rng.randint(2, 5)}


class MatrixSpace(MovingSpace):
    """Its tensors have `rows` and `columns`, and perhaps small dimensions before them."""

    _VECTORS = ({"rows": 16, "columns": 64}, {"rows": 33, "columns": 72}, {"rows": 2, "columns": 1031})

    def __init__(self, op: str, ranks: tuple[int, ...] = (2, 1, 4, 3, 0, 6)) -> None:
        super().__init__(op)
        self.extents = {"rows": (3, 1, 2, 5, 7), "columns": (6, 1, 2, 5, 7)}
        self.options = {"rank": ranks}

    def matrix(self, pick: Pick, rng: random.Random) -> Shape:
        sizes = (pick["rows"], pick["columns"])
        rank = max(pick["rank"], *(2 - at for at, size in enumerate(sizes) if not 0 < size <= SMALL), 0)
        outer = [rng.choice((2, 3, 1, 2) if math.prod(sizes) < 512 else (1, 2, 2)) for _ in range(rank - 2)]
        return (*(size if math.prod(sizes) < 20_000 else 1 for size in outer), *sizes[max(2 - rank, 0) :])

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from self.vectorised(rng, self._VECTORS)
        yield from self.past_a_launch(rng, {"rows": 259, "columns": 257})
        for name, choices in self.options.items():  # each option past a tile in both directions
            for choice in dict.fromkeys(choices[1:]):
                yield {"rows": 35, "columns": rng.choice((64, 67)), name: choice, "dtype": rng.choice(COMMON)}


class TileSpace(MatrixSpace):
    def __init__(self) -> None:
        super().__init__("tile", (2, 1, 4, 3, 0))
        self.options |= {
            "count": (2, 1, 3, 5, 0),
            "repeated": ("all", "first", "last", "some"),
            "more dims": (0, -1, 1, 2),
        }

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        shape, count = self.matrix(pick, rng), pick["count"]
        length = max(len(shape) + pick["more dims"], 0)
        if math.prod(shape) > 2000:
            count = min(count, 2)
        dims = [1] * length
        if pick["repeated"] in ("all", "some") and math.prod(shape) <= 2000 and count <= SMALL:
            dims = [rng.choice((2, 3, 2) if pick["repeated"] == "all" else (1, 2)) for _ in dims[:3]] + dims[3:]
        if dims:
            dims[{"first": 0, "last": -1}.get(pick["repeated"], rng.randrange(length))] = count
        return {"input": shape, "dims": tuple(dims)}

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from super().aimed(rng)
        for dtype, count, repeated in itertools.product(COMMON, (33, 257, 1031), ("first", "last")):
            pick = {"dtype": dtype, "count": count, "repeated": repeated, "data": rng.choice(("whole", "positive"))}
            yield {**pick, "more dims": rng.choice((0, 1))}
        for repeated in ("first", "last"):
            yield {"count": 2**16 + 3, "repeated": repeated, "rows": 1, "columns": 2}


class TriangleSpace(MatrixSpace):
    def __init__(self, op: str) -> None:
        super().__init__(op, (2, 3, 4, 5))
        self.options["diagonal"] = (0, 1, -1, 2, "above", "below", "top corner", "bottom corner", "beyond", "far")

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        shape = self.matrix(pick, rng)
        rows, columns = shape[-2:]
        if "batch" in pick:
            shape = (pick["batch"], *shape)
        named = {
            "above": columns // 2,
            "below": -(rows // 2),
            "top corner": columns - rng.randint(0, 2),
            "bottom corner": rng.randint(0, 2) - rows,
            "beyond": rng.choice((columns + 3, -rows - 3)),
            "far": rng.choice((1, -1)) * rng.choice((2**16, 2**31, 2**32, 2**32 + 1, 2**62)),
        }
        diagonal = named.get(pick["diagonal"], pick["diagonal"])
        if diagonal == 0 and max(rows, columns) > 16 * min(rows, columns):  # or all of the far end would be alike
            diagonal = columns - rows
        return {"input": shape, "diagonal": diagonal}

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from super().aimed(rng)
        for dtype, size in itertools.product(WIDTHS, (32, 129)):
            yield {"dtype": dtype, "rows": size, "columns": size, "diagonal": rng.choice((0, 1, -1, "above", "below"))}
        for batch in (0, 33, 1031, 2**16 + 3):
            yield {"batch": batch, "rows": 2, "columns": 3 if batch < 2**16 else 2}


_DENSITIES = {
    "even": None,
    "all": Fill("values", (1,)),
    "none": Fill("values", (0,)),
    "runs": Fill("values", (*[1] * 19, *[0] * 18)),
    "sparse": Fill("values", (0, 1, *[0] * 15)),
}


class SelectSpace(MatrixSpace):
    """where and masked_fill."""

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.options |= {"density": tuple(_DENSITIES), "mask lacks": LACKS, "input lacks": ("nothing", *LACKS)}
        self.options["partner"] = (None, None, None, *_PARTNERS[:4])
        if op == "where":
            self.options |= {"other lacks": LACKS, "numbers": ("none", "none", "other", "input", "both")}
        else:
            self.options["value"] = ("ordinary", "zero", "lowest", "highest", "infinite", "nan", "tensor")

    def dtype_of(self, name: str, pick: Pick) -> str:
        if name in ("other", "value") and pick["partner"] and pick["dtype"] not in FP8:
            return pick["partner"]
        return super().dtype_of(name, pick)

    def selection(self, name: str, pick: Pick, args: Arguments, rng: random.Random) -> Fill | None:
        return _DENSITIES[pick["density"]]

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name == "value" and self.dtype_of(name, pick) != pick["dtype"]:  # it must fit the input's dtype
            return Fill("ints", (1, 99))
        return super().fill(name, pick, args)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        shape, dtype = self.matrix(pick, rng), pick["dtype"]
        mask, input = (lacking(shape, pick[f"{name} lacks"], rng) for name in ("mask", "input"))
        if self.op != "where":
            is_whole = self.operator.original is not None or pick["mask lacks"] != "nothing"
            value = () if pick["value"] == "tensor" else _number(pick["value"], dtype, rng)
            return {"input": shape if is_whole else input, "mask": mask, "value": value}
        args: Arguments = {"input": input, "other": lacking(shape, pick["other lacks"], rng)}
        for name in args:
            if pick["numbers"] in (name, "both") and not pick.get(f"{OUT} layout") and dtype not in FP8:
                kind = rng.choice(("ordinary", "ordinary", "zero", "lowest", "infinite", "fraction"))
                args[name] = _number(kind, "i8" if pick["partner"] or pick["numbers"] == "both" else dtype, rng)
        return {"condition": mask if shape in args.values() else shape, **args}

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from super().aimed(rng)
        if self.op == "where":
            for first, second in itertools.permutations(_PARTNERS, 2):
                yield {"dtype": first, "partner": second, "other lacks": rng.choice(("nothing", "all axes"))}
            summed = [{"other lacks": lacks} for lacks in LACKS[1:]] + [{"input lacks": "outer axes"}]
        else:
            for dtype, value in itertools.product(WIDTHS, self.options["value"]):
                yield {
                    "dtype": dtype,
                    "value": value,
                    "columns": rng.choice((19, 64)),
                    "rank": 4,
                    "mask lacks": rng.choice(LACKS),
                }
            summed = [{"value": "tensor"}, {"input lacks": "outer axes"}]
        for dtype, pick in itertools.product(COMMON, summed):
            yield {**pick, "dtype": dtype, "rows": 131, "columns": 67, "data": "positive"}


def _number(kind: str, dtype: str, rng: random.Random) -> float:
    info = DTYPES[dtype]
    if kind == "fraction":
        return rng.choice((0.1, -2.5, -math.inf))
    if dtype == "bool":
        return kind != "zero"
    ends = {"zero": 0, "lowest": info.lowest, "highest": info.highest}
    if not info.is_float:
        return int(ends.get(kind, rng.choice((3, 100, info.highest // 2 + 2))))
    return (ends | {"infinite": -math.inf, "nan": math.nan}).get(kind, rng.choice((0.1, -1e4, 3)))


class CastSpace(MatrixSpace):
    def __init__(self) -> None:
        super().__init__("copy_")
        self.options |= {"source": (None, None, *self.dtypes), "src lacks": ("nothing", *LACKS)}
        self.options["non_blocking"] = (False, True)

    def dtype_of(self, name: str, pick: Pick) -> str:
        return (name == "src" and pick["source"]) or pick["dtype"]

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name == "src":
            return cast_fill(pick["data"], self.dtype_of(name, pick), pick["dtype"])
        return super().fill(name, pick, args) if name == GRADIENT else None

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        shape = self.matrix(pick, rng)
        return {"input": shape, "src": lacking(shape, pick["src lacks"], rng), "non_blocking": pick["non_blocking"]}

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        """Every pair of dtypes, on each kind of data that means something for it, with whole vectors and a tail."""
        yield from super().aimed(rng)
        for source, dtype in itertools.product(DTYPES, repeat=2):
            kinds = {cast_fill(data, source, dtype): data for data in self.data[source != dtype :]}
            for data in kinds.values():
                yield {"source": source, "dtype": dtype, "data": data, "rows": 1, "columns": 83, "pass": "forward"}
        for (source, dtype), layout in itertools.product(itertools.permutations(WIDTHS[:4], 2), range(3)):
            name = rng.choice(self.tensors)
            pick = self.alone(name, ("transposed", "channels_last", "offset")[layout])
            yield {**pick, "source": source, "dtype": dtype, "rows": 67, "columns": 65, "rank": (2, 4, 2)[layout]}
        for dtype, name in itertools.product(WIDTHS, self.tensors):  # a transposition is done in tiles
            yield {**self.alone(name, "transposed"), "dtype": dtype, "rows": 131, "columns": 70, "pass": "forward"}


SPACES = [
    EmbeddingSpace(),
    *map(IndexedAlongSpace, ("gather", "index_select", "scatter", "scatter_add", "index_add")),
    *map(SubscriptSpace, ("index", "index_put")),
    *map(JoinSpace, ("cat", "stack")),
    TileSpace(),
    *map(TriangleSpace, ("tril", "triu")),
    *map(SelectSpace, ("where", "masked_fill")),
    CastSpace(),
]
