"""What the runtimes that take ONNX models have in common."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import onnx
import torch
from torch import Tensor

from opconform.backends import clock
from opconform.backends.base import Backend, Script, Unsupported
from opconform.cases.model import Call, tensors_among
from opconform.cases.names import variable_name
from opconform.operators.onnx_graph import ONNX_TYPES, Graph
from opconform.operators.onnx_mapping import get_mapping

#: A loaded model. It takes dense inputs by name.
Session = Callable[[dict[str, Tensor]], list[Tensor]]

#: A serialised model holds 2 GiB at most, so larger weights are passed as inputs.
LARGEST_CONSTANT = 2**29

_SCRIPT = '''\
{imports}


def onnx_kernel(text):
    """The model as a function. It takes the call's tensors; the other arguments are in its nodes."""

    def kernel(*args, **kwargs):
        model = onnx.parser.parse_model(text)
        given = [x for each in (*args, *kwargs.values()) for x in (each if isinstance(each, tuple) else [each])]
        tensors = [each.detach().contiguous() for each in given if torch.is_tensor(each)]
        feeds = dict(zip([each.name for each in model.graph.input], tensors))
{freeze}{run}
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return kernel
'''
_FREEZE = """\
        for each in [each for each in model.graph.input if each.name in {names}]:  # as constants
            tensor, kind = feeds.pop(each.name), each.type.tensor_type.elem_type
            data = (tensor.view(torch.int16) if tensor.element_size() == 2 else tensor).numpy().tobytes()
            model.graph.initializer.append(onnx.helper.make_tensor(each.name, kind, tensor.shape, data, raw=True))
            model.graph.input.remove(each)
"""


class OnnxBackend(Backend):
    """Forward only: autograd does not track the results, so a backward pass is reported as unsupported."""

    host_copies = 4.0  # a dense copy, and the runtime's own in float32 and in its layout

    def __init__(self) -> None:
        self._loaded: tuple[object, Session] | None = None

    def load(self, call: Call, model: bytes) -> Session:
        raise NotImplementedError

    def script_parts(self, call: Call) -> tuple[list[str], list[str]]:
        """Lines that import the runtime, and lines that turn `model` and `feeds` into the list `outputs`."""
        raise NotImplementedError

    def require(self, call: Call) -> None:
        checked_model(call)

    def run(self, call: Call, arguments: dict[str, Any]) -> Any:
        model = checked_model(call)
        tensors = tensors_among(arguments, Tensor)
        feeds = {variable_name(name): tensors[name].detach().contiguous() for name in call.tensors}
        frozen = [name for name in model.graph.frozen_inputs if feeds[name].nbytes <= LARGEST_CONSTANT]
        constants = {name: _raw(feeds.pop(name)) for name in frozen}
        key = (model.text, constants, torch.get_num_threads())
        if self._loaded is None or self._loaded[0] != key:
            self._loaded = None  # frees the last model first
            with clock.untimed():
                self._loaded = key, self.load(call, _serialised(model.text, constants))
        outputs = self._loaded[1](feeds)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def script(self, call: Call) -> Script:
        model = checked_model(call)
        imports, run = self.script_parts(call)
        setup = _SCRIPT.format(
            imports="\n".join(imports),
            freeze=_FREEZE.format(names=model.graph.frozen_inputs) if model.graph.frozen_inputs else "",
            run="\n".join(8 * " " + line for line in run),
        )
        return Script(setup.strip(), f'onnx_kernel("""\n{model.text}\n""")')


@dataclass(frozen=True)
class Model:
    """A call in ONNX's text syntax, and the graph that it was written from."""

    text: str
    graph: Graph


@lru_cache(maxsize=8)
def checked_model(call: Call) -> Model:
    """The model for `call`: a valid one, or for `rejects(...)` one that ONNX forbids. Otherwise `Unsupported`."""
    if call.written:
        raise Unsupported("an ONNX model writes none of its inputs")
    dtypes = {tensor.dtype for tensor in call.tensors.values()}
    if unknown := dtypes - set(ONNX_TYPES):
        raise Unsupported(f"opconform cannot hand {min(unknown)} tensors to an ONNX runtime")
    graph = Graph(call)
    try:
        text = graph.text(get_mapping(call.op)(graph, call))
        parsed = onnx.parser.parse_model(text)
    except NotImplementedError as error:
        raise Unsupported(str(error)) from error
    except Exception as error:
        if call.rejects:  # our own refusal must not pass for the runtime's
            raise Unsupported("these arguments have no ONNX form") from error
        raise
    for op, dtype in graph.operations:
        if f"tensor({ONNX_TYPES[dtype]})" not in onnx.defs.get_schema(op, graph.opset).inputs[0].types:
            raise Unsupported(f"ONNX's {op} does not take {ONNX_TYPES[dtype]}")
    if call.rejects:
        if not _is_forbidden(parsed):
            raise Unsupported("ONNX's own checks let this call through, so a runtime need not reject it")
    elif len(dtypes) > 1 and _is_forbidden(parsed):
        raise Unsupported("ONNX needs one dtype for several of this operator's tensors")
    return Model(text, graph)


def _is_forbidden(model: onnx.ModelProto) -> bool:
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return True
    return False


def _raw(tensor: Tensor) -> bytes:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy().tobytes()


def _serialised(text: str, constants: dict[str, bytes]) -> bytes:
    model = onnx.parser.parse_model(text)
    for each in [each for each in model.graph.input if each.name in constants]:
        kind = each.type.tensor_type
        dims = [dim.dim_value for dim in kind.shape.dim]
        model.graph.initializer.add(name=each.name, data_type=kind.elem_type, dims=dims, raw_data=constants[each.name])
        model.graph.input.remove(each)
    # The CANN provider keeps compiled models in files, under a name that ignores dtypes, attributes and weights.
    model.graph.name += f"_{hashlib.sha256(model.SerializeToString()).hexdigest()[:16]}"
    return model.SerializeToString()
