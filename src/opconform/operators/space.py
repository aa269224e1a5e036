"""An operator's parameter space: named axes with their choices, and the call that one choice on each axis makes."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from opconform.cases.data import input_fill
from opconform.cases.geometry import geometry, may_overlap
from opconform.cases.layouts import OFFSET, PERMUTED, Layout, layout_of
from opconform.cases.model import Arguments, Call, Fill, Grad, Shape, TensorSpec, tensors_among
from opconform.cases.names import GRADIENT, OUT, OUTPUT, member_name
from opconform.cases.vocabulary import DTYPES, LAYOUTS
from opconform.declaration.axes import SPATIAL
from opconform.declaration.calls import make_call
from opconform.declaration.dtypes import SameAs
from opconform.declaration.operator import SUM_DATA, Operator

Pick = dict[str, Any]
Axes = dict[str, Sequence[Any]]

UNBATCHED = -1
BATCHES = (2, 1, 3, UNBATCHED)
CHANNELS = (3, 1, 2, 4, 5)
SIZES = (6, 1, 2, 5, 7)

#: Beside the language's layouts: dense in another order, with a gap along one axis, and each NPU format in turn.
TENSOR_LAYOUTS = (*LAYOUTS, "permuted", "padded", "npu")
#: Layouts for all of a call's tensors at once, since fast paths ask for the same layout on each.
JOINT_LAYOUTS = ("contiguous", "channels_last", "mixed", "any", "blocked")
_FORMATS = ("nc1hwc0", "fractal_z", "nhwc", "fractal_nz", "nchw", "nd")
_VOLUME_FORMATS = ("ndc1hwc0", "fractal_z_3d", "ndhwc", "fractal_nz", "ncdhw", "nd")
#: What `out` held must not matter, not even where a kernel multiplies it by zero.
_STALE = Fill("values", (float("nan"),))
FORMAT_COUNT = len(_FORMATS)


class Space:
    """Subclasses declare their axes, with the ordinary choice first, and give `arguments`.

    An operator needs one of its own only for what its declaration cannot say, such as the windows that real models use.
    """

    #: Whether it follows from a declaration alone, so that some of its rows may not fit together.
    is_derived = False
    #: Whether the operator is another one's older or vendor name, which gets fewer rows.
    is_alias = False
    #: Whether `standard` takes only its `aimed` rows, also for its twin. `full` has the other groups too.
    is_aimed_only = False
    #: One-byte dtypes that have specialised kernels.
    byte_dtypes: Sequence[str] = ()
    #: Channel counts that choose a specialised kernel: colours, whole blocks, and whole vectors with a part of a block.
    layer_channels: Sequence[Pick] = ({"channels": 3}, {"channels": 32}, {"channels": 40})
    #: The data for those kernels.
    layer_data: Sequence[str] = ("signed",)
    #: Sizes that make each tensor other than the input large enough for a kernel to cache what it derives from it.
    large_weights: Sequence[Pick] = ()
    #: Configurations, from narrow windows to wide ones, for which a kernel might carry state along a row.
    windows: Sequence[Pick] = ({},)
    #: A value beside which even a float64 running sum loses the others, unless the operator's own sums would overflow.
    spike = "vast spike"
    #: Rare integer dtypes that `standard` still takes through each layout.
    lane_dtypes: Sequence[str] = ()

    def __init__(self, operator: Operator, rank: int, variant: str = "") -> None:
        """`rank` is the number of windowed axes."""
        self.operator, self.op, self.rank = operator, operator.name, rank
        self.name = f"{self.op} {variant} {rank}"
        self.spatial = SPATIAL[len(SPATIAL) - rank :]
        #: The tensor parameters. The first is the input.
        self.tensors = tuple(operator.tensor_params)
        declared = operator.dtypes_of(operator.main_variable)
        self.dtypes, self.rare_dtypes, self.optional_dtypes = declared.usual, declared.rare, declared.optional
        self.data: Sequence[str] = operator.data
        #: For an operator without an image: the extents along which a result gathers many inputs, and sizes of models.
        self.reduced: Sequence[str] = ()
        self.usual: Axes = {}
        #: Arguments and modes.
        self.options: Axes = {}
        #: Sizes, each of which is also taken to the block and launch limits.
        self.extents: Axes = {"batch": BATCHES, "channels": CHANNELS, **dict.fromkeys(self.spatial, SIZES)}
        #: Options that are also sizes.
        self.sized_options: Sequence[str] = ()
        #: Those of them that the CPU is too slow to take to the launch limits in every combination.
        self.slow_sizes: Sequence[str] = ()
        #: Which of how many modes this is, of one operator at one rank. Modes share out the sizes under a limit.
        self.turn, self.modes = 0, 1
        #: Options that are left out of the triples, since other ranks try much the same.
        self.unclustered: Sequence[str] = ()
        #: Options as real models set them, where kernels have their fast paths.
        self.presets: Sequence[Pick] = ({},)
        #: Further ones, which only the rows for specialised kernels take. They may have values beyond the declared.
        self.rarer_presets: Sequence[Pick] = ()
        #: Choices under which every option changes the result.
        self.sensitive: Pick = {}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        """The operator's arguments, with a shape for each tensor and a list of shapes for a tuple of them.

        A `TensorSpec` or a number in the place of a shape is taken as it is. A choice that does not fit the others is
        adjusted.
        """
        raise NotImplementedError

    def aimed(self, rng: random.Random) -> Iterable[Pick | list[Pick]]:
        """Further rows of `standard`, aimed at this operator's kernels. What they leave out is ordinary.

        A list is the calls of one case, and a row's "repeat" counts its runs.
        """
        return ()

    def for_twin(self, twin: Operator) -> Space:
        """The same space, for the operator's twin that works in place."""
        space = copy.copy(self)
        space.operator, space.op, space.name, space.is_alias = twin, twin.name, f"{self.name} in place", True
        return space

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        data, dtype = pick["data"], pick["dtype"]
        if name == self.tensors[0]:
            return input_fill(data, dtype, copies=self.data is not SUM_DATA)
        if name == GRADIENT and data == self.spike:
            return input_fill(data, dtype, copies=False)
        return self.companion_fill(data)

    @staticmethod
    def companion_fill(data: str) -> Fill | None:
        """For a weight or an incoming gradient, beside an input with this kind of data."""
        fills = {"whole": Fill("ints", (-2, 2)), "ties": Fill("ints", (1, 3)), "positive": Fill("uniform", (0, 1))}
        return fills.get(data)

    def dtype_of(self, name: str, pick: Pick) -> str:
        variable = self.operator.variable_of(name)
        declared = self.operator.dtypes.get(variable)
        if isinstance(declared, SameAs):
            choices = declared.choices(pick.get(f"{declared.variable} dtype") or pick["dtype"])
            return choices[-1] if pick.get("mixed dtypes") else choices[0]
        return variable if declared is None else pick.get(f"{variable} dtype") or pick["dtype"]

    def shape(self, pick: Pick, sizes: Sequence[int], channels: int | None = None) -> Shape:
        batch = () if pick["batch"] == UNBATCHED else (pick["batch"],)
        return (*batch, pick["channels"] if channels is None else channels, *sizes)

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        """`pick` has a choice for each axis, `layouts` or one layout for each tensor, and a `salt` for the rest.

        It may also ask for "mixed dtypes", and for `out=` with an "out layout".
        """
        rng, operator = random.Random(pick["salt"]), self.operator
        args = self.arguments(pick, rng)
        layouts = self._layouts(pick, rng)
        written = {operator.destination(args), *(each.updates for each in operator.results.values())}
        for name in self.tensors:
            shapes, layout = args.get(name), layouts[name]
            if isinstance(shapes, list):
                members = enumerate(zip(shapes, [layout, *(rng.choice((layout, "contiguous")) for _ in shapes)]))
                args[name] = tuple(self._tensor(member_name(name, at), *each, pick, args) for at, each in members)
            elif isinstance(shapes, tuple):
                tensor = self._tensor(name, shapes, layout, pick, args)
                args[name] = _writable(tensor) if name in written else tensor
        if pick.get("out layout"):
            dtype, shape, *_ = operator.result_specs(operator.bind((), args))[OUTPUT]
            layout, strides = self.laid_out(shape or (), pick["out layout"], pick, OUT)
            stale = _STALE if DTYPES[dtype].has_gradient and pick.get("stale out", pick["salt"] % 2) else None
            args[OUT] = _writable(TensorSpec(dtype, shape or (), layout, stale, strides))
        elif pick["pass"] != "forward" and DTYPES[pick["dtype"]].has_gradient:
            return make_call(self.op, args, grad=self._grad(args, layouts, pick, rng), repeat=repeat)
        return make_call(self.op, args, repeat=repeat)

    def _tensor(self, name: str, shape: Shape, layout: str, pick: Pick, args: Arguments) -> TensorSpec:
        layout, strides = self.laid_out(shape, layout, pick, name)
        return TensorSpec(self.dtype_of(name, pick), shape, layout, self.fill(name, pick, args), strides)

    def _grad(self, args: Arguments, layouts: dict[str, str], pick: Pick, rng: random.Random) -> Grad | None:
        bound = self.operator.bind((), args)
        results, tensors = self.operator.result_specs(bound), tensors_among(bound)
        present = self.operator.differentiable(tensors, results)
        output = next((each for each in results.values() if each.differentiable), None)
        if output is None or not present:
            return None
        layout, strides = self.laid_out(output.shape or (), layouts[GRADIENT], pick, GRADIENT)
        wrt = (rng.choice(present),) if pick["pass"] == "one gradient" else None
        grad = Grad(layout, self.fill(GRADIENT, pick, args), strides, wrt)
        if pick["pass"] != "second derivative":
            return grad
        first = tensors[present[0]]
        return replace(grad, second=Grad(first.layout, None, first.strides) if rng.random() < 0.7 else Grad())

    def _layouts(self, pick: Pick, rng: random.Random) -> dict[str, str]:
        names, joint = (*self.tensors, GRADIENT), pick.get("layouts") or ""
        if not joint:
            return {name: pick[f"{name} layout"] for name in names}
        if joint == "any":
            return {name: rng.choice(TENSOR_LAYOUTS) for name in names}
        if joint == "mixed":
            odd = rng.choice([self.tensors[0], *names[:2], GRADIENT])
            usual, other = rng.sample(["contiguous", "channels_last"], 2)
            return {name: other if name == odd else usual for name in names}
        return dict.fromkeys(names, joint)

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """A case line's layout and strides, for one of `TENSOR_LAYOUTS` or "reordered", perhaps with an offset."""
        base, _, offset = layout.partition(".")
        if base == "reordered":
            order = random.Random(f"{pick['salt']} {name}").sample(range(len(shape)), len(shape))
            order = order if order != sorted(order) else order[::-1]
            return str(Layout(PERMUTED, tuple(order), offset == OFFSET)), None
        base, strides = _laid_out(shape, base, pick, name)
        return str(layout_of(base)._replace(offset=True)) if offset else base, strides


