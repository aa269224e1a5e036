"""Padding in ONNX."""

from __future__ import annotations

import torch

from opconform.cases.model import Call
from opconform.cases.vocabulary import DTYPES
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import mapping, onnx_mode

MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@mapping("pad", "constant_pad_nd")
def pad(graph: Graph, call: Call) -> list[str]:
    args = call.args
    mode, dtype, shape = onnx_mode(MODES, args.get("mode", "constant")), args["input"].dtype, args["input"].shape
    if not shape:
        raise NotImplementedError("ONNX cannot pad a tensor without axes")
    if mode != "wrap":  # which came with opset 19
        graph.oldest_opset = 18
    amounts = [*args["pad"], *[0] * (2 * len(shape) - len(args["pad"]))]
    pads = [*amounts[::2][::-1], *amounts[1::2][::-1]]
    if mode == "constant":
        one = torch.empty(1, dtype=getattr(torch, DTYPES[dtype].torch_name))
        fill = torch.constant_pad_nd(one, (1, 0), 0 if args["value"] is None else args["value"])[0]
        value = graph.constant("value", [fill.item()], dtype, scalar=True)
        return [graph.node("Pad", "input", graph.constant("pads", pads), value)]

    def grow(x: str) -> str:
        return graph.node("Pad", x, graph.constant("pads", [max(amount, 0) for amount in pads]), mode=mode)

    def crop(x: str) -> str:
        starts = graph.constant("starts", [max(-amount, 0) for amount in pads[: len(shape)]])
        ends = graph.constant("ends", [amount if amount < 0 else 2**31 - 1 for amount in pads[len(shape) :]])
        return graph.node("Slice", x, starts, ends)

    if min(pads) >= 0:
        return [grow("input")]
    # ONNX leaves the order open. torch wraps what the crop leaves, but reflects and replicates the whole input.
    return [grow(crop("input")) if mode == "wrap" else crop(grow("input"))]
