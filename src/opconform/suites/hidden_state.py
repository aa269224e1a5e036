"""Rows for faults that one ordinary call cannot show: state kept between calls or along a row, and integer lanes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from opconform.cases.model import Case
from opconform.cases.names import GRADIENT
from opconform.cases.vocabulary import DTYPES, LAYOUTS
from opconform.operators.space import Pick, Space
from opconform.suites.design import RACE_RUNS
from opconform.suites.fast_paths import SIZES, FastPaths

#: A cache often starts only above some size. With 4 channels these planes give a tensor of over 2^16 elements.
CACHED_SIZES = {1: (16500,), 2: (130, 131), 3: (17, 31, 33)}
#: With 4 channels, an image of over 2^20 elements.
FRAME = (513, 515)
#: Longer than the widest tile that a NaN may spoil, several times over.
LONG_ROW = 1100
#: A 512-bit vector of bytes and a tail; four such vectors, as an unrolled loop takes them, with a tail and without.
VECTOR, UNROLLED = 67, (259, 256)


class HiddenState(FastPaths):
    def __init__(self, space: Space) -> None:
        super().__init__(space, "hidden state")
        #: Most specialised kernels are for images, so other ranks take every second row.
        self._step = 1 if space.rank == 2 and not space.is_alias else 2

    def _base(self) -> Pick:
        switches = {name: on for name, on in self.space.sensitive.items() if on is True}
        return {**self._ordinary(), **switches, "batch": 2, "salt": self.rng.getrandbits(30)}

    def _twice(self, pick: Pick) -> Case:
        """The second call gets new values in the first one's tensors, while the first one's results are still held."""
        call = self.space.call(pick)
        return Case((call, call))

    def updates(self) -> Iterator[Case]:
        """Each everyday configuration twice, on each path, as inference and as training."""
        space = self.space
        channels = {name: 16 for name in space.extents if "channels" in name}
        sizes = self._spatial(SIZES[space.rank]["small"][-1])
        turns = [("forward", path) for path in self.paths] + [("backward", self.paths[0]), ("backward", self.paths[3])]
        count = max(len(turns), len(space.presets))
        rows = zip(itertools.cycle(turns), itertools.cycle(space.presets))
        for (direction, path), preset in itertools.islice(rows, 0, count, 1 if space.large_weights else self._step):
            yield self._twice(
                {**self._base(), **channels, **sizes, **preset, **self._on_path(*path), "pass": direction}
            )
        for preset, path in zip(space.rarer_presets, itertools.cycle([self.paths[3], self.paths[0]])):
            for each in dict.fromkeys([path, self.paths[3]]) if space.large_weights else [path] * (self._step == 1):
                yield self._twice(
                    {**self._base(), **channels, **sizes, **preset, **self._on_path(*each), "pass": "forward"}
                )

    def large_updates(self) -> Iterator[Case]:
        """The same where each tensor in turn is large: the input by its planes, and then any weights."""
        space = self.space
        few = {name: 2 for name in space.extents if "channels" in name} | self._spatial((3,) * space.rank)
        planes = {**few, **dict(zip(space.spatial, CACHED_SIZES[space.rank])), "frugal": True}
        inference, half = {"pass": "forward"}, self._on_path("half", "channels_last")
        rows = [planes | inference]
        for sizes in space.large_weights:
            rows += [few | sizes | inference, few | sizes | half | inference]
        if self._step == 1 or (space.large_weights and not space.turn):
            rows.append(planes | half)
        if not space.turn:  # the dearer rows, which one of an operator's modes takes for all
            rows += [few | sizes for sizes in space.large_weights]
            if space.large_weights and "stride" in space.options:  # a strided gradient has a kernel of its own
                rows.append({**few, **space.large_weights[0], "stride": 2})
            if self._step == 1:
                frame = {**dict(zip(space.spatial, FRAME)), "layouts": "channels_last", "scale": "same"}
                rows.append(planes | frame | inference)
        for row in rows:
            yield self._twice({**self._base(), **space.presets[0], **row})
        if "kernel" in space.options and self._step == 1:
            yield self._in_one_padded_size({**self._base(), **planes, **inference, "kernel": 3, "stride": 1}, 2)

    def _in_one_padded_size(self, pick: Pick, calls: int) -> Case:
        """Calls with other paddings and one output size, which can share a workspace whose border is then stale."""
        paddings = self.space.options["padding"][:calls]
        return Case(tuple(self.space.call({**pick, "measure": "output", "padding": each}) for each in paddings))

    def inference(self) -> Iterator[Case]:
        """Forward calls alone, for which a kernel may keep a buffer: many runs of one, and neighbours of one size."""
        space = self.space
        base = {**self._base(), **space.sensitive, **self._spatial(SIZES[space.rank]["small"][0]), "pass": "forward"}
        yield self._case(base, RACE_RUNS)
        yield self._case({**base, **self._on_path("half", "channels_last")}, RACE_RUNS // 2)
        if "kernel" in space.options:
            yield self._in_one_padded_size(base, 4)
        for name, choices in itertools.islice(space.options.items(), 0, None, self._step):
            yield Case(tuple(space.call({**base, name: choice}) for choice in (*choices[:3], choices[0])))

    def spikes(self) -> Iterator[Case]:
        """One huge or non-finite value near each end of long rows, under narrow and wide windows."""
        space = self.space
        paths = itertools.cycle(
            [("f32", "contiguous"), ("f32", "channels_last"), ("half", "contiguous"), self.paths[3]]
        )
        outer = itertools.cycle(space.spatial[:-1])
        for window in space.windows:
            thin = {name: 2 for name in space.extents if "channels" in name} | self._spatial((3,) * space.rank)
            along_rows = {
                **self._ordinary(),
                **thin,
                **self._spatial((*[2] * (space.rank - 1), LONG_ROW)),
                "batch": 1,
                "frugal": True,
            }
            yield self._case({**along_rows, **window, "data": space.spike})
            yield self._case({**along_rows, **window, "data": "nan spike", "pass": "forward"})
            for data in ("infinite spike", space.spike)[: 3 - self._step]:
                yield self._case(
                    {**along_rows, **window, **self._on_path(*next(paths)), "data": data, "pass": "forward"}
                )
        windows = [each for each in space.windows[1:] if "kernel" in each and "kernel width" not in each]
        for window, data in (
            itertools.product((*space.windows[:1], *windows), (space.spike, "nan spike")) if space.rank > 1 else ()
        ):
            tall = {**thin, next(outer): 300, **window, "output width": 3, "frugal": True}
            yield self._case({**self._ordinary(), **tall, "data": data, "pass": "forward"})

    def integer_lanes(self) -> Iterator[Case]:
        """Each integer dtype over its whole range, in each layout, with channels and rows that fill vectors."""
        space = self.space
        dtypes = [dtype for dtype in (*space.dtypes, *space.lane_dtypes) if not DTYPES[dtype].is_float]
        main = ("contiguous", "channels_last")
        others = [layout for layout in (*LAYOUTS, "blocked") if layout not in (*main, "broadcast")]
        presets = itertools.cycle((*space.presets, *space.rarer_presets))
        unrolled = {layout: itertools.cycle(UNROLLED) for layout in main}
        for dtype in dtypes:
            rows = [(layout, preset) for layout in main for preset in space.presets[: 4 // self._step**2]]
            rows += [(main[turn % 2], preset) for turn, preset in enumerate(space.rarer_presets) if self._step == 1]
            rows += [(layout, next(presets)) for layout in others[self.rng.randrange(self._step) :: self._step]]
            if DTYPES[dtype].highest > 2**24:  # neighbours that a float lane cannot tell apart
                rows += [(layout, {**space.presets[0], "data": "large"}) for layout in main]
            for layout, preset in rows:
                long = next(unrolled[layout]) if layout in main else VECTOR
                channels, width = {"contiguous": (3, long), "channels_last": (long, 11)}.get(layout, (long, long))
                sizes = {"channels": channels, **self._spatial((*[3] * (space.rank - 1), width)), "batch": 1}
                switches = {name: self.rng.choice(each) for name, each in space.options.items() if len(each) == 2}
                layouts = {f"{name} layout": layout for name in (*space.tensors, GRADIENT)}
                pick = {**self._ordinary(), "data": "whole range", **switches, **sizes, **preset, **layouts}
                yield self._case({**pick, "dtype": dtype, "layouts": None, "frugal": space.rank == 3})
