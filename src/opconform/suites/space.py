"""An operator's parameter space: named axes with their choices, and the call that one choice on each axis makes."""

from __future__ import annotations

import random
from collections.abc import Sequence
from functools import cache
from typing import Any

from opconform.cases.geometry import geometry
from opconform.cases.model import GRADIENT, Arguments, Call, Fill, Grad, Shape, TensorSpec
from opconform.cases.vocabulary import DTYPES, FLOATS, LAYOUTS
from opconform.specs import get_spec, make_call

Pick = dict[str, Any]
Axes = dict[str, Sequence[Any]]

UNBATCHED = -1
BATCHES = (2, 1, 3, UNBATCHED)
CHANNELS = (3, 1, 2, 4, 5)
SIZES = (6, 1, 2, 5, 7)
SPATIAL_NAMES = ("depth", "height", "width")

#: Beside the language's layouts: dense in another order, with a gap along one axis, and each NPU format in turn.
TENSOR_LAYOUTS = (*LAYOUTS, "permuted", "padded", "npu")
#: Layouts for all of a call's tensors at once, since fast paths ask for the same layout on each.
JOINT_LAYOUTS = ("contiguous", "channels_last", "mixed", "any", "blocked")
_FORMATS = ("nc1hwc0", "fractal_z", "nhwc", "fractal_nz", "nchw", "nd")
_VOLUME_FORMATS = ("ndc1hwc0", "fractal_z_3d", "ndhwc", "fractal_nz", "ncdhw", "nd")
FORMAT_COUNT = len(_FORMATS)

SUM_DATA = ("signed", "whole", "positive", "negative", "offset", "large", "small", "special")
COPY_DATA = ("signed", "large", "small", "special")


class Space:
    """Subclasses declare their axes, with the ordinary choice first, and give `arguments`."""

    dtypes: Sequence[str] = FLOATS
    #: Dtypes that the CPU has and accelerators do not, which only `full` tries.
    rare_dtypes: Sequence[str] = ()
    data: Sequence[str] = SUM_DATA
    #: The tensor arguments. The first is the input.
    tensors: Sequence[str] = ("input",)
    #: Whether the operator is another one's older or vendor name, which gets fewer rows.
    is_alias = False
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

    def __init__(self, op: str, rank: int, variant: str = "") -> None:
        self.op, self.rank = op, rank
        self.name = f"{op} {variant} {rank}"
        self.spec = get_spec(op)
        self.spatial = SPATIAL_NAMES[-rank:]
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
        """The operator's arguments, with a shape for each tensor. A choice that does not fit the others is adjusted."""
        raise NotImplementedError

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        data, dtype = pick["data"], pick["dtype"]
        if name == self.tensors[0]:
            return input_fill(data, dtype, copies=self.data is not SUM_DATA)
        if name == GRADIENT and data == self.spike:
            return input_fill(data, dtype, copies=False)
        return {"whole": Fill("ints", (-2, 2)), "ties": Fill("ints", (1, 3)), "positive": Fill("uniform", (0, 1))}.get(
            data
        )

    def shape(self, pick: Pick, sizes: Sequence[int], channels: int | None = None) -> Shape:
        batch = () if pick["batch"] == UNBATCHED else (pick["batch"],)
        return (*batch, pick["channels"] if channels is None else channels, *sizes)

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        """`pick` has a choice for each axis, `layouts` or one layout for each tensor, and a `salt` for the rest."""
        rng = random.Random(pick["salt"])
        args, dtype = self.arguments(pick, rng), pick["dtype"]
        layouts = self._layouts(pick, rng)
        for name in self.tensors:
            if args.get(name) is not None:
                layout, strides = _laid_out(args[name], layouts[name], pick, name)
                args[name] = TensorSpec(dtype, args[name], layout, self.fill(name, pick, args), strides)
        grad = None
        if pick["pass"] != "forward" and DTYPES[dtype].is_float:
            shape = self.spec.output_shape(self.spec.bind((), args)) or ()
            layout, strides = _laid_out(shape, layouts[GRADIENT], pick, GRADIENT)
            present = [name for name in self.tensors if args.get(name) is not None]
            wrt = (rng.choice(present),) if pick["pass"] == "one gradient" else None
            grad = Grad(layout, self.fill(GRADIENT, pick, args), strides, wrt)
        return make_call(self.op, args, grad=grad, repeat=repeat)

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


@cache
def input_fill(data: str, dtype: str, *, copies: bool) -> Fill | None:
    """`copies` says that the operator does no arithmetic, so that its data may reach the ends of the range."""
    info = DTYPES[dtype]
    if not info.is_float:
        low, high = int(info.lowest), int(info.highest)
        ranges = {"ties": (0, 2), "negative": (low, min(-1, high) if low else 9), "lowest": (low, low + 1)}
        ranges |= {"large": (high - 9, high)} if copies else {"whole": (0, 9)}
        if not copies and dtype == "i64":  # far past 32 bits, with sums that a double still holds
            ranges["whole range"] = (-(2**40), 2**40)
        default = None if copies or dtype == "u8" else (max(low, -9), 9)
        return (bounds := ranges.get(data, default)) and Fill("ints", bounds)
    top = 6e4 if dtype == "f16" else 3e38 if copies else 1e9
    top = 1e300 if dtype == "f64" and copies else top
    small = 1e-4 if dtype == "f16" else 1e-12
    return {
        "whole": Fill("ints", (-3, 3)),
        "ties": Fill("ints", (0, 1)),
        "positive": Fill("uniform", (0, 1)),
        "negative": Fill("uniform", (-2, -0.5)),
        "offset": Fill("normal", {"f16": (100, 1), "bf16": (30, 1)}.get(dtype, (1000, 0.5))),
        "large": Fill("uniform", (-top / 2, top)),
        "lowest": Fill("uniform", (-top, -top / 2)),
        "small": Fill("uniform", (-small, small)),
        "near eps": Fill("normal", (0, 0.003)),
        "constant": Fill("values", (3.3,)),
        "minus infinity": Fill("values", (*[float("-inf")] * 10, -1)),
        "special": Fill("special"),
        "huge spike": Fill("spikes", (6e4 if dtype == "f16" else 1e15 if dtype == "f64" else 1e9,)),
        "vast spike": Fill("spikes", (6e4 if dtype == "f16" else 1e30,)),
        "nan spike": Fill("spikes", (float("nan"),)),
        "infinite spike": Fill("spikes", (float("inf"),)),
    }.get(data)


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
