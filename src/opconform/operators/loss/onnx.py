"""The losses that ONNX has a node for."""

from __future__ import annotations

from opconform.cases.model import Call
from opconform.operators.loss.declared import has_probabilities
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import mapping, output_shape

NODES = {"cross_entropy": "SoftmaxCrossEntropyLoss", "nll_loss": "NegativeLogLikelihoodLoss"}


@mapping(*NODES)
def class_loss(graph: Graph, call: Call) -> list[str]:
    args = call.args
    output_shape(call)
    if has_probabilities(args) or args.get("label_smoothing"):
        raise NotImplementedError("ONNX has no probabilities as targets, and no label_smoothing")
    if len(call.input.shape) < 2:
        raise NotImplementedError("ONNX has no loss of one sample without a batch")
    weight = [graph.frozen("weight")] if args["weight"] else []
    options = {"reduction": args["reduction"], "ignore_index": args["ignore_index"]}
    return [graph.node(NODES[call.op], "input", "target", *weight, **options)]
