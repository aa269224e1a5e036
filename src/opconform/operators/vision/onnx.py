"""Resizing, sampling grids and pixel shuffles in ONNX."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opconform.cases.model import Arguments, Call, Shape
from opconform.declaration.readers import per_axis
from opconform.declaration.registry import get_operator
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import batched, is_float32, mapping, onnx_mode, output_shape
from opconform.operators.pool.onnx import adaptive_windows
from opconform.operators.vision.resize_spec import Resize

FILTERS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
GRID_PADDINGS = {name: name for name in ("zeros", "border", "reflection")}


@mapping("interpolate", "upsample", "upsample_nearest", "upsample_bilinear")
def resize(graph: Graph, call: Call) -> list[str]:
    spec = get_operator(call.op)
    assert isinstance(spec, Resize)
    args = spec.as_interpolate(call.args)
    mode, rank = args["mode"], len(output_shape(call)) - 2
    if mode == "area":
        return adaptive_windows(graph, rank, is_max=False)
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
            raise NotImplementedError("ONNX has no coordinates like torch's for antialias with align_corners")
        attributes |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5 if mode == "bicubic" else None}
    scales = _scales(args, output_shape(call))
    target = (
        [graph.constant("scales", scales, "f32")] if scales else ['""', graph.constant("sizes", output_shape(call))]
    )
    return [
        graph.node("Resize", "input", '""', *target, mode=onnx_mode(FILTERS, mode.removesuffix("-exact")), **attributes)
    ]


def _scales(args: Arguments, output: Shape) -> Sequence[float] | None:
    """None where the sizes decide the coordinates, or say the same as the scale factors do."""
    if args["size"] is not None or args["recompute_scale_factor"] or args["align_corners"]:
        return None
    factors = (1, 1, *per_axis(args["scale_factor"], len(output) - 2))
    axes = list(zip(args["input"].shape, factors, output))
    if all(map(is_float32, factors)):
        return factors
    if all(math.isclose(size * factor, out, rel_tol=1e-15) for size, factor, out in axes):
        return None
    if args["input"].dtype == "f64" and not args["mode"].startswith("nearest"):
        raise NotImplementedError("ONNX keeps scale factors in float32, which changes a float64 result")
    for size, factor, out in axes:
        product = size * float(np.float32(factor))
        if not math.floor(product) == math.floor(np.float32(product)) == out:
            raise NotImplementedError("ONNX keeps scale factors in float32, which changes this output's size")
    return factors


@mapping("grid_sample")
def grid_sample(graph: Graph, call: Call) -> list[str]:
    args = call.args
    modes = {"mode": onnx_mode(FILTERS, args["mode"]), "padding_mode": onnx_mode(GRID_PADDINGS, args["padding_mode"])}
    return [graph.node("GridSample", "input", "grid", **modes, align_corners=bool(args["align_corners"]))]


@mapping("affine_grid")
def affine_grid(graph: Graph, call: Call) -> list[str]:
    args = call.args
    size = graph.constant("size", args["size"])
    return [graph.node("AffineGrid", "theta", size, align_corners=bool(args["align_corners"]))]


def _reshape(graph: Graph, x: str, name: str, shape: Shape) -> str:
    return graph.node("Reshape", x, graph.constant(name, shape), allowzero=1 if 0 in shape else None)


@mapping("pixel_shuffle")
def pixel_shuffle(graph: Graph, call: Call) -> list[str]:
    shape, factor = call.input.shape, call.args["upscale_factor"]
    if len(shape) == 4:
        return [graph.node("DepthToSpace", "input", blocksize=factor, mode="CRD")]
    images = _reshape(graph, "input", "images", (math.prod(shape[:-3]), *shape[-3:]))
    moved = graph.node("DepthToSpace", images, blocksize=factor, mode="CRD")
    return [_reshape(graph, moved, "shape", output_shape(call))]


@mapping("pixel_unshuffle")
def pixel_unshuffle(graph: Graph, call: Call) -> list[str]:
    """SpaceToDepth orders the channels in another way, unless each image has only one."""
    shape = call.input.shape
    planes = _reshape(graph, "input", "planes", (math.prod(shape[:-2]), 1, *shape[-2:]))
    moved = graph.node("SpaceToDepth", planes, blocksize=call.args["downscale_factor"])
    return [_reshape(graph, moved, "shape", output_shape(call))]


@mapping("fold")
def fold(graph: Graph, call: Call) -> list[str]:
    strides, pads, dilations = (per_axis(call.args[name], 2) for name in ("stride", "padding", "dilation"))
    sizes = [graph.constant(name, call.args[name]) for name in ("output_size", "kernel_size")]
    attributes = {"strides": strides, "pads": 2 * pads, "dilations": dilations}
    return batched(graph, "input", 1, lambda x: [graph.node("Col2Im", x, *sizes, **attributes)])
