"""Indexing in ONNX."""

from __future__ import annotations

import torch

from opconform.cases.model import Call, TensorSpec
from opconform.cases.names import OUTPUT, variable_name
from opconform.operators.indexing.subscripts import is_mask, picked_shape
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import mapping, output_shape
from opconform.tensors.values import TORCH_DTYPES


def _lacks(condition: object, what: str) -> None:
    if condition:
        raise NotImplementedError(f"ONNX has no {what}")


def _check(call: Call, *with_axes: str) -> None:
    output_shape(call)
    _lacks(any(not call.tensors[name].shape for name in with_axes), f"{call.op} of a tensor without axes")


def _value(graph: Graph, call: Call, name: str) -> str:
    """A tensor or a number, in the dtype of the result."""
    value, dtype = call.args[name], call.results[OUTPUT].dtype
    if isinstance(value, TensorSpec):
        _lacks(value.dtype != dtype, "type promotion")
        return name
    stored = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
    return graph.constant(name, [stored.to(TORCH_DTYPES[dtype]).item()], dtype, scalar=True)


def _one_index(call: Call) -> str:
    _lacks(len(call.args["indices"]) > 1 or is_mask(call.args["indices"][0]), "node for a mask or for several indices")
    return variable_name("indices[0]")


@mapping("embedding")
def embedding(graph: Graph, call: Call) -> list[str]:
    _check(call)
    return [graph.node("Gather", graph.frozen("weight"), "input")]


@mapping("index_select")
def index_select(graph: Graph, call: Call) -> list[str]:
    _check(call, "input", "index")
    return [graph.node("Gather", "input", "index", axis=call.args["dim"])]


@mapping("index")
def index(graph: Graph, call: Call) -> list[str]:
    _check(call)
    return [graph.node("Gather", "input", _one_index(call))]


@mapping("gather")
def gather(graph: Graph, call: Call) -> list[str]:
    _check(call, "input", "index")
    _lacks(len(call.input.shape) != len(call.args["index"].shape), "empty index of another rank")
    return [graph.node("GatherElements", "input", "index", axis=call.args["dim"])]


@mapping("scatter", "scatter_add")
def scatter(graph: Graph, call: Call) -> list[str]:
    _check(call, "input", "index")
    _lacks(getattr(call.args["src"], "shape", None) != call.args["index"].shape, "source unlike its index")
    reduction = {None: None, "add": "add", "multiply": "mul"}[call.args.get("reduce", "add")]
    return [graph.node("ScatterElements", "input", "index", "src", axis=call.args["dim"], reduction=reduction)]


@mapping("index_put")
def index_put(graph: Graph, call: Call) -> list[str]:
    _check(call)
    name, reduction = _one_index(call), "add" if call.args["accumulate"] else None
    _lacks(call.args["indices"][0].dtype != "i64", "ScatterND by int32")
    _lacks(call.args["values"].shape != picked_shape(call.args), "ScatterND that broadcasts")
    places = graph.node("Unsqueeze", name, graph.constant("last", [-1]))
    return [graph.node("ScatterND", "input", places, "values", reduction=reduction)]


@mapping("cat", "stack")
def join(graph: Graph, call: Call) -> list[str]:
    _check(call)
    _lacks(len({each.dtype for each in call.tensors.values()}) > 1, "type promotion")
    _lacks(len({len(each.shape) for each in call.tensors.values()}) > 1, "empty member of another rank")
    members, dim = list(map(variable_name, call.tensors)), call.args["dim"]
    if call.op == "stack":
        axis = graph.constant("axis", [dim])
        members = [graph.node("Unsqueeze", each, axis) for each in members]
    return [graph.node("Concat", *members, axis=dim)]


@mapping("tile")
def tile(graph: Graph, call: Call) -> list[str]:
    rank, dims, source = len(output_shape(call)), call.args["dims"], "input"
    _lacks(not rank, "tile of a tensor without axes")
    if missing := rank - len(call.input.shape):
        source = graph.node("Unsqueeze", source, graph.constant("axes", range(missing)))
    return [graph.node("Tile", source, graph.constant("repeats", (1,) * (rank - len(dims)) + dims))]


@mapping("tril", "triu")
def triangle(graph: Graph, call: Call) -> list[str]:
    _check(call)
    diagonal = graph.constant("diagonal", [call.args["diagonal"]], scalar=True)
    return [graph.node("Trilu", "input", diagonal, upper=call.op == "triu")]


@mapping("where", "masked_fill")
def select(graph: Graph, call: Call) -> list[str]:
    _check(call)
    mask, *names = ("condition", "input", "other") if call.op == "where" else ("mask", "value", "input")
    _lacks(call.tensors[mask].dtype != "bool", "mask of bytes")
    return graph.typed_node([call.results[OUTPUT].dtype], "Where", mask, *(_value(graph, call, each) for each in names))
