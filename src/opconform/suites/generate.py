"""`smoke`, `standard` and `full`, and the endless cases of `fuzz`. All are the same on every machine."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Collection, Iterator
from functools import cache

from opconform.cases.model import Case
from opconform.declaration.cost import case_cost
from opconform.declaration.operator import Operator
from opconform.declaration.registry import OPERATORS
from opconform.operators.declared_space import declared_spaces
from opconform.operators.families import import_from_families
from opconform.operators.space import Space
from opconform.suites.design import Designer
from opconform.suites.fast_paths import FastPaths
from opconform.suites.forms import Forms
from opconform.suites.hidden_state import HiddenState
from opconform.suites.without_image import WithoutImage

#: A derived row that is more work than this multiplied sizes that were meant to be tried apart.
MOST_DERIVED_WORK = 6_000_000


def _smoke(design: Designer) -> Iterator[Case]:
    if design.space.is_alias or design.space.is_aimed_only:
        yield from design.sample(1 if design.space.is_alias else 3)
        return
    yield from design.sample(4)
    yield next(design.past_launch_limit({design.rng.choice(list(design.space.extents)): 2**16 + 1}))


def _standard(design: Designer, *, every_group: bool = False) -> Iterator[Case]:
    if every_group or not design.space.is_aimed_only:
        yield from _with_image(design) if design.space.spatial else WithoutImage(design.space).standard()
        yield from Forms(design.space).standard()
    if not design.space.spatial and (design.space.is_aimed_only or design.space.is_alias):
        yield from WithoutImage(design.space, "least").least()
    yield from Designer(design.space, "aimed").aimed()


def _with_image(design: Designer) -> Iterator[Case]:
    yield from design.single_layouts()
    yield from _hidden_state(HiddenState(design.space))
    if design.space.is_alias:  # on most devices it shares its kernels with the operator that it stands for
        yield from design.combinations(1)
        yield from design.plain(40)
        yield from itertools.islice(design.block_limits(), 2, None, 9)
        yield from itertools.islice(design.past_launch_limit({"width": 2**16 + 1}), 1)
        yield from design.ragged_tails()
        yield from FastPaths(design.space).specialised(2)
        return
    yield from design.combinations(2)
    yield from design.clusters()
    yield from design.near_presets()
    yield from design.images()
    yield from design.layers()
    yield from design.block_limits()
    yield from design.launch_limits()
    yield from design.neighbours()
    yield from design.races()
    yield from design.ragged_tails()
    paths, is_planar = FastPaths(design.space), design.space.rank == 2  # most specialised kernels are for images
    yield from paths.specialised(3 if is_planar else 2)
    yield from paths.wide(every_path=is_planar)
    yield from paths.pictures() if is_planar else ()
    yield from paths.long()


def _hidden_state(rows: HiddenState) -> Iterator[Case]:
    yield from rows.updates()
    yield from rows.integer_lanes()
    if not rows.space.is_alias:
        yield from rows.large_updates()
        yield from rows.inference()
        yield from rows.spikes()


def _full(design: Designer) -> Iterator[Case]:
    yield from _standard(design, every_group=True)
    yield from design.plain(100)
    yield from design.combinations(2 if design.space.is_alias else 3)
    if design.space.rare_dtypes:
        yield from design.combinations(2, dtype=design.space.rare_dtypes)
    yield from Forms(design.space, "more forms").standard()
    if not design.space.spatial:
        yield from WithoutImage(design.space, "more rows").standard()
        return
    for group in (design.layers, design.block_limits, design.launch_limits, design.neighbours):
        yield from group()  # again, with other choices beside the sizes
    paths = FastPaths(design.space)
    yield from paths.wide(every_path=True)
    yield from paths.specialised(3 if design.space.is_alias else 4)
    yield from paths.long()


_RECIPES: dict[str, Callable[[Designer], Iterator[Case]]] = {"smoke": _smoke, "standard": _standard, "full": _full}


@cache
def spaces_of(operator: Operator) -> list[Space]:
    """Those in its family's `rows.py`, or else those that follow from its declaration."""
    if operator.original is not None and operator.family != Operator.family:
        return [each.for_twin(operator) for each in spaces_of(operator.original)]
    spaces = [each for module in import_from_families("rows") for each in module.SPACES if each.operator is operator]
    for space in spaces:
        modes = [each for each in spaces if each.rank == space.rank]
        space.turn, space.modes = modes.index(space), len(modes)
    return spaces or (declared_spaces(operator) if operator.is_declared else [])


def spaces_for(ops: Collection[str] | None) -> list[Space]:
    return [
        space for name, operator in OPERATORS.items() if ops is None or name in ops for space in spaces_of(operator)
    ]


def generate(suite: str, ops: Collection[str] | None = None) -> Iterator[Case]:
    """Leaving operators out changes no case of the others."""
    for space in spaces_for(ops):
        cases = _RECIPES[suite](Designer(space))
        yield from filter(_is_usable, cases) if space.is_derived else cases


def _is_usable(case: Case) -> bool:
    return all(call.output_shape is not None for call in case.calls) and case_cost(case).work <= MOST_DERIVED_WORK


def fresh_cases(seed: int, ops: Collection[str] | None = None) -> Iterator[Case]:
    designers = [Designer(space, f"fuzz {seed}") for space in spaces_for(ops)]
    weights = [1 if each.space.is_alias else 4 * len(each.space.tensors) for each in designers]
    rng = random.Random(f"fuzz {seed}")
    while designers:
        if _is_usable(case := rng.choices(designers, weights)[0].fresh()):
            yield case
