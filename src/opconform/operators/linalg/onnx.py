"""Products of matrices in ONNX."""

from __future__ import annotations

import math

from opconform.cases.model import Call
from opconform.cases.vocabulary import DTYPES
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import is_float32, mapping, output_shape


@mapping("matmul")
def matmul(graph: Graph, call: Call) -> list[str]:
    """One matrix on the right is most often a weight."""
    return [graph.node("MatMul", "input", graph.frozen("other") if len(call.args["other"].shape) == 2 else "other")]


@mapping("mm", "bmm")
def mm(graph: Graph, call: Call) -> list[str]:
    output_shape(call)  # MatMul takes other ranks too, and broadcasts
    return [graph.node("MatMul", "input", "mat2")]


@mapping("addmm")
def addmm(graph: Graph, call: Call) -> list[str]:
    scales = {name: float(call.args[name]) for name in ("alpha", "beta")}
    if call.dtype == "f64" and not all(map(is_float32, scales.values())):
        raise NotImplementedError("ONNX keeps alpha and beta in float32, which changes a float64 result")
    if not DTYPES[call.dtype].is_float and set(scales.values()) != {1}:
        raise NotImplementedError("ONNX does not say how Gemm scales integers")
    addend = ["input"] if scales["beta"] else []  # ONNX does not promise that beta=0 drops a NaN
    return [graph.node("Gemm", "mat1", "mat2", *addend, **scales)]


@mapping("linear")
def linear(graph: Graph, call: Call) -> list[str]:
    *rows, terms = call.input.shape
    weight, bias = call.args["weight"], call.args["bias"]
    if len(weight.shape) != 2 or (bias is not None and len(bias.shape) > 1 and len(rows) != 1):
        raise NotImplementedError("Gemm takes a matrix of weights, and no batch of biases")
    parameters = [graph.frozen(name) for name in ("weight", "bias") if call.args[name] is not None]
    if len(rows) == 1:
        return [graph.node("Gemm", "input", *parameters, transB=1)]
    matrix = graph.node("Reshape", "input", graph.constant("matrix", (math.prod(rows), terms)), allowzero=1)
    product = graph.node("Gemm", matrix, *parameters, transB=1)
    return [graph.node("Reshape", product, graph.constant("shape", output_shape(call)), allowzero=1)]
