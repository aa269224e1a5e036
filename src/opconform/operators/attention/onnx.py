"""Attention in ONNX."""

from __future__ import annotations

from opconform.cases.model import Call
from opconform.operators.attention.spec import ATTENTION, KEY, MASK, QUERY, VALUE, scale_of
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import is_float32, mapping, output_shape

_FIRST_OPSET = 23


@mapping(ATTENTION.name)
def attention(graph: Graph, call: Call) -> list[str]:
    shape, args = output_shape(call), call.args
    query, key, value = (args[name].shape for name in (QUERY, KEY, VALUE))
    if not len(query) == len(key) == len(value) <= 4 or key[:-2] != value[:-2] or query[:-3] != key[:-3]:
        raise NotImplementedError("ONNX's Attention takes one batch of heads, and does not broadcast it")
    if query[:-1] != shape[:-1]:
        raise NotImplementedError("ONNX's Attention does not broadcast the query")
    if args["scale"] is not None and args["scale"] <= 0:
        raise NotImplementedError("ONNX's Attention takes the root of its scale")
    if call.dtype == "f64" and not is_float32(scale_of(args) ** 0.5):
        raise NotImplementedError("ONNX keeps the scale's root in float32, which changes a float64 result")
    graph.opset, inputs = _FIRST_OPSET, [QUERY, KEY, VALUE]
    if added := list(range(4 - len(shape))):
        axes = graph.constant("outer_axes", added)
        inputs = [graph.node("Unsqueeze", name, axes) for name in inputs]
    if (mask := args[MASK]) is not None:
        if mask.dtype not in ("bool", call.dtype):
            raise NotImplementedError("ONNX's Attention adds a mask in the dtype of the query")
        scores = (query[-2], key[-2])  # a runtime may take a shorter mask for one that hides the other keys
        is_whole = mask.shape[-2:] == scores
        inputs.append(MASK if is_whole else graph.node("Expand", MASK, graph.constant("scores", scores)))
    scale = None if args["scale"] is None else float(args["scale"])
    output = graph.node("Attention", *inputs, is_causal=args["is_causal"], scale=scale)
    return [graph.node("Squeeze", output, axes) if added else output]