def _writable(tensor: TensorSpec) -> TensorSpec:
    if may_overlap(tensor.shape, geometry(tensor.shape, tensor.layout, tensor.strides).strides):
        return replace(tensor, layout="strided", strides=None)
    return tensor


def _laid_out(shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
    """A layout that the rank does not allow gives way to the nearest that it does."""
    rank = len(shape)
    if layout in ("npu", "blocked"):
        turn = int(pick.get(f"{name} turn", int(pick["salt"]))) if layout == "npu" else int(name == "weight")
        formats = _VOLUME_FORMATS if rank == 5 else _FORMATS
        return formats[turn % len(formats)] if rank <= 5 else "nd", None
    if layout == "permuted" and rank > 1:
        order = random.Random(pick["salt"]).sample(range(rank), rank)
        dense = geometry(tuple(shape[axis] for axis in order), "contiguous").strides
        return "strides", tuple(dense[order.index(axis)] for axis in range(rank))
    if layout == "unsqueezed" and rank > 2 and shape[0] == 1:
        return "strides", (shape[1], *geometry(shape, "channels_last").strides[1:])
    if layout == "unsqueezed":
        return "contiguous", None
    if layout == "padded" and rank > 1:
        roomy = 1 + pick["salt"] % (rank - 1)
        return "strides", geometry(tuple(n + (axis == roomy) for axis, n in enumerate(shape)), "contiguous").strides
    if rank < LAYOUTS.get(layout, 2):
        return "contiguous" if layout == "channels_last" or rank == 0 else "strided", None
    return layout, None


def matrix_friendly(size: int, out: int) -> int:
    """An output size for which a kernel can still hold the weights along an axis as one dense matrix."""
    return out if size * out <= 2**25 else 2**25 // size - 2


def along(choice: Any, rank: int, values: Sequence[int], rng: random.Random) -> list[int]:
    """A choice for each axis. "uneven" gives neighbouring axes different ones of `values`; a tuple names the last."""
    if isinstance(choice, tuple):
        return list(choice[-rank:])
    if choice != "uneven":
        return [choice] * rank
    mixed = rng.sample(list(values), len(values))
    return [mixed[axis % len(mixed)] for axis in range(rank)]


def window_input(size: int, kernel: int, stride: int, padding: int, dilation: int, pick: Pick) -> int:
    """An input size that holds a window. Under `measure="output"`, `size` is the number of windows."""
    span = dilation * (kernel - 1) + 1
    if pick.get("measure") == "output":
        return max((size - 1) * stride + span - 2 * padding + pick["salt"] % stride, 1)
    return size if size + 2 * padding >= span else span - 2 * padding + size - 1
