"""Each operator as ONNX nodes: its own node, and around it only nodes that move data.

Arithmetic of our own would be judged as the runtime's, so what needs any is `Unsupported`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from opconform.backends.base import Unsupported
from opconform.cases.model import Arguments, Call, Shape
from opconform.cases.vocabulary import DTYPES
from opconform.runtimes.graph import Graph
from opconform.specs import get_spec
from opconform.specs.base import per_axis
from opconform.specs.conv import Conv
from opconform.specs.grid import AffineGrid, GridSample
from opconform.specs.norm import GroupNorm
from opconform.specs.pad import Pad
from opconform.specs.pool import AdaptivePool, WindowPool
from opconform.specs.resize import Resize
from opconform.specs.shuffle import Shuffle

#: The names of the output, and of any indices.
Results = list[str]

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
FILTERS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
GRID_PADDINGS = {name: name for name in ("zeros", "border", "reflection")}
DOUBLE = 11  # TensorProto's code


def model_text(call: Call) -> str:
    """The ONNX model that means what `call` means. Raises `Unsupported`, with the reason."""
    spec = get_spec(call.op)
    build = next((_BUILDERS[kind] for kind in type(spec).__mro__ if kind in _BUILDERS), None)
    if build is None:
        raise Unsupported(f"{call.op} has no ONNX mapping")
    graph = Graph(call)
    return graph.text(build(graph, spec, call.args))


def _output_shape(graph: Graph) -> Shape:
    if graph.call.output_shape is None:
        raise Unsupported("these arguments have no ONNX form")
    return graph.call.output_shape


def _named(table: dict[str, str], mode: str) -> str:
    if mode not in table:
        raise Unsupported(f"ONNX has no mode {mode!r}")
    return table[mode]


def _is_float32(number: float) -> bool:
    return float(np.float32(number)) == number


def _batched(graph: Graph, rank: int, build: Callable[[str], Results]) -> Results:
    """ONNX always has a batch axis."""
    if len(graph.call.input.shape) != rank + 1:
        return build("input")
    axis = graph.constant("batch_axis", [0])
    return [graph.node("Squeeze", result, axis) for result in build(graph.node("Unsqueeze", "input", axis))]


def _conv(graph: Graph, spec: Conv, args: Arguments) -> Results:
    rank, kernel, padding = spec.rank(args), args["weight"].shape[2:], args["padding"]
    strides, dilations = per_axis(args["stride"], rank), per_axis(args["dilation"], rank)
    if padding == "same":
        totals = [dilation * (taps - 1) for dilation, taps in zip(dilations, kernel)]
        pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
    elif isinstance(padding, str) and padding != "valid":
        raise Unsupported(f"ONNX has no padding {padding!r}")
    else:
        pads = 2 * per_axis(0 if padding == "valid" else padding, rank)
    attributes = {"strides": strides, "pads": pads, "dilations": dilations, "group": args["groups"]}
    if spec.transposed:
        attributes["output_padding"] = per_axis(args["output_padding"], rank)
    op, parameters = "ConvTranspose" if spec.transposed else "Conv", list(graph.call.tensors)[1:]
    return _batched(graph, rank, lambda x: [graph.node(op, x, *parameters, **attributes)])


def _pool(graph: Graph, rank: int, is_max: bool, **attributes: object) -> Results:
    def build(x: str) -> Results:
        if not graph.call.args.get("return_indices"):
            return [graph.node("MaxPool" if is_max else "AveragePool", x, **attributes)]
        values, indices = graph.multiple(2, "MaxPool", x, **attributes)
        # ONNX counts through the whole tensor, torch within each plane.
        plane = graph.constant("plane", [math.prod(graph.call.input.shape[-rank:])], scalar=True)
        return [values, graph.node("Mod", indices, plane)]

    return _batched(graph, rank, build)


def _window_pool(graph: Graph, spec: WindowPool, args: Arguments) -> Results:
    if args.get("divisor_override") is not None:
        raise Unsupported("ONNX has no divisor_override")
    kernel, strides, pads, dilations = zip(*spec.windows(args))
    # Without padding, torch never counts what a ceil-mode window overhangs. ONNX is sure to agree only with 0 here.
    own = {"dilations": dilations} if spec.is_max else {"count_include_pad": args["count_include_pad"] and any(pads)}
    windows = {"kernel_shape": kernel, "strides": strides, "pads": 2 * pads, "ceil_mode": args["ceil_mode"]}
    return _pool(graph, spec.rank, spec.is_max, **windows, **own)


def _even_windows(size: int, count: int) -> tuple[int, int]:
    """The kernel and stride that give an adaptive pool's windows along one axis."""
    if size and count and size % count == 0:
        return size // count, size // count
    if 0 < count < size:
        kernel, stride = -(-size // count), size // count
        windows = ((i * size // count, -(-(i + 1) * size // count)) for i in range(count))
        if all(window == (i * stride, i * stride + kernel) for i, window in enumerate(windows)):
            return kernel, stride
    raise Unsupported("ONNX has no adaptive pooling, and these windows are not evenly spaced")


def _adaptive(graph: Graph, rank: int, is_max: bool) -> Results:
    sizes, counts = graph.call.input.shape[-rank:], _output_shape(graph)[-rank:]
    kernel, strides = zip(*map(_even_windows, sizes, counts))
    if set(counts) == {1} and not graph.call.args.get("return_indices"):
        return _batched(graph, rank, lambda x: [graph.node("GlobalMaxPool" if is_max else "GlobalAveragePool", x)])
    return _pool(graph, rank, is_max, kernel_shape=kernel, strides=strides)


def _adaptive_pool(graph: Graph, spec: AdaptivePool, args: Arguments) -> Results:
    return _adaptive(graph, spec.rank, spec.is_max)


def _pad(graph: Graph, spec: Pad, args: Arguments) -> Results:
    mode, dtype, shape = _named(PAD_MODES, args.get("mode", "constant")), args["input"].dtype, args["input"].shape
    if not shape:
        raise Unsupported("ONNX cannot pad a tensor without axes")
    amounts = [*args["pad"], *[0] * (2 * len(shape) - len(args["pad"]))]
    pads = [*amounts[::2][::-1], *amounts[1::2][::-1]]
    if mode == "constant":
        one = torch.empty(1, dtype=getattr(torch, DTYPES[dtype].torch_name))
        fill = torch.constant_pad_nd(one, (1, 0), 0 if args["value"] is None else args["value"])[0]
        value = graph.constant("value", [fill.item()], dtype, scalar=True)
        return [graph.node("Pad", "input", graph.constant("pads", pads), value)]

    def grow(x: str) -> str:
        return graph.node("Pad", x, graph.constant("pads", [max(amount, 0) for amount in pads]), mode=mode)

    def crop(x: str) -> str:
        starts = graph.constant("starts", [max(-amount, 0) for amount in pads[: len(shape)]])
        ends = graph.constant("ends", [amount if amount < 0 else 2**31 - 1 for amount in pads[len(shape) :]])
        return graph.node("Slice", x, starts, ends)

    if min(pads) >= 0:
        return [grow("input")]
    # ONNX leaves the order open. torch wraps what the crop leaves, but reflects and replicates the whole input.
    return [grow(crop("input")) if mode == "wrap" else crop(grow("input"))]


def _group_norm(graph: Graph, spec: GroupNorm, args: Arguments) -> Results:
    dtype, channels, eps = args["input"].dtype, args["input"].shape[1], float(args["eps"])
    if dtype == "f64" and not _is_float32(eps):
        raise Unsupported("ONNX keeps epsilon in float32, which changes a float64 result")
    weight = "weight" if args["weight"] else graph.constant("ones", [1] * channels, dtype)
    bias = "bias" if args["bias"] else graph.constant("zeros", [0] * channels, dtype)
    attributes = {"num_groups": args["num_groups"], "epsilon": eps, "stash_type": DOUBLE if dtype == "f64" else None}
    return [graph.node("GroupNormalization", "input", weight, bias, **attributes)]


def _resize(graph: Graph, spec: Resize, args: Arguments) -> Results:
    args = spec.as_interpolate(args)
    mode, rank = args["mode"], len(_output_shape(graph)) - 2
    if mode == "area":
        return _adaptive(graph, rank, is_max=False)
    attributes: dict[str, object]
    if mode == "nearest":
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif mode == "nearest-exact":
        attributes = {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}
    else:
        # Not pytorch_half_pixel: torch takes the centre for an output of one pixel too.
        attributes = {"coordinate_transformation_mode": "align_corners" if args["align_corners"] else "half_pixel"}
    if args["antialias"]:
        if args["align_corners"]:
            raise Unsupported("ONNX has no coordinates like torch's for antialias with align_corners")
        attributes |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5 if mode == "bicubic" else None}
    scales = _scales(args, _output_shape(graph))
    target = (
        [graph.constant("scales", scales, "f32")] if scales else ['""', graph.constant("sizes", _output_shape(graph))]
    )
    return [
        graph.node("Resize", "input", '""', *target, mode=_named(FILTERS, mode.removesuffix("-exact")), **attributes)
    ]


def _scales(args: Arguments, output: Shape) -> Sequence[float] | None:
    """None where the sizes decide the coordinates, or say the same as the scale factors do."""
    if args["size"] is not None or args["recompute_scale_factor"] or args["align_corners"]:
        return None
    factors = (1, 1, *per_axis(args["scale_factor"], len(output) - 2))
    axes = list(zip(args["input"].shape, factors, output))
    if all(map(_is_float32, factors)):
        return factors
    if all(math.isclose(size * factor, out, rel_tol=1e-15) for size, factor, out in axes):
        return None
    if args["input"].dtype == "f64" and not args["mode"].startswith("nearest"):
        raise Unsupported("ONNX keeps scale factors in float32, which changes a float64 result")
    for size, factor, out in axes:
        product = size * float(np.float32(factor))
        if not math.floor(product) == math.floor(np.float32(product)) == out:
            raise Unsupported("ONNX keeps scale factors in float32, which changes this output's size")
    return factors


def _grid_sample(graph: Graph, spec: GridSample, args: Arguments) -> Results:
    modes = {"mode": _named(FILTERS, args["mode"]), "padding_mode": _named(GRID_PADDINGS, args["padding_mode"])}
    return [graph.node("GridSample", "input", "grid", **modes, align_corners=bool(args["align_corners"]))]


def _affine_grid(graph: Graph, spec: AffineGrid, args: Arguments) -> Results:
    size = graph.constant("size", args["size"])
    return [graph.node("AffineGrid", "theta", size, align_corners=bool(args["align_corners"]))]


def _shuffle(graph: Graph, spec: Shuffle, args: Arguments) -> Results:
    def reshape(x: str, name: str, shape: Shape) -> str:
        return graph.node("Reshape", x, graph.constant(name, shape), allowzero=1 if 0 in shape else None)

    shape, factor = args["input"].shape, args[spec.factor]
    if spec.name == "pixel_unshuffle":
        # SpaceToDepth orders channels otherwise, unless each image has only one.
        planes = reshape("input", "planes", (math.prod(shape[:-2]), 1, *shape[-2:]))
        moved = graph.node("SpaceToDepth", planes, blocksize=factor)
    elif len(shape) == 4:
        return [graph.node("DepthToSpace", "input", blocksize=factor, mode="CRD")]
    else:
        images = reshape("input", "images", (math.prod(shape[:-3]), *shape[-3:]))
        moved = graph.node("DepthToSpace", images, blocksize=factor, mode="CRD")
    return [reshape(moved, "shape", _output_shape(graph))]


_BUILDERS: dict[type, Callable[..., Results]] = {
    Conv: _conv,
    WindowPool: _window_pool,
    AdaptivePool: _adaptive_pool,
    Pad: _pad,
    GroupNorm: _group_norm,
    Resize: _resize,
    GridSample: _grid_sample,
    AffineGrid: _affine_grid,
    Shuffle: _shuffle,
}
