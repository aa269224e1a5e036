"""A small ONNX model, written in ONNX's text syntax so that a repro script shows exactly what ran."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opconform.cases.model import Call
from opconform.cases.names import variable_name
from opconform.cases.vocabulary import DTYPES

IR_VERSION, OPSET = 10, 22

ONNX_TYPES = {
    "f64": "double", "f32": "float", "f16": "float16", "bf16": "bfloat16",
    "i64": "int64", "i32": "int32", "i16": "int16", "i8": "int8", "u8": "uint8", "bool": "bool",
}  # fmt: skip
_HALF_CODES = {"f16": 10, "bf16": 16}  # TensorProto's


class Graph:
    """The inputs are the call's tensors, by their parameters' names. Output shapes are left to the runtime."""

    def __init__(self, call: Call) -> None:
        self.call = call
        #: The inputs that become constants of the model. See `frozen`.
        self.frozen_inputs: list[str] = []
        #: A mapping raises it for a node that is newer.
        self.opset = OPSET
        #: The oldest opset in which the nodes mean the same. Opset 22 only added bfloat16 to most nodes.
        self.oldest_opset = 21
        #: Each node's type, with the dtype of its first input.
        self.operations: list[tuple[str, str]] = []
        self._dtypes = {variable_name(name): tensor.dtype for name, tensor in call.tensors.items()}
        self._constants: list[str] = []
        self._nodes: list[tuple[list[str], str]] = []

    def frozen(self, name: str) -> str:
        """Makes an input a constant, as a deployed model's weights are. Runtimes keep other kernels for those."""
        self.frozen_inputs.append(name)
        return name

    def constant(self, name: str, values: Sequence[float], dtype: str = "i64", *, scalar: bool = False) -> str:
        """`values` must be exact in `dtype`. Halves are cast from float32, since the syntax would take their bits."""
        stored = "f32" if dtype in _HALF_CODES else dtype
        spelled = ", ".join(repr(float(value) if DTYPES[dtype].is_float else int(value)) for value in values)
        self._dtypes[name] = stored
        self._constants.append(f"{_type(stored, () if scalar else [len(values)])} {name} = {{{spelled}}}")
        return name if stored == dtype else self.typed_node([dtype], "Cast", name, to=_HALF_CODES[dtype])[0]

    def filled(self, name: str, shape: Sequence[int], value: float, dtype: str) -> str:
        """A constant with one value throughout. Halves are expanded in float32: a runtime may lack Expand for them."""
        stored = "f32" if dtype in _HALF_CODES else dtype
        full = self.node("Expand", self.constant(name, [value], stored), self.constant(f"{name}_shape", shape))
        return full if stored == dtype else self.typed_node([dtype], "Cast", full, to=_HALF_CODES[dtype])[0]

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        """A node with one output, of its first input's dtype. Attributes that are None are left out."""
        return self.typed_node([self._dtypes[inputs[0]]], op, *inputs, **attributes)[0]

    def typed_node(self, dtypes: Sequence[str], op: str, *inputs: str, **attributes: Any) -> list[str]:
        """A node with one output for each of `dtypes`."""
        outputs = [f"t{len(self._nodes)}{'_' * position}" for position in range(len(dtypes))]
        self._dtypes.update(zip(outputs, dtypes))
        self.operations.append((op, self._dtypes[inputs[0]]))
        spelled = ", ".join(f"{name} = {_attribute(value)}" for name, value in attributes.items() if value is not None)
        head = f"{op} <{spelled}>" if spelled else op
        self._nodes.append((outputs, f"{head} ({', '.join(inputs)})"))
        return outputs

    def text(self, results: Sequence[str]) -> str:
        """The model whose outputs are `results`, in the order in which torch returns them."""
        tensors = self.call.tensors
        inputs = [f"{_type(spec.dtype, spec.shape)} {variable_name(name)}" for name, spec in tensors.items()]
        outputs = [f"{ONNX_TYPES[self._dtypes[name]]}[] {name}" for name in results]
        lines = [
            f'<ir_version: {IR_VERSION}, opset_import: ["" : {self.opset}]>',
            f"{self.call.op} ({', '.join(inputs)}) => ({', '.join(outputs)})",
            *([f"<{', '.join(self._constants)}>"] if self._constants else []),
            "{",
            *(f"    {', '.join(names)} = {node}" for names, node in self._nodes),
            "}",
        ]
        return "\n".join(lines)


def _type(dtype: str, shape: Sequence[int]) -> str:
    return ONNX_TYPES[dtype] + (f"[{','.join(map(str, shape))}]" if shape else "")


def _attribute(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, (tuple, list)):
        return f"[{', '.join(map(str, value))}]"
    return repr(int(value) if isinstance(value, bool) else value)
