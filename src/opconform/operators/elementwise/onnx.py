"""The elementwise operators in ONNX, which promotes nothing."""

from __future__ import annotations

import torch

from opconform.cases.model import Call
from opconform.cases.vocabulary import DTYPES, HALVES
from opconform.declaration.registry import BUILT_IN
from opconform.operators.elementwise.spec import Elementwise
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import mapping, output_shape
from opconform.tensors.values import TORCH_DTYPES

_NODES = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "pow", "neg", "abs", "sqrt", "reciprocal")},
    **{name: name.capitalize() for name in ("exp", "log", "sin", "cos", "erf", "tanh", "sigmoid")},
    "maximum": "Max",
    "minimum": "Min",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_ON_BOOLEANS = {"bitwise_and": "And", "bitwise_or": "Or", "logical_not": "Not", "eq": "Equal"}


def _operands(graph: Graph, call: Call) -> list[str]:
    """An optional one that is left out has an empty name."""
    operator = BUILT_IN[call.op]
    assert isinstance(operator, Elementwise)
    output_shape(call)
    if any(tensor.dtype != operator.common_dtype(call.args) for tensor in call.tensors.values()):
        raise NotImplementedError("ONNX promotes no dtypes")
    return [name if name in call.tensors else _constant(graph, call, name) for name in operator.operands]


def _constant(graph: Graph, call: Call, name: str) -> str:
    if (number := call.args[name]) is None:
        return ""
    info = DTYPES[call.dtype]
    held = torch.tensor(number, dtype=torch.float64).to(TORCH_DTYPES[call.dtype]).item() if info.is_float else number
    is_too_wide = not info.is_float and not info.lowest <= number <= info.highest
    if is_too_wide or (call.dtype in HALVES and call.op in ("mul", "div") and abs(held - number) > 0):
        raise NotImplementedError("an ONNX constant has the tensor's dtype, which does not hold this number")
    if call.dtype == "bool":
        raise NotImplementedError("ONNX's text has no boolean constants")
    return graph.constant(name, [held], call.dtype, scalar=True)


@mapping(*_NODES, "logical_not")
def one_node(graph: Graph, call: Call) -> list[str]:
    nodes, is_real = _ON_BOOLEANS if call.dtype == "bool" else _NODES, DTYPES[call.dtype].is_float
    if call.op not in nodes or (call.op, call.dtype) == ("neg", "u8"):
        raise NotImplementedError(f"ONNX has no {call.op} on {call.dtype}")
    if call.op == "pow" and call.dtype in ("i16", "i8", "u8"):
        raise NotImplementedError("ONNX has no powers of narrow integers")
    if call.args.get("alpha", 1) != 1:
        raise NotImplementedError("ONNX has no alpha")
    if call.op == "div" and call.args["rounding_mode"] != (None if is_real else "trunc"):
        raise NotImplementedError("ONNX divides floats without rounding, and integers by truncating")
    return graph.typed_node([call.results["output"].dtype], nodes[call.op], *_operands(graph, call))


@mapping("clamp")
def clamp(graph: Graph, call: Call) -> list[str]:
    if call.dtype == "bool" or any(tensor.shape for name, tensor in call.tensors.items() if name != "input"):
        raise NotImplementedError("ONNX clips numbers between single values only")
    input, low, high = _operands(graph, call)
    return [graph.node("Clip", input, low, *[high] * bool(high))]
