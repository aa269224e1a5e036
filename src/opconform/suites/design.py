"""The groups of cases that a suite takes from one parameter space. Each group aims at one way in which kernels fail."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from opconform.cases.model import Case
from opconform.cases.names import GRADIENT
from opconform.cases.vocabulary import FLOATS
from opconform.declaration.cost import case_cost
from opconform.errors import CaseError
from opconform.operators.covering import cover
from opconform.operators.space import FORMAT_COUNT, JOINT_LAYOUTS, TENSOR_LAYOUTS, Axes, Pick, Space

BLOCK_LIMITS = tuple(2**power for power in range(3, 12))
LAUNCH_LIMITS = (2**15, 2**16)
#: Sizes of real layers: whole vectors and blocks, and a few with tails.
LAYER_CHANNELS = (8, 16, 32, 64, 17, 24)
LAYER_SIZES = {1: (32, 49, 64, 100), 2: (8, 14, 16, 19), 3: (4, 6, 8, 7)}
COMMON_DTYPES = FLOATS[:3]
RAGGED = 2**11 + 5
RACE_RUNS = 16
FUZZ_WORK = 1_000_000
#: How often a row is drawn, while it costs more than its group intends.
ATTEMPTS = 6


class Designer:
    """Its rows depend on the space and `seed` alone."""

    def __init__(self, space: Space, seed: object = "") -> None:
        self.space = space
        self.rng = random.Random(f"{space.name} {seed}")
        self.passes = ("backward", "forward", "one gradient")[: 2 + (len(space.tensors) > 1)]

    def axes(self) -> Axes:
        """Every declared axis."""
        space = self.space
        named = [layout for layout in TENSOR_LAYOUTS if layout != "padded"]  # `cropped` has such gaps too
        layouts = {f"{name} layout": named for name in (*space.tensors, GRADIENT)}
        return {
            "dtype": space.dtypes,
            "data": space.data,
            "pass": self.passes,
            **layouts,
            **space.options,
            **space.extents,
        }

    def _case(self, pick: Pick, repeat: int = 1) -> Case:
        return Case((self.space.call({"salt": self.rng.getrandbits(30), **pick}, repeat),))

    def _ordinary(self) -> Pick:
        space = self.space
        firsts = {name: choices[0] for name, choices in {**space.options, **space.extents}.items()}
        return {**firsts, "dtype": "f32", "data": "signed", "pass": "backward", "layouts": "contiguous"}

    def _likely(self, usual: float = 0.5) -> Pick:
        """Each option at a preset's or the ordinary choice with chance `usual`, so that fast paths are reached."""
        space, rng = self.space, self.rng
        pick = {**self._ordinary(), **rng.choice(space.presets)}
        varied: Axes = {**space.options, "data": space.data, "layouts": JOINT_LAYOUTS, "dtype": space.dtypes}
        pick.update({name: rng.choice(choices) for name, choices in varied.items() if rng.random() > usual})
        pick.update({name: rng.choice(choices) for name, choices in space.extents.items()})
        if pick["dtype"] == "f32" and rng.random() < 0.4:
            pick["dtype"] = rng.choice(COMMON_DTYPES[1:])
        return {**pick, "pass": rng.choice(("backward", "backward", *self.passes))}

    def _within(self, work: int, picks: Iterable[Pick]) -> Case:
        """The first of these rows that costs no more than `work`, or else the cheapest."""
        tried = []
        for pick in itertools.islice(picks, ATTEMPTS):
            case = self._case(pick)
            if (cost := case_cost(case).work) <= work:
                return case
            tried.append((cost, case))
        return min(tried, key=lambda each: each[0])[1]

    def aimed(self) -> Iterator[Case]:
        for row in self.space.aimed(self.rng) if self.space.is_aimed_only or not self.space.is_alias else ():
            base = {**self._ordinary(), "salt": self.rng.getrandbits(30)}
            picks = row if isinstance(row, list) else [row]
            yield Case(tuple(self.space.call(base | pick, pick.get("repeat", 1)) for pick in picks))

    def combinations(self, strength: int, **overrides: Any) -> Iterator[Case]:
        """Every combination of choices on any `strength` axes."""
        turns = {name: itertools.count() for name in (*self.space.tensors, GRADIENT)}
        for pick in cover({**self.axes(), **overrides}, strength, self.rng):
            for name, turn in turns.items():
                if pick[f"{name} layout"] == "npu" and (name != GRADIENT or pick["pass"] != "forward"):
                    pick[f"{name} turn"] = next(turn)
            yield self._case(pick)

    def single_layouts(self) -> Iterator[Case]:
        """Each layout and NPU format on one tensor alone, with sizes that all differ, so that a mix-up must show."""
        space = self.space
        names = (*space.tensors, GRADIENT)
        for name in names:
            choices = [(layout, 0) for layout in TENSOR_LAYOUTS[1:-1]] + [("npu", turn) for turn in range(FORMAT_COUNT)]
            for count, (layout, turn) in enumerate(choices):
                if layout == "npu" and not self._is_ours(count):
                    continue
                sizes = dict(zip(space.extents, itertools.cycle(self.rng.sample((3, 4, 5, 7), 4))), batch=2)
                sizes |= {each: self.rng.choice((17, 19)) for each in sizes if "channels" in each and layout == "npu"}
                layouts = {f"{each} layout": layout if each == name else "contiguous" for each in names}
                uneven = {"kernel": "uneven"} if "kernel" in space.options else {}
                pick = {**self._ordinary(), **space.sensitive, **uneven, **sizes, **layouts, f"{name} turn": turn}
                yield self._case({**pick, "layouts": None, "dtype": self.rng.choice(("f32", "f32", "f16"))})

    def clusters(self) -> Iterator[Case]:
        """Triples of the axes on which faults cluster: arguments, with the dtype and the layout."""
        space = self.space
        axes = {name: choices for name, choices in space.options.items() if name not in space.unclustered}
        axes |= {"dtype": COMMON_DTYPES[:2], "layouts": JOINT_LAYOUTS[:2]}
        axes |= {"data": space.data[:2]} if len(space.options) < 4 else {}
        for pick in cover(axes, 3, self.rng):
            sizes = {
                name: self.rng.choice(choices) + self.rng.choice((0, 0, 3)) for name, choices in space.extents.items()
            }
            yield self._case({**self._ordinary(), **sizes, "batch": self.rng.choice((1, 2, 2, 3)), **pick})

    def plain(self, count: int) -> Iterator[Case]:
        """Rows that differ from an everyday call in few choices."""
        for _ in range(count):
            yield self._case(self._likely(0.7))

    def near_presets(self) -> Iterator[Case]:
        """Each everyday configuration with one choice changed: a fast path's guard often forgets to ask about it."""
        space = self.space
        for preset, (name, choices) in itertools.product(space.presets, space.options.items()):
            usual = {**self._ordinary(), **preset}
            for choice in choices:
                if choice != usual[name] or name == next(iter(space.options), None):
                    sizes = {
                        each: 8 if "channels" in each else self.rng.randint(5, 11 - space.rank)
                        for each in space.extents
                    }
                    sizes[space.spatial[0]] = 6
                    yield self._case({**usual, **sizes, "batch": 2, name: choice})

    def images(self) -> Iterator[Case]:
        """One decoded RGB image with a batch axis added, whose stride is then not the usual one."""
        space = self.space
        for dtype in ("f32", "f16", "u8"):
            if dtype in space.dtypes:
                layouts = {f"{name} layout": "unsqueezed" for name in (*space.tensors, GRADIENT)}
                pick = {**self._ordinary(), **space.sensitive, **layouts, "layouts": None}
                yield self._case({**pick, "batch": 1, "channels": 3, "dtype": dtype})

    def layers(self) -> Iterator[Case]:
        """No axis tiny, as in real models: vector and tensor-core paths ask for that."""
        space = self.space
        axes: Axes = {
            "preset": space.presets,
            "dtype": COMMON_DTYPES,
            "layouts": ("contiguous", "channels_last", "blocked"),
        }
        axes |= {name: LAYER_CHANNELS for name in space.extents if "channels" in name}
        for pick in cover(axes, 2, self.rng):
            sizes = {name: self.rng.choice(LAYER_SIZES[space.rank]) for name in space.extents}
            sizes["batch"] = self.rng.choice((1, 2, 2, 4))
            options = {name: self.rng.choice(each) for name, each in space.options.items() if len(each) == 2}
            data = self.rng.choice(("signed", *space.data[:3]))
            pick["frugal"] = space.rank == 3
            yield self._case({**self._ordinary(), **sizes, **options, "data": data, **pick, **pick["preset"]})

    def _stretched(self, sizes: dict[str, int], others: tuple[int, ...], **fixed: Any) -> Iterator[Pick]:
        """Endless rows with these sizes, and every other extent one of `others`."""
        while True:
            pick = {**self._likely(0.65), **{name: self.rng.choice(others) for name in self.space.extents}}
            if pick["data"] in ("special", "constant", "minus infinity"):  # these would hide a wrong tail
                pick["data"] = "signed"
            if pick.get("groups") in ("depthwise", "multiplier") and any("channels" in name for name in sizes):
                pick["groups"] = 1
            yield {**pick, "frugal": max(others) < 3, **fixed, **sizes}

    def _thinning(self, sizes: dict[str, int], **fixed: Any) -> Iterator[Pick]:
        """Rows whose other extents are ever more often 1. The last keep two channels, for a layout to mean anything."""
        for others in ((1, 2, 2), (1, 2), (1, 1, 2), (1, 1, 1, 2)):
            yield next(self._stretched(sizes, others, **fixed))
        yield from self._stretched(sizes, (1,), channels=2, **fixed)

    def _is_ours(self, count: int) -> bool:
        return count % self.space.modes == self.space.turn

    def block_limits(self) -> Iterator[Case]:
        """Each size in turn just under, at and over each block and vector width."""
        for name in (*self.space.extents, *self.space.sized_options):
            for count, (step, limit) in enumerate(itertools.product((-1, 0, 1), BLOCK_LIMITS)):
                if step < 1 and (
                    not self._is_ours(count) or ("groups" in name and name in self.space.slow_sizes and limit > 128)
                ):
                    continue
                others = (2, 3, 4) if limit <= 64 else (1, 2, 2, 3) if limit <= 256 else (1, 2)
                measure = self.rng.choice(("input", "output")) if name in self.space.spatial else "input"
                fixed = {"pass": "backward"} if step > 0 else {}
                yield self._within(150_000, self._stretched({name: limit + step}, others, measure=measure, **fixed))

    def ragged_tails(self) -> Iterator[Case]:
        """Each size in turn past every block limit and a multiple of none, in each common dtype and main layout."""
        for name, dtype, layouts in itertools.product(self.space.extents, COMMON_DTYPES, JOINT_LAYOUTS[:2]):
            if (dtype, layouts) != ("f32", "contiguous") or self.space.is_alias:  # the launch limits have that one
                fixed = {"dtype": dtype, "layouts": layouts, "pass": "backward", "data": "signed"}
                yield self._within(150_000, self._thinning({name: RAGGED}, **fixed))

    def launch_limits(self) -> Iterator[Case]:
        """Each size in turn around 2^15 and 2^16. A fault there shows past the limit, so those rows do the most."""
        space = self.space
        for name in (*space.extents, *space.sized_options):
            sizes = [limit + step for limit in LAUNCH_LIMITS for step in (-1, 0, 1)]
            if name in space.slow_sizes:
                sizes = sizes[-1:] if name != "groups" else []  # with one channel each, they are depthwise
            else:
                sizes = [size for count, size in enumerate(sizes[:-1]) if self._is_ours(count)]
                yield from self.past_launch_limit({name: 2**16 + 1})
            for size in sizes:
                rows = self._stretched({name: size}, (1,), **{"pass": "forward", "layouts": "contiguous"})
                yield self._within(150_000, rows)
        pairs = list(itertools.pairwise(space.extents))
        if space.spatial:
            last = space.spatial[-1]
            pairs = [("batch", "channels"), ("channels", last), ("batch", last), *itertools.pairwise(space.spatial)]
        pairs += itertools.pairwise(
            name for name in (*space.extents, *space.sized_options) if name.startswith("output ")
        )
        for first, second in pairs:
            yield next(self.past_launch_limit({first: 257, second: 259}))

    def past_launch_limit(self, sizes: dict[str, int]) -> Iterator[Case]:
        measure = "output" if set(sizes) <= set(self.space.spatial) else "input"
        plain = {"measure": measure, "data": "signed", "dtype": "f32", "pass": "backward", "layouts": "contiguous"}
        further = {name: size + 1030 * (size > 2**16) for name, size in sizes.items()}  # more than one element past it
        yield self._within(900_000, self._thinning(further, **plain))
        other = {"measure": measure, "dtype": self.rng.choice(COMMON_DTYPES), "layouts": "channels_last"}
        yield self._within(400_000, self._thinning(sizes, **other))

    def neighbours(self) -> Iterator[Case]:
        """Calls in a row that differ in one choice, for a cache whose key lacks it; and equal calls on new data."""
        space = self.space
        sizes = {name: 12 - 2 * space.rank if name in space.spatial else 2 for name in space.extents}
        varied: Axes = {
            **space.options,
            "dtype": COMMON_DTYPES,
            "layouts": ("contiguous", "channels_last", "transposed"),
        }
        varied |= {name: (size + 1, size, size + 2) for name, size in sizes.items()}
        varied |= {"pass": self.passes, "data": ("signed", "signed")}
        for name, choices in varied.items():
            base = {**self._ordinary(), **sizes, **space.sensitive, "salt": self.rng.getrandbits(30)}
            yield Case(tuple(space.call({**base, name: choice}) for choice in choices[:4]))

    def races(self) -> Iterator[Case]:
        """Many runs of one call whose outputs share inputs."""
        sizes = {
            name: LAYER_SIZES[self.space.rank][1] if name in self.space.spatial else 4 for name in self.space.extents
        }
        for dtype, layouts in (("f32", "contiguous"), ("f16", "channels_last")):
            pick = {**self._ordinary(), **sizes, **self.space.sensitive, "dtype": dtype, "layouts": layouts}
            yield self._case(pick, RACE_RUNS)

    def sample(self, count: int) -> Iterator[Case]:
        """A few rows that between them take each common dtype, several layouts and both passes."""
        axes = {
            "dtype": ("f32", "f16", "f32", *self.space.dtypes[2:3]),
            "layouts": JOINT_LAYOUTS[:2] + JOINT_LAYOUTS[3:],
        }
        for pick in itertools.islice(cover({**axes, "pass": self.passes[:2]}, 1, self.rng), count):
            yield self._case({**self._likely(0.4), **pick})

    def _anywhere(self) -> Pick:
        space, rng = self.space, self.rng
        pick = self._likely(rng.choice((0, 0.4, 0.8)))
        pick.update({name: rng.randint(1, 12) for name in space.extents if rng.random() < 0.3})
        sizes = [*space.extents, *space.sized_options]
        for name in rng.sample(sizes, min(rng.choice((0, 1, 1, 2)), len(sizes))):
            near_limit = rng.choice(BLOCK_LIMITS + LAUNCH_LIMITS) + rng.randint(-2, 2)
            pick[name] = rng.choice((near_limit, rng.randint(8, 70), int(2 ** rng.uniform(3, 12))))
        return {**pick, "frugal": any(type(size) is int and size > 4096 for size in pick.values())}

    def fresh(self) -> Case:
        """One random case, for fuzzing: sizes anywhere, not only at the declared choices."""
        while True:
            with suppress(CaseError):  # two long axes can pass the limit on a tensor's size
                if case_cost(case := self._case(self._anywhere())).work <= FUZZ_WORK:
                    return case
