"""The parameter space that follows from a declaration alone."""

from __future__ import annotations

import math
import random

from opconform.cases.data import input_fill
from opconform.cases.model import Arguments, Call, DtypeName, Fill, Shape
from opconform.cases.names import parameter_of
from opconform.cases.vocabulary import DTYPES
from opconform.declaration.axes import SPATIAL, Computed, Fixed, Independent, Windowed
from opconform.declaration.binding import Dimensions, Slot, fixed_size, position_of, spelled_out
from opconform.declaration.dtypes import SameAs
from opconform.declaration.operator import COPY_DATA, Operator
from opconform.declaration.params import REQUIRED, Dim, DtypeArgument, Index, Shaped, Size, Tensor, Tensors
from opconform.errors import UsageError
from opconform.operators.space import SIZES, Pick, Space

#: The ordinary size of each axis in turn. They differ, so that a mix-up of two axes shows.
_ORDINARY_SIZES = (3, 6, 4, 5, 7, 2)
#: What a tensor that broadcasts leaves out.
_BROADCASTS = ("nothing", "outer axes", "last axis", "some axes", "all axes")
_COUNTS = (2, 1, 3, 9)
#: Above this a size is being tried for its own sake, so its group must have a dimension for it.
_SMALL = 7


def declared_spaces(operator: Operator) -> list[Space]:
    """One for each rank of the operator's image, or one alone if it has no windowed axes."""
    for name, axis in operator.axes.items():
        if isinstance(axis, Windowed) and name in operator.binder.groups and isinstance(axis.ranks, (tuple, list)):
            return [DeclaredSpace(operator, name, rank) for rank in axis.ranks if 1 <= rank <= len(SPATIAL)]
    return [DeclaredSpace(operator)]


