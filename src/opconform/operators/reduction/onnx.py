"""Reductions, scans and sorts in ONNX."""

from __future__ import annotations

from typing import cast

from opconform.cases.model import Call
from opconform.cases.names import OUTPUT
from opconform.declaration.readers import per_axis
from opconform.declaration.registry import get_operator
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import mapping, output_shape
from opconform.operators.reduction.along import Along

INT64 = 7  # TensorProto's code
_NODES = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "amax": "ReduceMax",
    "amin": "ReduceMin",
    "any": "ReduceMax",
    "all": "ReduceMin",
    "logsumexp": "ReduceLogSumExp",
}
_NORMS = {1: "ReduceL1", 2: "ReduceL2"}


def _input(graph: Graph, call: Call) -> str:
    """In the result's dtype. The one conversion that is made is torch's promotion of integers, which is exact."""
    output_shape(call)
    dtype = call.results[OUTPUT].dtype
    if dtype == call.dtype:
        return "input"
    if dtype != "i64" or call.input.is_float:
        raise NotImplementedError("ONNX reduces in the input's dtype")
    return graph.typed_node(["i64"], "Cast", "input", to=INT64)[0]


def _axis(call: Call) -> int:
    output_shape(call)
    if not call.input.shape:
        raise NotImplementedError("ONNX has no axis in a 0-d tensor")
    return call.args["dim"]


@mapping(*_NODES, "vector_norm")
def reduce(graph: Graph, call: Call) -> list[str]:
    x, dim = _input(graph, call), call.args["dim"]
    node = _NORMS.get(call.args["ord"]) if call.op == "vector_norm" else _NODES[call.op]
    if node is None:
        raise NotImplementedError("ONNX has only the norms of order 1 and 2")
    if call.op in ("any", "all") and (call.dtype != "bool" or dim == ()):
        raise NotImplementedError("ONNX has any and all only as the extremes of bools")
    if call.op == "mean" and not cast(Along, get_operator(call.op)).length(call.args):
        raise NotImplementedError("ONNX leaves the mean of nothing undefined")
    axes = [graph.constant("axes", per_axis(dim, 1))] if dim not in (None, ()) and call.input.shape else []
    return [graph.node(node, x, *axes, keepdims=call.args["keepdim"])]


@mapping("argmax", "argmin")
def index_of_extreme(graph: Graph, call: Call) -> list[str]:
    node, axis = "ArgMax" if call.op == "argmax" else "ArgMin", _axis(call)
    if axis is not None:
        return graph.typed_node(["i64"], node, "input", axis=axis, keepdims=call.args["keepdim"])
    [index] = graph.typed_node(["i64"], node, graph.node("Reshape", "input", graph.constant("flat", [-1])), keepdims=0)
    return [graph.node("Reshape", index, graph.constant("ones", output_shape(call))) if call.args["keepdim"] else index]


@mapping("cumsum")
def cumsum(graph: Graph, call: Call) -> list[str]:
    return [graph.node("CumSum", _input(graph, call), graph.constant("axis", [_axis(call)], scalar=True))]


@mapping("topk", "sort", "argsort")
def topk(graph: Graph, call: Call) -> list[str]:
    """A sort is a TopK of everything, which ONNX defines as stable."""
    args, axis = call.args, _axis(call)
    k = graph.constant("k", [output_shape(call)[axis]])
    if 0 in output_shape(call):
        raise NotImplementedError("ONNX's TopK takes at least one element")
    largest, is_sorted = args.get("largest", args.get("descending")), args.get("sorted", True)
    results = graph.typed_node([call.dtype, "i64"], "TopK", "input", k, axis=axis, largest=largest, sorted=is_sorted)
    return results[1:] if call.op == "argsort" else results
