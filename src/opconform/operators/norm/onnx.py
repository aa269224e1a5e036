"""Normalisation in ONNX."""

from __future__ import annotations

from opconform.cases.model import Call
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import is_float32, mapping

DOUBLE = 11  # TensorProto's code


@mapping("group_norm")
def group_norm(graph: Graph, call: Call) -> list[str]:
    args = call.args
    dtype, channels, eps = args["input"].dtype, args["input"].shape[1], float(args["eps"])
    if dtype == "f64" and not is_float32(eps):
        raise NotImplementedError("ONNX keeps epsilon in float32, which changes a float64 result")
    weight = graph.frozen("weight") if args["weight"] else graph.constant("ones", [1] * channels, dtype)
    bias = graph.frozen("bias") if args["bias"] else graph.constant("zeros", [0] * channels, dtype)
    attributes = {"num_groups": args["num_groups"], "epsilon": eps, "stash_type": DOUBLE if dtype == "f64" else None}
    return [graph.node("GroupNormalization", "input", weight, bias, **attributes)]
