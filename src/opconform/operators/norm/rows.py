"""The spaces of the normalisations. That of layer norm follows from its declaration."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator

from opconform.cases.data import input_fill
from opconform.cases.model import Arguments, Fill, Shape
from opconform.cases.names import GRADIENT
from opconform.declaration.registry import BUILT_IN
from opconform.operators.declared_space import DeclaredSpace
from opconform.operators.norm.running import STATISTICS, RunningNorm
from opconform.operators.norm.spec import BATCH_NORM, INSTANCE_NORM, RMS_NORM
from opconform.operators.space import BATCHES, Pick, Space

DTYPES = ("f32", "f16", "bf16")
MAIN_LAYOUTS = ("contiguous", "channels_last")


class GroupNormSpace(Space):
    layer_channels = tuple({"channels": count} for count in (1, 4, 10, 16, 30))
    layer_data = ("signed", "offset")
    large_weights = ({"groups": 32, "channels": 130},)
    spike = "huge spike"
    windows = ({}, {"groups": 8})

    def __init__(self, rank: int) -> None:
        super().__init__(BUILT_IN["group_norm"], rank)
        self.options = {
            "groups": (2, 1, 3, 8),
            "affine": ("both", "none", "weight", "bias"),
            "eps": (1e-5, 1e-3, 0.5, 1e-9),
        }
        if rank == 1:
            self.options["flat"] = (False, True)
        self.extents["batch"] = BATCHES[:-1]
        self.sized_options = ("groups",)
        self.presets = (
            {},
            {"affine": "none"},
            {"groups": 32, "channels": 2},
            {"groups": 1},
            {"groups": 16, "channels": 1},
        )
        self.rarer_presets = ({"groups": 32}, {"groups": 8, "eps": 1e-6}, {"groups": 4, "affine": "none"})

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        return (
            input_fill(pick["data"], pick["dtype"], copies=False) if name == "input" else super().fill(name, pick, args)
        )

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        sizes = [pick[name] for name in self.spatial]
        if pick.get("flat") and sizes[0] < 8:
            sizes = []
        groups = 2 if pick.get("frugal") and 2 < pick["groups"] <= 32 else pick["groups"]
        # F.group_norm refuses a single value to normalise.
        channels = groups * (pick["channels"] + (pick["batch"] * pick["channels"] * math.prod(sizes) == 1))
        weight, bias = ((channels,) if pick["affine"] in ("both", name) else None for name in ("weight", "bias"))
        shape = self.shape(pick, sizes, channels)
        return {"input": shape, "num_groups": groups, "weight": weight, "bias": bias, "eps": pick["eps"]}


class RmsNormSpace(DeclaredSpace):
    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        """One row of a decoding step and several of a prompt, at each width where a row gets another kernel."""
        for features, dtype in itertools.product((96, 1536, 4099, 8192, 16390), DTYPES):
            for rows, layouts in ((1, "contiguous"), (3, rng.choice(("cropped", "offset", "transposed")))):
                choices = {"has weight": rng.random() < 0.8, "mixed dtypes": rng.random() < 0.2, "eps value": 1e-6}
                yield {"rows": rows, "features": features, "dtype": dtype, "layouts": layouts, "frugal": True} | choices
        for dtype, eps, has_weight in itertools.product(DTYPES, (None, 1e-6), (True, False)):
            yield {"features": 64, "dtype": dtype, "data": "small", "eps value": eps, "has weight": has_weight}


class RunningNormSpace(Space):
    """Batch norm or instance norm. "positions" is the longest dimension of the image, if there is an image."""

    def __init__(self, operator: RunningNorm) -> None:
        super().__init__(operator, 0)
        self.switch, self.per_instance = operator.switch, operator.per_instance
        self.extents = {"batch": (3, 1, 2, 5), "channels": (4, 1, 2, 3, 7), "positions": (6, 1, 2, 5, 7)}
        self.reduced = ("positions",) if self.per_instance else ("batch", "positions")
        self.usual = {"channels": operator.axes["channels"].usual}
        self.options = {
            "mode": ("tracking", "evaluating", "untracked"),
            "affine": ("both", "none", "weight", "bias"),
            "rank": (2, 1, 3) if self.per_instance else (2, 0, 1, 3),
            "momentum": (0.1, *operator.params["momentum"].choices),
            "eps": (1e-5, *operator.params["eps"].choices),
        }
        self.presets = ({}, {"mode": "evaluating"}, {"mode": "untracked", "affine": "none"}, {"rank": 1}, {"rank": 3})

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        batch, channels, mode, affine = pick["batch"], pick["channels"], pick["mode"], pick["affine"]
        if channels == 0:  # torch takes no channels only without parameters, and an empty batch is the usual case
            batch, channels = 0, 3
        if batch == 0 and self.per_instance:  # torch refuses its parameters, and makes its statistics NaN
            mode, affine = "untracked", "none"
        if pick["pass"] == "second derivative" and affine == "bias":  # on every device, torch then needs a weight
            affine = "both"
        rank = pick["rank"] or 2 * (pick["positions"] > 7)
        image = pick.get("image")
        if image is None:
            image = [rng.choice((1, 1, 1, 2) if pick.get("frugal") else (2, 3, 1, 2)) for _ in range(rank)]
            if image:
                image[-1 if rng.random() < 0.7 else rng.randrange(rank)] = pick["positions"]
        # torch refuses the statistics of one value. Two normalise to 1 and -1, and have next to no gradient.
        if mode != "evaluating" and batch and math.prod(image) * (1 if self.per_instance else batch) < 3:
            batch, image = (batch, [*image[:-1], 3]) if image else (3, image)
        vectors = dict.fromkeys(STATISTICS, mode != "untracked")
        vectors |= {name: affine in ("both", name) for name in ("weight", "bias")}
        return {
            "input": (batch, channels, *image),
            **{name: (channels,) if is_given else None for name, is_given in vectors.items()},
            self.switch: mode != "evaluating",
            "momentum": pick["momentum"],
            "eps": pick["eps"],
        }

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        data = pick["data"]
        if name == "input" or (name == "running_mean" and data in ("offset", "near eps")):
            return input_fill(data, pick["dtype"], copies=False)
        if name == "running_var":
            return Fill("uniform", (0, 2e-5)) if data == "near eps" else self.operator.tensor_params[name].fill
        return super().fill(name, pick, args)

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """Below four dimensions, the channels come last in a transposed tensor."""
        if len(shape) in (2, 3):
            layout = layout.replace("channels_last", "transposed")
        return super().laid_out(shape, layout, pick, name)

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        modes, ranks = self.options["mode"], self.options["rank"]
        # Each mode, rank, dtype and memory format has kernels of its own, which take whole vectors and then a tail.
        images: dict[int, list[Shape]] = {0: [()], 1: [(40,), (67,)], 2: [(8, 8), (7, 9)], 3: [(2, 4, 4), (3, 3, 5)]}
        for mode, rank, dtype, layouts in itertools.product(modes, ranks, DTYPES, MAIN_LAYOUTS):
            sizes = {"batch": rng.choice((1, 2, 4) if rank else (32, 37)), "channels": rng.choice((8, 19, 32, 67))}
            choices: Pick = {"affine": rng.choice(("both", "both", "none")), "mixed dtypes": rng.random() < 0.4}
            choices |= {"image": rng.choice(images[rank]), "momentum": rng.choice((0.1, 0.9))}
            yield {"mode": mode, "dtype": dtype, "layouts": layouts, **sizes, **choices}
        # Evaluation is another kernel throughout, so it gets the layouts and the long axes again.
        evaluating = {"mode": "evaluating", "frugal": True}
        for name, layout in itertools.product((*self.tensors, GRADIENT), ("strided", "offset", "expanded")):
            layouts_by_name = {f"{each} layout": "contiguous" for each in (*self.tensors, GRADIENT)}
            yield {**evaluating, **layouts_by_name, f"{name} layout": layout, "layouts": None}
        for name, layouts in itertools.product(self.extents, MAIN_LAYOUTS):
            sizes = dict.fromkeys(self.extents, 2) | {name: 2053}
            yield {**evaluating, **sizes, "layouts": layouts, "dtype": rng.choice(DTYPES)}
        # Frozen layers and a first layer ask for some of the gradients only.
        for mode, layouts, _ in itertools.product(modes[:2], MAIN_LAYOUTS, range(4)):
            yield {"mode": mode, "layouts": layouts, "pass": "one gradient", "dtype": rng.choice(DTYPES)}
        # Any options together, on layouts with gaps and at sizes with whole tiles.
        larger = ({"positions": 131}, {"channels": 35, "positions": 16}, {"batch": 35}, {"positions": 1040})
        for _, dtype, size in zip(range(36), itertools.cycle(DTYPES), itertools.cycle(larger)):
            options = {name: rng.choice(each) for name, each in self.options.items()}
            layouts = rng.choice(("channels_last.offset", "channel_slice", "cropped", "offset", "mixed", "transposed"))
            yield {**options, **size, "dtype": dtype, "layouts": layouts, "frugal": True}
        # Planes that are split among blocks, whose moments are then merged. The mean is far from zero.
        for dtype, layouts in itertools.product(DTYPES, MAIN_LAYOUTS):
            yield {"batch": 2, "image": (47, 49), "dtype": dtype, "layouts": layouts, "data": "offset", "momentum": 1.0}


SPACES = [
    *(GroupNormSpace(rank) for rank in (1, 2, 3)),
    RmsNormSpace(RMS_NORM),
    RunningNormSpace(BATCH_NORM),
    RunningNormSpace(INSTANCE_NORM),
]
