"""Products of matrices. A library picks its kernel by the dtype, each factor's layout and all three sizes at once."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator

from opconform.cases.data import input_fill
from opconform.cases.geometry import geometry
from opconform.cases.layouts import PERMUTED, Layout
from opconform.cases.model import Arguments, Fill, Shape
from opconform.cases.names import GRADIENT
from opconform.cases.vocabulary import DTYPES, FLOATS
from opconform.operators.covering import cover
from opconform.operators.linalg.spec import ADDMM, BADDBMM, BMM, LINEAR, MATMUL, MM, Product
from opconform.operators.space import Axes, Pick, Space

COMMON_DTYPES = FLOATS[:3]
#: Above this a size is being tried for its own sake, so the call must have its axis.
SMALL = 7
#: What BLAS takes without a copy: either order, each also with a leading dimension beyond the matrix.
BLAS_LAYOUTS = ("contiguous", "transposed", "rows apart", "columns apart")
#: The heads of attention, whose batch axis lies between rows and columns; a cache with spare room; a repeated matrix.
BATCH_LAYOUTS = ("heads", "heads transposed", "matrices apart", "expanded")
#: Rows, terms and columns for each kind of kernel.
KERNELS: dict[str, tuple[Shape, ...]] = {
    "whole tiles": ((64, 64, 64), (128, 32, 64), (32, 128, 128), (16, 256, 32), (48, 96, 80)),
    "whole vectors": ((72, 40, 136), (136, 72, 24), (40, 200, 72), (24, 136, 40)),
    "tails": ((65, 35, 131), (131, 67, 37), (35, 133, 69), (67, 259, 19)),
    "one row": ((1, 256, 64), (1, 523, 67), (1, 72, 523), (1, 1032, 40)),
    "one column": ((64, 256, 1), (67, 523, 1), (523, 72, 1), (40, 1032, 1)),
    "few rows": ((2, 264, 72), (4, 512, 64), (7, 131, 133), (13, 315, 35), (16, 128, 136)),
    "split": ((3, 4099, 5), (8, 2056, 8), (17, 1100, 18), (2, 8200, 4), (4, 4096, 16)),
}
#: The batch axes of the two factors of `matmul`: `b` is the size that was picked, and `h` another.
BATCHES = (
    *(("b", "b"), ("", ""), ("b", ""), ("", "b"), ("hb", "hb"), ("1", "b")),
    *(("b", "1"), ("h1", "1b"), ("hb", "b"), ("hb", "h1"), ("hb", "")),
)
RARER_BATCHES = (("b", "hb"), ("1b", "hb"), ("hb", "1b"), ("", "hb"), ("2hb", "2h1"), ("h1b", "21"), ("21hb", "h1b"))


class ProductSpace(Space):
    operator: Product

    def __init__(self, operator: Product) -> None:
        super().__init__(operator, 0)
        self.extents = {"batch": (2, 1, 3)} if operator not in (MM, ADDMM) else {}
        self.extents |= {"rows": (3, 1, 2, 7), "terms": (6, 1, 2, 5), "columns": (4, 1, 2, 7)}
        self.reduced = ("terms",)
        #: Which factor has the data that was picked.
        self.options = {"carrier": operator.factors}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        batch = self._batch(pick)
        left, right = self.operator.factors
        return {left: (*batch, pick["rows"], pick["terms"]), right: (*batch, pick["terms"], pick["columns"])}

    def _batch(self, pick: Pick) -> Shape:
        return (pick["batch"],) if "batch" in self.extents else ()

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        data, dtype = pick["data"], pick["dtype"]
        if name == self.operator.addend and "addend data" in pick and DTYPES[dtype].is_float:
            return Fill("values", pick["addend data"])
        if not DTYPES[dtype].is_float and data == "large" and name == pick["carrier"] and DTYPES[dtype].size >= 4:
            return Fill("ints", (-(top := 2 ** (25 if dtype == "i32" else 55)), top))  # more digits than a float has
        is_like = name == self.operator.addend and data in ("small", "special")  # so that it hides no product
        if name == pick["carrier"] or is_like or not DTYPES[dtype].is_float:
            return input_fill(data, dtype, copies=False)
        return self.companion_fill(data)

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """For matrices, the layout that stands beside the contiguous one is the transposed."""
        rank = len(shape)
        if rank < 4:
            layout = layout.replace("channels_last", "transposed")
        if layout.startswith("heads"):
            if rank < 3:
                return super().laid_out(shape, "transposed" if "transposed" in layout else "contiguous", pick, name)
            outer, inner = (rank - 2, rank - 1) if layout == "heads" else (rank - 1, rank - 2)
            return str(Layout(PERMUTED, (*range(rank - 3), outer, rank - 3, inner))), None
        if layout.endswith("apart") and rank > 1:
            return "strides", _with_gaps(shape, layout, aligned=pick["salt"] % 3 > 0)
        if layout.startswith("one ") and rank > 1:
            repeated = rank - (2 if layout == "one row" else 1)
            dense = geometry(tuple(1 if axis == repeated else size for axis, size in enumerate(shape)), "contiguous")
            return "strides", tuple(0 if axis == repeated else step for axis, step in enumerate(dense.strides))
        return super().laid_out(shape, layout, pick, name)

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from self._kernels(rng)
        yield from self._views(rng)
        yield from self._special_values(rng)
        yield from self._destinations(rng)
        yield from self._long_axes()
        for pick in cover({"dtype": COMMON_DTYPES, **self.options}, 1, rng):
            yield {**pick, "terms": 0}
        for dtype, terms in (("i32", 5), ("i64", 5), ("i64", 37)):
            yield {"dtype": dtype, "data": "large", "terms": terms}

    def _sized(self, kernel: str, rng: random.Random) -> Pick:
        """With any options, more often the ordinary ones."""
        sizes = dict(zip(("rows", "terms", "columns"), rng.choice(KERNELS[kernel])))
        options = {name: rng.choice((each[0], rng.choice(each))) for name, each in self.options.items()}
        return {**options, **sizes, "batch": rng.choice((1, 2, 2, 3)), "frugal": True}

    def _with_layouts(self, pick: Pick) -> Pick:
        return {**{f"{name} layout": "contiguous" for name in (*self.tensors, GRADIENT)}, **pick, "layouts": None}

    def _kernels(self, rng: random.Random) -> Iterator[Pick]:
        """Each kind of kernel in each dtype, and with each pair of orders. Whole numbers show one lost term."""
        layouts = {f"{name} layout": BLAS_LAYOUTS[:3] for name in self.operator.factors}
        for pick in cover({"kernel": tuple(KERNELS), "dtype": COMMON_DTYPES, **layouts}, 3, rng):
            for name in layouts:
                pick[name] = rng.choice(BLAS_LAYOUTS[2:]) if pick[name] == BLAS_LAYOUTS[2] else pick[name]
            pick[f"{GRADIENT} layout"] = rng.choice(("contiguous", "contiguous", "transposed"))
            data = rng.choice(("signed", "signed", "whole", "positive"))
            yield self._with_layouts({**self._sized(pick["kernel"], rng), **pick, "data": data})
        for kernel in KERNELS:  # as models call it, on data that shows TF32, or a sum that is kept in half
            for dtype, data in (("f32", "signed"), ("f16", "positive"), ("bf16", "signed"), ("f64", "signed")):
                direction = "forward" if dtype in ("bf16", "f64") else "backward"
                sizes = {name: size for name, size in self._sized(kernel, rng).items() if name in self.extents}
                yield {**sizes, "dtype": dtype, "data": data, "pass": direction}

    def _views(self, rng: random.Random) -> Iterator[Pick]:
        """Views that a kernel may take for what BLAS can read, on each factor and on the incoming gradient."""
        views = ["offset", "transposed.offset", "strided", "one row", "one column", *BLAS_LAYOUTS[2:]]
        views += BATCH_LAYOUTS if "batch" in self.extents else ()
        for view, tensor in itertools.product(views, (*self.operator.factors, GRADIENT)):
            matrices = [{"dtype": dtype} for dtype in COMMON_DTYPES]
            vectors = [{"dtype": rng.choice(COMMON_DTYPES), thin: 1} for thin in ("rows", "columns")]
            for pick in matrices[:2] if tensor == GRADIENT else matrices + vectors:
                sizes = dict(zip(("rows", "terms", "columns"), rng.sample((8, 16, 32, 40), 3)))
                direction = "backward" if tensor == GRADIENT or pick["dtype"] != "bf16" else "forward"
                yield self._with_layouts({**sizes, **pick, f"{tensor} layout": view, "pass": direction})

    def _special_values(self, rng: random.Random) -> Iterator[Pick]:
        """A tile's spare lanes must not bring a neighbour's NaN along, nor multiply an infinity by zero."""
        axes: Axes = {
            "data": ("nan spike", "infinite spike", "large", "small"),
            "carrier": self.operator.factors,
            "dtype": COMMON_DTYPES,
        }
        for pick in cover(axes, 2, rng):
            yield {**pick, "rows": rng.choice((1, 19, 35)), "terms": rng.choice((19, 37, 70)), "columns": 21}

    def _long_axes(self) -> Iterator[Pick]:
        """A long sum beside whole tiles; and a long axis beside a thin one, with each tensor strided in turn."""
        for dtype in COMMON_DTYPES[:2]:
            yield {
                "batch": 1,
                "rows": 17,
                "terms": 2**15 + 3,
                "columns": 16,
                "dtype": dtype,
                "data": "whole",
                "pass": "forward",
            }
        thin = (("rows", "columns"), ("columns", "rows"))
        for (long, short), tensor in itertools.product(thin, (*self.operator.factors, GRADIENT)):
            yield self._with_layouts({"batch": 1, long: 8211, short: 1, "terms": 3, f"{tensor} layout": "strided"})

    def _destinations(self, rng: random.Random) -> Iterator[Pick]:
        """A split sum adds into its destination, and a transposed destination swaps the factors."""
        axes: Axes = {"kernel": ("split", "one row", "tails"), "out layout": BLAS_LAYOUTS[:3], "dtype": ("f32", "f16")}
        for pick in cover(axes, 2, rng):
            yield {**self._sized(pick["kernel"], rng), **pick}


class MatmulSpace(ProductSpace):
    def __init__(self) -> None:
        super().__init__(MATMUL)
        self.options |= {"batches": BATCHES, "vectors": ("neither", "input", "other", "both")}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        is_tried = {name: not 0 < pick[name] <= SMALL for name in self.extents}
        patterns = dict(zip(MATMUL.factors, pick["batches"]))
        vectors = [
            name
            for name, axis in zip(MATMUL.factors, ("rows", "columns"))
            if pick["vectors"] in (name, "both") and not is_tried[axis]
        ]
        if is_tried["batch"] and not any("b" in patterns[name] for name in patterns if name not in vectors):
            patterns, vectors = dict.fromkeys(patterns, "b"), []
        ranks = [1 if name in vectors else 2 + len(pattern) for name, pattern in patterns.items()]
        if not _takes_out(pick, *ranks):
            patterns, vectors = dict.fromkeys(patterns, "b"), []
        sizes = {"b": pick["batch"], "h": 2 if pick.get("frugal") else rng.choice((2, 3)), "1": 1, "2": 2}
        matrices = {"input": (pick["rows"], pick["terms"]), "other": (pick["terms"], pick["columns"])}
        return {
            name: (pick["terms"],) if name in vectors else (*(sizes[each] for each in pattern), *matrices[name])
            for name, pattern in patterns.items()
        }

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from super().aimed(rng)
        layouts = {f"{name} layout": ("contiguous", "transposed", "heads") for name in MATMUL.factors}
        for pick in cover({"batches": (*BATCHES[2:], *RARER_BATCHES), "dtype": COMMON_DTYPES, **layouts}, 2, rng):
            sizes = {name: rng.choice((8, 17, 32)) for name in ("rows", "terms", "columns")}
            yield self._with_layouts({**pick, **sizes, "batch": rng.choice((2, 3, 4))})
        axes: Axes = {"vectors": self.options["vectors"][1:], "batches": BATCHES[:2], "dtype": COMMON_DTYPES}
        for pick in cover({**axes, "terms": (64, 523, 4099), "data": ("whole", "positive")}, 2, rng):
            others = {"input": {"columns": 19}, "other": {"rows": 19}}.get(pick["vectors"], {})
            yield {**pick, **others}
        for batches in (("b", ""), ("", "b"), ("hb", "1b")):  # the gradient of the shared factor is a long sum
            for dtype, data in (("f32", "whole"), ("f16", "positive"), ("bf16", "positive")):
                yield {"batches": batches, "batch": 131, "dtype": dtype, "data": data}


class AddSpace(ProductSpace):
    def __init__(self, operator: Product) -> None:
        super().__init__(operator)
        addends = ("whole", "vector", "column", "row", "scalar")
        self.options |= {
            "addend": (*addends, "matrix", "row of each") if operator is BADDBMM else addends,
            "beta": (1, 0, 0.5, -2, 0.3),
            "alpha": (1, 0.125, -1.7, 2, 0),
        }
        self.sensitive = {"beta": 0.3, "alpha": -1.7}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        batch, rows, columns = self._batch(pick), pick["rows"], pick["columns"]
        shapes = {
            "vector": (columns,),
            "column": (rows, 1),
            "row": (*(1 for _ in batch), 1, columns),
            "scalar": rng.choice(((), (1,))),
            "matrix": rng.choice(((rows, columns), (1, rows, columns))),
            "row of each": (*batch, 1, columns),
        }
        addend = shapes.get("whole" if self.operator.original else pick["addend"], (*batch, rows, columns))
        scales = {name: pick[name] for name in ("beta", "alpha")}
        if not DTYPES[pick["dtype"]].is_float:
            scales = {name: math.ceil(abs(scale)) for name, scale in scales.items()}
        elif pick["data"] not in ("signed", "whole") and not pick["alpha"]:  # the data is there to be multiplied
            scales["alpha"] = 1
        return {"input": addend, **super().arguments(pick, rng), **scales}

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from super().aimed(rng)
        axes: Axes = {"kernel": tuple(KERNELS), "dtype": COMMON_DTYPES, "pass": ("forward", "forward")}
        for pick in cover({**axes, "addend": self.options["addend"][:3]}, 2, rng):
            yield {**self._sized(pick["kernel"], rng), **pick, **self.sensitive}
        for pick in cover(axes, 2, rng):
            ignored = {"beta": 0, "alpha": rng.choice((1, 0.125)), "addend data": (math.nan, math.inf, 1)}
            yield {**self._sized(pick["kernel"], rng), **pick, **ignored}
        for dtype, sizes in itertools.product(COMMON_DTYPES, ({}, self._sized("tails", rng))):
            yield {**sizes, "dtype": dtype, "beta": 0, "out layout": "contiguous", "stale out": True}


class LinearSpace(ProductSpace):
    def __init__(self) -> None:
        super().__init__(LINEAR)
        self.options |= {"rank": (3, 2, 1, 4), "bias": ("vector", "none", "scalar", "whole", "no columns")}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        least = 3 if not 0 < pick["batch"] <= SMALL else 2 if not 0 < pick["rows"] <= SMALL else 1
        rank = max(pick["rank"], least)
        rank = rank if _takes_out(pick, rank, 2) else 2
        rows = (2, pick["batch"], pick["rows"])[4 - rank :]
        columns = () if pick["bias"] == "no columns" and 0 < pick["columns"] <= SMALL else (pick["columns"],)
        # Above two axes, torch takes a bias with only one size other than 1 for a vector, and then refuses it.
        whole = (*rows, *columns) if rank < 3 or sum(size != 1 for size in (*rows, *columns)) > 1 else columns
        bias = {"vector": columns, "scalar": rng.choice(((), (1,))), "whole": whole}.get(pick["bias"])
        return {"input": (*rows, pick["terms"]), "weight": (*columns, pick["terms"]), "bias": bias}

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from super().aimed(rng)
        axes: Axes = {"kernel": tuple(KERNELS), "dtype": COMMON_DTYPES, "bias": ("vector", "none"), "rank": (2, 3, 4)}
        for pick in cover({**axes, "bias layout": ("contiguous", "offset", "strided")}, 2, rng):
            yield self._with_layouts({**self._sized(pick["kernel"], rng), **pick, "pass": "forward"})


def _takes_out(pick: Pick, left: int, right: int) -> bool:
    """For factors of these ranks. torch itself mishandles some layouts of `out`, before any device's kernel runs."""
    if (left, right) == (1, 2):  # it resizes `out` to one row, which drops its strides
        return pick.get("out layout") in (None, "contiguous", "offset")
    is_folded = min(left, right) <= 2 < max(left, right)  # into one product, and then `out` must fold too
    return not is_folded or pick.get("out layout") in (None, "contiguous", "offset", "strided")


def _with_gaps(shape: Shape, layout: str, *, aligned: bool) -> Shape:
    """Strides of matrices that are cut from larger ones, whose leading dimension is whole vectors or odd."""
    axis = -1 if layout == "rows apart" else -2
    roomy = list(shape)
    roomy[axis] = (shape[axis] // 8 + 1) * 8 if aligned else shape[axis] + 1 + shape[axis] % 2
    return geometry(tuple(roomy), "transposed" if layout == "columns apart" else "contiguous").strides


SPACES = [MatmulSpace(), ProductSpace(MM), ProductSpace(BMM), AddSpace(ADDMM), AddSpace(BADDBMM), LinearSpace()]
