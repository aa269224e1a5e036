"""The rows of an operator that has no windowed axes: only independent and reduced ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from opconform.cases.model import Case
from opconform.cases.names import GRADIENT
from opconform.operators.covering import cover
from opconform.operators.space import Axes, Pick, Space
from opconform.suites.design import COMMON_DTYPES, Designer

#: Long enough for a reduction to be split, with a remainder for any number of splits.
LONG_REDUCTIONS = (1031, 20011)
#: Many short rows to a block, and more rows than a device has blocks, whose partial sums are then combined.
MANY_ROWS = (131, 1031)
LONG_ROW = 1100
MANY_ELEMENTS_WORK = 4_500_000
#: A kernel may keep what it derives from a tensor only above some size.
CACHED = 4099


class WithoutImage(Designer):
    def __init__(self, space: Space, seed: str = "without image") -> None:
        super().__init__(space, seed)
        self.independent = [name for name in space.extents if name not in space.reduced]

    def standard(self) -> Iterator[Case]:
        if self.space.is_alias:  # it shares its kernels with another operator, but not the way in which they are called
            yield from self.combinations(1)
            yield from self.plain(12)
            yield from self.written_layouts()
            return
        yield from self.single_layouts()
        yield from self.combinations(2)
        yield from self.usual_sizes()
        yield from self.block_limits()
        yield from self.launch_limits()
        yield from self.many_elements()
        yield from self.ragged_tails()
        yield from self.unaligned_vectors()
        yield from self.long_reductions()
        yield from self.spikes()
        yield from self.empty()
        yield from self.neighbours()
        yield from self.updates()
        yield from self.races()

    def _thin(self, sizes: dict[str, int], others: int = 2) -> Pick:
        return {**self._ordinary(), **dict.fromkeys(self.space.extents, others), "frugal": True, **sizes}

    def written_layouts(self) -> Iterator[Case]:
        """A kernel that works in place on a dense copy may forget to copy the result back."""
        first, *others = (*self.space.tensors, GRADIENT)
        rows = [(layout, "f32") for layout in ("transposed", "strided", "channels_last", "cropped", "permuted")]
        rows += [("offset", dtype) for dtype in (*self.space.dtypes, *self.space.optional_dtypes)]  # within a word
        for layout, dtype in rows:
            layouts = {f"{first} layout": layout, **{f"{name} layout": "contiguous" for name in others}}
            yield self._case({**self._ordinary(), **self.space.sensitive, **layouts, "layouts": None, "dtype": dtype})

    def usual_sizes(self) -> Iterator[Case]:
        """The sizes of real models, which have kernels of their own, in each common dtype."""
        space = self.space
        if space.usual:
            switches = {name: choices for name, choices in space.options.items() if len(choices) == 2}
            axes: Axes = {**space.usual, **switches, "dtype": COMMON_DTYPES, "mixed dtypes": (False, True)}
            for pick in cover({**axes, "data": space.data[:5], "others": (1, 4, 9)}, 2, self.rng):
                yield self._case({**self._thin({}, pick["others"]), **pick})

    def many_elements(self) -> Iterator[Case]:
        """More elements than one launch covers: past 2^20 forward, and past 2^18 backward."""
        first, *others = self.space.extents
        for rows, direction in ((1031, "forward"), (263, "backward")):
            sizes = {first: rows, others[-1]: 1027} if others else {first: rows * 1027}
            yield self._within(MANY_ELEMENTS_WORK, itertools.repeat({**self._thin(sizes, 1), "pass": direction}))
        if self.independent and self.space.reduced:  # rows of one or two elements may all give the same result
            sizes = {self.independent[0]: 2**16 + 1031, self.space.reduced[-1]: 3}
            yield self._within(MANY_ELEMENTS_WORK, itertools.repeat(self._thin(sizes, 1)))

    def unaligned_vectors(self) -> Iterator[Case]:
        """Rows of whole vectors choose a kernel that may take for granted that they are aligned and have no gaps."""
        space, dtypes = self.space, itertools.cycle(COMMON_DTYPES)
        names, last = (*space.tensors, GRADIENT), (space.reduced or list(space.extents))[-1]
        for name, layout in itertools.product(names, ("offset", "cropped")):
            layouts = {f"{each} layout": layout if each == name else "contiguous" for each in names}
            pick = {**self._thin({}, 4), **dict.fromkeys(space.reduced, 8), last: 64, "dtype": next(dtypes)}
            yield self._case({**pick, **layouts, "layouts": None})

    def long_reductions(self) -> Iterator[Case]:
        """Whole numbers show one lost term, and positive data a sum that is kept in half precision."""
        space = self.space
        kinds = [kind for kind in ("whole", "positive", "offset", "signed") if kind in space.data]
        for name in space.reduced:
            for pick in cover({"dtype": COMMON_DTYPES, "data": kinds, name: LONG_REDUCTIONS}, 2, self.rng):
                yield self._case({**self._thin({}), **pick})
        for name in self.independent if space.reduced else ():  # a gradient may be summed along these
            axes: Axes = {"dtype": COMMON_DTYPES, "data": kinds, name: MANY_ROWS, space.reduced[-1]: (8, 33)}
            for pick in cover(axes, 2, self.rng):
                yield self._case({**self._thin({}), **pick})

    def spikes(self) -> Iterator[Case]:
        """One huge or non-finite value near each end of a long axis, which must not reach the other rows."""
        for name, data in itertools.product(self.space.reduced, ("huge spike", "nan spike", "infinite spike")):
            yield self._case({**self._thin({name: LONG_ROW}, 3), "data": data, "pass": "forward"})

    def empty(self) -> Iterator[Case]:
        for name, direction in itertools.product(self.independent, self.passes[:2]):
            yield self._case({**self._ordinary(), name: 0, "pass": direction})

    def least(self) -> Iterator[Case]:
        """For an operator that does not take `standard`: a call made twice, and each tensor with one value only."""
        pick = {**self._ordinary(), "pass": "forward", "salt": self.rng.getrandbits(30)}
        yield Case((self.space.call(pick),) * 2)
        names = (*self.space.tensors, GRADIENT)
        for name in () if self.space.is_alias else self.space.tensors:
            layouts = {f"{each} layout": "broadcast" if each == name else "contiguous" for each in names}
            yield self._case({**self._ordinary(), **self.space.sensitive, **layouts, "layouts": None})

    def updates(self) -> Iterator[Case]:
        """The second call gets new values in the first one's tensors, while the first one's results are still held."""
        last = list(self.space.extents)[-1]
        for size, dtype, direction in itertools.product((16, CACHED), COMMON_DTYPES[:2], self.passes[:2]):
            pick = {**self._thin({last: size}, 4), "dtype": dtype, "pass": direction, "salt": self.rng.getrandbits(30)}
            yield Case((self.space.call(pick),) * 2)
