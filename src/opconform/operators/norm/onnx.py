"""Normalisation in ONNX."""

from __future__ import annotations

from typing import Any

from opconform.cases.model import Call
from opconform.operators.norm.running import STATISTICS
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import is_float32, mapping, output_shape

DOUBLE = 11  # TensorProto's code


def _precision(call: Call) -> dict[str, Any]:
    """The attributes of the nodes that keep their statistics in a type of their own."""
    eps = float(call.args["eps"])
    if any(tensor.dtype != call.dtype for tensor in call.tensors.values()):
        raise NotImplementedError("ONNX gives a norm's input and its parameters one dtype")
    if call.dtype == "f64" and not is_float32(eps):
        raise NotImplementedError("ONNX keeps epsilon in float32, which changes a float64 result")
    return {"epsilon": eps, "stash_type": DOUBLE if call.dtype == "f64" else None}


@mapping("group_norm")
def group_norm(graph: Graph, call: Call) -> list[str]:
    args, channels = call.args, call.input.shape[1]
    weight = graph.frozen("weight") if args["weight"] else graph.constant("ones", [1] * channels, call.dtype)
    bias = graph.frozen("bias") if args["bias"] else graph.constant("zeros", [0] * channels, call.dtype)
    return [graph.node("GroupNormalization", "input", weight, bias, num_groups=args["num_groups"], **_precision(call))]


@mapping("layer_norm")
def layer_norm(graph: Graph, call: Call) -> list[str]:
    output_shape(call)  # ONNX has no normalized_shape that could be at odds with the input
    shape = call.args["normalized_shape"]
    weight = graph.frozen("weight") if call.args["weight"] else graph.filled("ones", shape, 1, call.dtype)
    bias = [graph.frozen("bias")] if call.args["bias"] else []
    return [graph.node("LayerNormalization", "input", weight, *bias, axis=-len(shape), **_precision(call))]


def _vector(graph: Graph, call: Call, name: str, neutral: int) -> str:
    return (
        graph.frozen(name)
        if call.args[name]
        else graph.filled(f"no_{name}", call.input.shape[1:2], neutral, call.dtype)
    )


@mapping("batch_norm", "instance_norm")
def running_norm(graph: Graph, call: Call) -> list[str]:
    output_shape(call)
    epsilon, parameters = (
        _precision(call)["epsilon"],
        (_vector(graph, call, "weight", 1), _vector(graph, call, "bias", 0)),
    )
    if not call.args.get("training", call.args.get("use_input_stats")):
        statistics = map(graph.frozen, STATISTICS)
        return [graph.node("BatchNormalization", "input", *parameters, *statistics, epsilon=epsilon)]
    if call.op == "batch_norm" or call.written:
        raise NotImplementedError("a deployed ONNX model has no batch statistics, and updates no running ones")
    return [graph.node("InstanceNormalization", "input", *parameters, epsilon=epsilon)]
