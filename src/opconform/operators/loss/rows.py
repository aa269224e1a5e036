"""The spaces of the losses."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence

from opconform.cases.data import input_fill
from opconform.cases.model import Arguments, Call, Fill, Shape
from opconform.cases.names import GRADIENT
from opconform.declaration import Operator
from opconform.operators.loss.spec import BINARY_CROSS_ENTROPY, CROSS_ENTROPY, MSE_LOSS, NLL_LOSS, REDUCTIONS, WEIGHTS
from opconform.operators.space import Pick, Space

COMMON = ("f32", "f16", "bf16")
UNBATCHED = -1
#: Above this a size is being tried for its own sake, so the tensor must have a dimension for it.
SMALL = 7
#: torch stores some totals in the call's dtype. With more terms than this, float16 gives way to bfloat16.
HALF_TOTAL = 30_000
#: Logits as a trained model has them, and logits at which an exponential overflows or a sigmoid saturates.
LOGITS = {"peaked": Fill("normal", (0, 4)), "saturated": Fill("uniform", (-120, 120))}


class LossSpace(Space):
    def __init__(self, operator: Operator) -> None:
        super().__init__(operator, 0)
        self.presets = ({}, {"reduction": "none"}, {"reduction": "sum"})

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name == "input":
            return LOGITS.get(pick["data"]) or input_fill(pick["data"], pick["dtype"], copies=False)
        if name == GRADIENT:  # the one gradient of a sum must not be zero, or nearly
            return None if args["reduction"] == "none" else Fill("uniform", (0.5, 2) if pick["salt"] % 4 else (-2, -1))
        return Fill("values", (0.5, 0, 2, 1.25, 3)) if pick.get("weights") == "some zero" else WEIGHTS

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """Below four dimensions, the layout that stands beside the contiguous one is the transposed."""
        if len(shape) in (2, 3):
            layout = layout.replace("channels_last", "transposed")
        return super().laid_out(shape, layout, pick, name)

    def _past_a_tile(self, rng: random.Random, count: int, sizes: Sequence[Pick]) -> Iterator[Pick]:
        """Any options together, in each dtype and at sizes with whole tiles, where the generated rows are plain."""
        for _, dtype, size in zip(range(count), itertools.cycle(COMMON), itertools.cycle(sizes)):
            options = {name: rng.choice((each[0], *each)) for name, each in self.options.items()}
            layouts = rng.choice(("contiguous", "contiguous", "channels_last", "strided", "cropped", "offset", "mixed"))
            yield {**options, **size, "dtype": dtype, "layouts": layouts, "data": self.data[0], "frugal": True}

    def _one_layout(self, name: str, layout: str) -> Pick:
        return {f"{each} layout": layout if each == name else "contiguous" for each in (*self.tensors, GRADIENT)}


class ClassLossSpace(LossSpace):
    """The extent "positions" is the longest of the dimensions after the classes, if there are any."""

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator)
        self.has_softmax = "label_smoothing" in operator.params
        self.extents = {"rows": (5, 1, 2, 7), "positions": (3, 1, 2, 5), "classes": (6, 1, 2, 3, 7)}
        self.reduced = ("classes",) if self.has_softmax else ()
        self.usual = {"classes": (10, 21, 1000)}
        self.options = {
            "reduction": REDUCTIONS,
            "weights": ("positive", "none", "some zero"),
            "targets": ("some ignored", "anywhere", "last", "all ignored", *["probabilities"] * self.has_softmax),
            "ignored": (-100, -1, "first", "last", "beyond"),
            "rank": (0, 2, 1, 3, UNBATCHED),
        }
        self.data = ("signed", "whole", "negative", "large", "special")
        self.presets = (*self.presets, {"weights": "none", "targets": "anywhere"}, {"weights": "none", "rank": 2})
        if self.has_softmax:
            self.options["smoothing"] = (0.0, *operator.params["label_smoothing"].choices)
            self.data = ("peaked", "signed", "whole", "offset", "saturated", "negative", "large", "constant", "special")
            self.presets += ({"smoothing": 0.1}, {"targets": "probabilities"})

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        if pick["classes"] == 0:  # an empty loss has no samples
            pick = {**pick, "rows": 0, "classes": 3}
        if pick.get("frugal") or max(pick["rows"], pick["positions"]) > SMALL:  # one class says little of long axes
            pick = {**pick, "classes": max(pick["classes"], 2)}
            pick |= {"targets": "some ignored"} if pick["targets"] == "all ignored" else {}
        if pick["dtype"] == "f16" and pick["rows"] * pick["positions"] > HALF_TOTAL // 4:
            pick = {**pick, "dtype": "bf16"} if pick["reduction"] == "mean" else pick
        return super().call(pick, repeat)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        rows, positions, classes, rank = (pick[name] for name in ("rows", "positions", "classes", "rank"))
        if rank <= 0 and not 0 < positions <= SMALL:
            rank = rng.choice((1, 2))
        elif rank == UNBATCHED and not 0 < rows <= SMALL:
            rank = 0
        space = [rng.choice((1, 1, 2) if pick.get("frugal") else (2, 3, 1, 2)) for _ in range(rank)]
        if space:
            space[-1 if rng.random() < 0.7 else rng.randrange(rank)] = positions
        batch = () if rank == UNBATCHED else (rows,)
        shape, is_soft = (*batch, classes, *space), pick["targets"] == "probabilities"
        args = {"input": shape, "target": shape if is_soft else (*batch, *space), "reduction": pick["reduction"]}
        args |= {"weight": None if pick["weights"] == "none" else (classes,)}
        args |= {"label_smoothing": pick["smoothing"]} if self.has_softmax else {}
        return args if is_soft else args | {"ignore_index": self._ignored(pick)}

    @staticmethod
    def _ignored(pick: Pick) -> int:
        classes = pick["classes"]
        named = {"first": 0, "last": classes - 1, "beyond": max(classes, 255)}
        return named[pick["ignored"]] if pick["ignored"] in named else pick["ignored"]

    def dtype_of(self, name: str, pick: Pick) -> str:
        return "i64" if name == "target" and pick["targets"] != "probabilities" else pick["dtype"]

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name != "target":
            return super().fill(name, pick, args)
        kind, last, ignored = pick["targets"], pick["classes"] - 1, self._ignored(pick)
        if kind == "probabilities":  # they add up to about 1
            return Fill("uniform", (0, 2.0 ** -max(last.bit_length() - 1, 0)))
        if kind == "some ignored":  # the period is a prime, so it falls differently on each tile
            first, *others = (random.Random(pick["salt"] + at).randint(0, last) for at in range(3))
            return Fill("values", (last, first, ignored, 0, others[0], ignored, others[1]))
        return {"last": Fill("ints", (max(last - 1, 0), last)), "all ignored": Fill("values", (ignored,))}.get(kind)

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        # Each reduction has a kernel of its own for plain samples and for images, with and without weights.
        for reduction, rank, dtype, weights in itertools.product(REDUCTIONS, (0, 2), COMMON, ("none", "positive")):
            sizes = {"rows": 3, "positions": rng.choice((67, 300))} if rank else {"rows": rng.choice((259, 1031))}
            choices = {
                "layouts": rng.choice(("contiguous", "channels_last")),
                "ignored": rng.choice(self.options["ignored"]),
            }
            yield {"reduction": reduction, "rank": rank, "dtype": dtype, "weights": weights, **sizes, **choices}
        for name, layout, rank in itertools.product(
            (*self.tensors, GRADIENT), ("strided", "expanded", "transposed"), (0, 2)
        ):
            reduction = "none" if name == GRADIENT else rng.choice(REDUCTIONS[1:])
            yield {
                **self._one_layout(name, layout),
                "layouts": None,
                "rank": rank,
                "reduction": reduction,
                "targets": "anywhere",
            }
        for reduction, weights, rank in itertools.product(REDUCTIONS, ("none", "positive"), (0, 2)):
            yield {"reduction": reduction, "weights": weights, "rank": rank, "targets": "all ignored"}
        yield {"rows": 259, "classes": 257, "targets": "anywhere", "weights": "none"}
        larger = ({"classes": 131}, {"rows": 131, "classes": 9}, {"classes": 1040, "rows": 3}, {"positions": 67})
        yield from self._past_a_tile(rng, 84 if self.has_softmax else 48, larger)
        yield from self._softmax_rows(rng) if self.has_softmax else ()

    def _softmax_rows(self, rng: random.Random) -> Iterator[Pick]:
        """Smoothing and probabilities each take another way, on which the other choices are tried again."""
        ways: tuple[Pick, ...] = (
            {"smoothing": 0.1},
            {"targets": "probabilities"},
            {"targets": "probabilities", "smoothing": 0.5},
        )
        for way, reduction, weights, rank in itertools.product(ways, REDUCTIONS, ("none", "positive"), (0, 2)):
            choices = {"dtype": rng.choice(("f32", *COMMON)), "classes": rng.choice((5, 19, 67, 130))}
            yield {**way, "reduction": reduction, "weights": weights, "rank": rank, **choices}
        for layout in ("strided", "transposed", "expanded", "offset"):
            yield {**self._one_layout("target", layout), "layouts": None, "targets": "probabilities"}
        for way, dtype in itertools.product(({}, *ways[:2]), COMMON):
            choices = {"data": rng.choice(("signed", "peaked")), "weights": rng.choice(("none", "positive"))}
            yield {**way, "rows": 3, "classes": 4099, "dtype": dtype, "reduction": rng.choice(REDUCTIONS), **choices}


class ElementLossSpace(LossSpace):
    """The extent "columns" is the last dimension, and "rows" the longest of the others."""

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator)
        self.is_binary = "pos_weight" in operator.params
        self.extents = {"rows": (3, 1, 2, 5), "columns": (6, 1, 2, 5, 7)}
        self.reduced = ("columns",)
        self.options = {"reduction": REDUCTIONS, "rank": (2, 1, 4, 3, 0)}
        if self.is_binary:
            shapes = ("columns", "none", "whole", "rows", "one")
            self.options |= {"weight": shapes, "pos_weight": shapes, "targets": ("soft", "hard")}
            self.data = ("peaked", "signed", "whole", "saturated", "negative", "large", "small", "special")
            bare = {"weight": "none", "pos_weight": "none"}
            self.presets = (*self.presets, *({**each, **bare} for each in self.presets), {"weight": "none"})
        else:
            self.options |= {"weight": ("none", "whole"), "target": ("whole", "columns", "rows", "one", "larger")}

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        is_long = pick["rows"] * pick["columns"] > HALF_TOTAL // 8
        if not self.is_binary and pick["dtype"] == "f16" and pick["weight"] != "none" and is_long:
            pick = {**pick, "dtype": "bf16"}
        return super().call(pick, repeat)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        rows, columns = pick["rows"], pick["columns"]
        rank = max(pick["rank"], 0 if 0 < columns <= SMALL else 1, 0 if 0 < rows <= SMALL else 2)
        middle = [rng.choice((1, 1, 2) if pick.get("frugal") else (2, 3, 1, 2)) for _ in range(rank - 2)]
        whole = (rows, *middle, columns)[max(2 - rank, 0) :]
        shapes = {"none": None, "whole": whole, "columns": whole[-1:], "rows": (*whole[:-1], 1)[:rank], "one": ()}
        args = {"input": whole, "target": whole, "reduction": pick["reduction"]}
        if self.is_binary:
            return args | {name: shapes[pick[name]] for name in ("weight", "pos_weight")}
        args |= {"input": shapes["rows"]} if pick["target"] == "larger" else {"target": shapes[pick["target"]]}
        return args | {"weight": None if pick["weight"] == "none" else args["input"]}

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name != "target":
            return super().fill(name, pick, args)
        if self.is_binary:
            return Fill("uniform" if pick["targets"] == "soft" else "ints", (0, 1))
        return None if "spike" in pick["data"] else super().fill("input", pick, args)

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        yield from self._past_a_tile(rng, 48, ({"columns": 131}, {"rows": 37, "columns": 64}))
        bare = {"weight": "none", "pos_weight": "none"}
        # Reductions in one block, in two passes, and with more terms or a larger total than a half holds.
        for reduction, dtype, columns in itertools.product(REDUCTIONS, COMMON, (43, 1027)):
            layouts = rng.choice(("contiguous", "channels_last", "mixed"))
            yield {
                **bare,
                "reduction": reduction,
                "dtype": dtype,
                "columns": columns,
                "layouts": layouts,
                "rank": rng.choice((2, 4)),
            }
        for dtype in COMMON[1:]:
            yield {**bare, "dtype": dtype, "rows": 67, "columns": 1031, "data": "whole"}
        # Dense tensors in different orders look alike to a kernel that walks memory.
        for name, reduction, layout in itertools.product(
            (*self.tensors, GRADIENT), REDUCTIONS[1:], ("channels_last", "strided", "expanded")
        ):
            weights = {each: "whole" if each == name else "none" for each in bare}
            if name != GRADIENT or reduction == "none":
                yield {
                    **self._one_layout(name, layout),
                    **weights,
                    "layouts": None,
                    "reduction": reduction,
                    "rank": rng.choice((2, 4)),
                }
        for reduction, pass_ in itertools.product(REDUCTIONS, ("forward", "backward")):
            yield {**bare, "reduction": reduction, "rows": 0, "pass": pass_}


SPACES = [
    ClassLossSpace(CROSS_ENTROPY),
    ClassLossSpace(NLL_LOSS),
    ElementLossSpace(MSE_LOSS),
    ElementLossSpace(BINARY_CROSS_ENTROPY),
]
