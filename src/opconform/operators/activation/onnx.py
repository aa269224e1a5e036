"""The activations in ONNX. It has no node for `silu` in this opset."""

from __future__ import annotations

from opconform.cases.model import Call
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import is_float32, mapping, onnx_mode, output_shape

_NODES = {"relu": "Relu", "hardswish": "HardSwish", "softmax": "Softmax", "log_softmax": "LogSoftmax"}


@mapping("relu", "hardswish")
def plain(graph: Graph, call: Call) -> list[str]:
    return [graph.node(_NODES[call.op.removesuffix("_")], "input")]


@mapping("leaky_relu")
def leaky_relu(graph: Graph, call: Call) -> list[str]:
    slope = float(call.args["negative_slope"])
    if call.dtype == "f64" and not is_float32(slope):
        raise NotImplementedError("ONNX keeps the slope in float32, which changes a float64 result")
    return [graph.node("LeakyRelu", "input", alpha=slope)]


@mapping("gelu")
def gelu(graph: Graph, call: Call) -> list[str]:
    return [
        graph.node("Gelu", "input", approximate=onnx_mode({"none": "none", "tanh": "tanh"}, call.args["approximate"]))
    ]


@mapping("softplus")
def softplus(graph: Graph, call: Call) -> list[str]:
    """From 20 on, and from 37 in float64, a threshold changes nothing that the result can hold."""
    if call.args["beta"] != 1 or call.args["threshold"] < (37 if call.dtype == "f64" else 20):
        raise NotImplementedError("ONNX's Softplus has no beta and no threshold")
    return [graph.node("Softplus", "input")]


@mapping("softmax", "log_softmax")
def softmax(graph: Graph, call: Call) -> list[str]:
    if not output_shape(call) or call.results["output"].dtype != call.dtype:
        raise NotImplementedError("ONNX's softmaxes need a dimension, and keep their input's dtype")
    return [graph.node(_NODES[call.op], "input", axis=call.args["dim"])]
