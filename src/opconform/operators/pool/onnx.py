"""Pooling in ONNX."""

from __future__ import annotations

import math

from opconform.cases.model import Call
from opconform.declaration.readers import per_axis
from opconform.declaration.registry import get_operator
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import batched, mapping, output_shape
from opconform.operators.pool.lp_spec import LpPool
from opconform.operators.pool.spec import WindowPool
from opconform.operators.pool.unpool_spec import MaxUnpool


def _pool(graph: Graph, rank: int, is_max: bool, **attributes: object) -> list[str]:
    def build(x: str) -> list[str]:
        if not graph.call.args.get("return_indices"):
            return [graph.node("MaxPool" if is_max else "AveragePool", x, **attributes)]
        values, indices = graph.typed_node([graph.call.input.dtype, "i64"], "MaxPool", x, **attributes)
        # ONNX counts through the whole tensor, torch within each plane.
        plane = graph.constant("plane", [math.prod(graph.call.input.shape[-rank:])], scalar=True)
        return [values, graph.node("Mod", indices, plane)]

    return batched(graph, "input", rank, build)


@mapping("avg_pool[123]d", "max_pool[123]d")
def window_pool(graph: Graph, call: Call) -> list[str]:
    spec, args = get_operator(call.op), call.args
    assert isinstance(spec, WindowPool)
    if args.get("divisor_override") is not None:
        raise NotImplementedError("ONNX has no divisor_override")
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
    raise NotImplementedError("ONNX has no adaptive pooling, and these windows are not evenly spaced")


def adaptive_windows(graph: Graph, rank: int, is_max: bool) -> list[str]:
    """Pools the input to the output's shape, where evenly spaced windows do that."""
    sizes, counts = graph.call.input.shape[-rank:], output_shape(graph.call)[-rank:]
    kernel, strides = zip(*map(_even_windows, sizes, counts))
    if set(counts) == {1} and not graph.call.args.get("return_indices"):
        op = "GlobalMaxPool" if is_max else "GlobalAveragePool"
        return batched(graph, "input", rank, lambda x: [graph.node(op, x)])
    return _pool(graph, rank, is_max, kernel_shape=kernel, strides=strides)


@mapping("adaptive_avg_pool[123]d", "adaptive_max_pool[123]d")
def adaptive_pool(graph: Graph, call: Call) -> list[str]:
    return adaptive_windows(graph, rank=int(call.op[-2]), is_max="max" in call.op)


@mapping("lp_pool[123]d")
def lp_pool(graph: Graph, call: Call) -> list[str]:
    spec, power, fill = get_operator(call.op), call.args["norm_type"], call.input.fill
    assert isinstance(spec, LpPool)
    if not isinstance(power, int) or power < 1:
        raise NotImplementedError("ONNX's LpPool takes only whole powers from 1")
    if power % 2 and not (fill and fill.kind in ("uniform", "ints", "values") and min(fill.args) >= 0):
        raise NotImplementedError("ONNX's LpPool takes absolute values, and torch keeps the sign of an odd power")
    if output_shape(call) != spec.output_shape(call.args | {"ceil_mode": False}):
        raise NotImplementedError("ONNX's LpPool does not scale a window that overhangs, as torch does")
    kernel, strides = zip(*spec.windows(call.args))
    return batched(
        graph, "input", spec.rank, lambda x: [graph.node("LpPool", x, kernel_shape=kernel, strides=strides, p=power)]
    )


@mapping("max_unpool[123]d")
def max_unpool(graph: Graph, call: Call) -> list[str]:
    spec, shape, args = get_operator(call.op), output_shape(call), call.args
    assert isinstance(spec, MaxUnpool)
    rank, plane = spec.rank, math.prod(shape[-spec.rank :])
    # ONNX's own output_shape only pads the default output, so another size takes another kernel.
    sizes = zip(per_axis(args["kernel_size"], rank), shape[-rank:], spec.default_sizes(args))
    kernel, pads = [taps + size - usual for taps, size, usual in sizes], per_axis(args["padding"], rank)
    if not plane or any(taps <= pad for taps, pad in zip(kernel, pads)):
        raise NotImplementedError("no windows give ONNX's MaxUnpool this output size")
    # ONNX counts through the whole tensor, torch within each plane.
    limits = {"first": 0, "end": math.prod(shape), "plane": plane}
    starts = graph.node("Range", *(graph.constant(name, [each], scalar=True) for name, each in limits.items()))
    planes = graph.constant("planes", [*[1] * (rank + 2 - len(shape)), *shape[:-rank], *[1] * rank])
    indices = graph.node("Add", "indices", graph.node("Reshape", starts, planes, allowzero=1))
    windows = {"kernel_shape": kernel, "strides": per_axis(args["stride"] or args["kernel_size"], rank)}
    return batched(graph, "input", rank, lambda x: [graph.node("MaxUnpool", x, indices, pads=2 * pads, **windows)])
