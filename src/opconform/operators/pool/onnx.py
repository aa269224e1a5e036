"""Pooling in ONNX."""

from __future__ import annotations

import math

from opconform.cases.model import Call
from opconform.declaration.registry import get_operator
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import batched, mapping, output_shape
from opconform.operators.pool.spec import WindowPool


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
