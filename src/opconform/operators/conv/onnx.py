"""Convolutions in ONNX."""

from __future__ import annotations

from opconform.cases.model import Call
from opconform.declaration.readers import per_axis
from opconform.declaration.registry import get_operator
from opconform.operators.conv.spec import Conv
from opconform.operators.onnx_graph import Graph
from opconform.operators.onnx_mapping import batched, mapping


@mapping("conv[123]d", "conv_transpose[123]d", "npu_convolution")
def conv(graph: Graph, call: Call) -> list[str]:
    spec, args = get_operator(call.op), call.args
    assert isinstance(spec, Conv)
    rank, kernel, padding = spec.rank(args), args["weight"].shape[2:], args["padding"]
    strides, dilations = per_axis(args["stride"], rank), per_axis(args["dilation"], rank)
    if padding == "same":
        totals = [dilation * (taps - 1) for dilation, taps in zip(dilations, kernel)]
        pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
    elif isinstance(padding, str) and padding != "valid":
        raise NotImplementedError(f"ONNX has no padding {padding!r}")
    else:
        pads = 2 * per_axis(0 if padding == "valid" else padding, rank)
    attributes = {"strides": strides, "pads": pads, "dilations": dilations, "group": args["groups"]}
    if spec.transposed:
        attributes["output_padding"] = per_axis(args["output_padding"], rank)
    op = "ConvTranspose" if spec.transposed else "Conv"
    parameters = [graph.frozen(name) for name in ("weight", "bias") if args[name] is not None]
    return batched(graph, "input", rank, lambda x: [graph.node(op, x, *parameters, **attributes)])