class DeclaredSpace(Space):
    is_derived = True

    def __init__(self, operator: Operator, image: str | None = None, rank: int = 0) -> None:
        super().__init__(operator, rank)
        self._image = image
        self._free = [name for name, axis in operator.axes.items() if not isinstance(axis, (Computed, Fixed))]
        self.extents = dict.fromkeys(self.spatial, SIZES)
        for name, size in zip(self._free, _ORDINARY_SIZES * len(self._free)):
            if name != image:
                self.extents[name] = (size, *(each for each in (1, 2, 5, 7) if each != size))
        self.reduced = [name for name in self.extents if not isinstance(operator.axes.get(name), Independent)]
        self.usual = {name: axis.usual for name, axis in operator.axes.items() if axis.usual and name in self.extents}
        for name in operator.binder.groups:
            ranks = operator.axes[name].ranks
            if name != image and isinstance(ranks, (tuple, list)) and len(ranks) > 1:
                self.options[f"{name} rank"] = ranks
        for name, declared in list(operator.dtypes.items())[1:]:
            if not isinstance(declared, SameAs):
                self.options[f"{name} dtype"] = declared.usual
        for name in operator.params:
            self._add_options(name)

    def _add_options(self, name: str) -> None:
        param = self.operator.params[name]
        if isinstance(param, Tensor):
            if param.default is None:
                self.options[f"has {name}"] = (True, False)
            if param.broadcasts:
                self.options[f"{name} lacks"] = _BROADCASTS
            if isinstance(param, Tensors):
                self.options[f"{name} count"] = _COUNTS
            if isinstance(param, Index):
                self.options[f"{name} reach"] = ("anywhere", "repeated", "ends")
        elif isinstance(param, Dim):
            self.options[f"{name} counted"] = ("forwards", "backwards")
        elif not isinstance(param, Shaped):
            default = () if param.default is REQUIRED else (param.default,)
            if not (values := tuple(dict.fromkeys((*default, *param.choices)))):
                raise UsageError(f"{self.op}: parameter {name}: a suite needs a default or choices for it")
            self.options[f"{name} value"] = values

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        if pick["dtype"] not in self.operator.dtypes_of(self.operator.main_variable).all:
            pick = {**pick, "dtype": self.dtypes[pick["salt"] % len(self.dtypes)]}
        return super().call(pick, repeat)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        operator, args = self.operator, {}
        for name, param in operator.params.items():
            if f"{name} value" in pick:
                value = pick[f"{name} value"]
                args[name] = DtypeName(value) if isinstance(param, DtypeArgument) and isinstance(value, str) else value
        ranks = self._ranks(pick, args)
        sizes = self._sizes(pick, ranks, rng)
        dimensions = {name: spelled_out(terms, ranks) for name, terms in operator.patterns.items()}
        for name, param in operator.params.items():
            if isinstance(param, Dim):
                position, rank = position_of(param.axis, dimensions)
                args[name] = position if pick[f"{name} counted"] == "forwards" else position - rank
            elif isinstance(param, Tensors):
                apart = [{(param.apart or "", 0): rng.choice((1, 2, 5))} for _ in range(pick[f"{name} count"] - 1)]
                members = [sizes, *(sizes | each for each in apart)]
                args[name] = [_shape(dimensions[name], each) for each in rng.sample(members, len(members))]
            elif isinstance(param, Tensor):
                args[name] = self._tensor_shape(name, _shape(dimensions[name], sizes), pick, args, rng)
            elif isinstance(param, Shaped):
                shape = _shape(dimensions[name], sizes)
                args[name] = shape[0] if isinstance(param, Size) else shape
        return args

    def _ranks(self, pick: Pick, args: Arguments) -> dict[str, int]:
        ranks = {}
        for name in self.operator.binder.groups:
            declared = self.operator.axes[name].ranks
            if name == self._image:
                ranks[name] = self.rank
            elif callable(declared):
                ranks[name] = declared(args)
            elif not isinstance(declared, str):
                rank = pick.get(f"{name} rank", declared[0])
                ranks[name] = rank or (next(filter(None, declared), 0) if not 0 < pick[name] <= _SMALL else 0)
        return self.operator.binder.with_followers(ranks)

    def _sizes(self, pick: Pick, ranks: dict[str, int], rng: random.Random) -> dict[Slot, int]:
        """In a group, one dimension has the size that was picked: most often the last."""
        axes = self.operator.axes
        sizes = {(name, 0): fixed_size(axis, ranks) for name, axis in axes.items() if isinstance(axis, Fixed)}
        for name in self._free:
            if name == self._image:
                group = [pick[each] for each in self.spatial]
            else:
                group = [
                    rng.choice((1, 1, 2) if pick.get("frugal") else (2, 3, 1, 2)) for _ in range(ranks.get(name, 1))
                ]
                if group:
                    group[-1 if rng.random() < 0.7 else rng.randrange(len(group))] = pick[name]
            sizes.update({(name, place): size for place, size in enumerate(group)})
        return sizes

    def _tensor_shape(self, name: str, shape: Shape, pick: Pick, args: Arguments, rng: random.Random) -> Shape | None:
        if not pick.get(f"has {name}", True) and not pick.get("mixed dtypes"):
            return None
        lacks = pick.get(f"{name} lacks", "nothing")
        if lacks == "nothing" or not shape or name == self.operator.destination(args):
            return shape
        return lacking(shape, lacks, rng)

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        operator = self.operator
        param = operator.tensor_params.get(parameter_of(name))
        if param is None:
            return super().fill(name, pick, args)
        dtype = self.dtype_of(name, pick)
        if isinstance(param, Index):
            return _indices(pick[f"{name} reach"], pick[param.into])
        if param.fill is not None:
            return param.fill
        first = next(each for each in self.tensors if operator.variable_of(each) == operator.main_variable)
        if operator.patterns[parameter_of(name)] == operator.patterns[first] or not DTYPES[dtype].is_float:
            return input_fill(pick["data"], dtype, copies=operator.data == COPY_DATA)
        return self.companion_fill(pick["data"])

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """For a matrix, the layout that stands beside the contiguous one is the transposed."""
        if len(shape) == 2:
            layout = layout.replace("channels_last", "transposed")
        return super().laid_out(shape, layout, pick, name)


def lacking(shape: Shape, lacks: str, rng: random.Random) -> Shape:
    if lacks == "nothing" or not shape:
        return shape
    return {
        "outer axes": shape[rng.randint(1, max(len(shape) - 1, 1)) :],
        "last axis": (*shape[:-1], 1),
        "some axes": tuple(rng.choice((size, 1)) for size in shape),
        "all axes": rng.choice(((), (1,) * len(shape))),
    }[lacks]


def _shape(dimensions: Dimensions, sizes: dict[Slot, int]) -> Shape:
    return tuple(math.prod(sizes[slot] for slot in slots) for slots in dimensions)


def _indices(reach: str, size: int) -> Fill | None:
    """None stands for anywhere along the axis."""
    last = max(size - 1, 0)
    return {"repeated": Fill("ints", (max(last - 1, 0), last)), "ends": Fill("values", (last, 0, 0, last, 0))}.get(
        reach
    )
