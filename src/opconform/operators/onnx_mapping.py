"""The decorator with which a family's `onnx.py` says how its operators are written in ONNX, and what those share.

A mapping uses the operator's own node, and around it only nodes that move data. Arithmetic of our own would be judged
as the runtime's, so a mapping that would need any raises NotImplementedError, and the case is `unsupported`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opconform.cases.model import Call, Shape
from opconform.declaration.registry import select_operators
from opconform.operators.families import import_from_families
from opconform.operators.onnx_graph import Graph

#: Adds a call's nodes to the graph, and returns the names of its results.
Mapping = Callable[[Graph, Call], list[str]]

_MAPPINGS: dict[str, Mapping] = {}


def mapping(*ops: str) -> Callable[[Mapping], Mapping]:
    """Registers the ONNX form of `ops` (names or globs)."""

    def register(function: Mapping) -> Mapping:
        _MAPPINGS.update(dict.fromkeys(select_operators(ops), function))
        return function

    return register


def get_mapping(op: str) -> Mapping:
    import_from_families("onnx")
    if op not in _MAPPINGS:
        raise NotImplementedError(f"{op} has no ONNX mapping")
    return _MAPPINGS[op]


def output_shape(call: Call) -> Shape:
    if call.output_shape is None:
        raise NotImplementedError("these arguments have no ONNX form")
    return call.output_shape


def onnx_mode(table: dict[str, str], mode: str) -> str:
    """ONNX's name for one of torch's modes."""
    if mode not in table:
        raise NotImplementedError(f"ONNX has no mode {mode!r}")
    return table[mode]


def is_float32(number: float) -> bool:
    """Whether an attribute, which ONNX keeps in float32, holds this number exactly."""
    return float(np.float32(number)) == number


def batched(graph: Graph, name: str, rank: int, build: Callable[[str], list[str]]) -> list[str]:
    """What `build` makes of the input `name`, which has `rank` spatial axes and gets a batch axis if it lacks one."""
    if len(graph.call.tensors[name].shape) != rank + 1:
        return build(name)
    axis = graph.constant("batch_axis", [0])
    return [graph.node("Squeeze", result, axis) for result in build(graph.node("Unsqueeze", name, axis))]
