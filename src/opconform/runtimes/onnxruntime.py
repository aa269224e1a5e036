"""ONNX Runtime, on one execution provider."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnxruntime as ort
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from torch import Tensor

from opconform.backends.base import Description, Fallback, Unsupported
from opconform.cases.model import Call
from opconform.errors import BackendUnavailable, describe_error, suggest
from opconform.numerics.allowances import TF32, Allowances
from opconform.operators.onnx_graph import IR_VERSION, OPSET
from opconform.runtimes.onnx_backend import OnnxBackend, Session, checked_model

SUFFIX = "ExecutionProvider"
CPU = "CPU" + SUFFIX
NO_CPU_FALLBACK = ("session.disable_cpu_ep_fallback", "1")
LEFT_TO_THE_CPU = "fallback to CPU EP has been explicitly disabled"
FATAL_ONLY = 4  # errors are raised too
#: A model that shows whether a provider starts.
PROBE = f'<ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]> probe (float[2] x) => (float[2] y) {{y = Relu(x)}}'


class OnnxRuntime(OnnxBackend):
    """`name` is a provider, with or without its suffix, in any letter case, and optionally `:DEVICE_INDEX`."""

    def __init__(self, name: str, allow: Allowances) -> None:
        super().__init__()
        name, _, index = name.partition(":")
        self._provider, self._allow = _find_provider(name), allow
        if index and (not index.isdecimal() or self._provider == CPU):
            raise BackendUnavailable(f"{self._provider} has no device {index!r}")
        self._device = {"device_id": index} if index else {}
        try:
            model = onnx.parser.parse_model(PROBE).SerializeToString()
            started = self._session("", model, alone=False).get_providers()
        except Exception as error:
            raise BackendUnavailable(f"{self._provider} cannot start: {describe_error(error, 500)}") from None
        if self._provider not in started:  # onnxruntime only logs this, and goes on with the CPU
            raise BackendUnavailable(f"{self._provider} cannot start: its libraries or its device are missing")

    def describe(self) -> Description:
        versions = {"onnxruntime": ort.__version__, "onnx": onnx.__version__}
        return Description(f"ONNX Runtime, {self._provider}", versions, self._provider_options(""))

    def _provider_options(self, op: str) -> dict[str, str]:
        """Two providers lower the precision of float32 by default. CANN's also leaves a file for each model."""
        if self._provider == "CUDA" + SUFFIX:
            return {**self._device, "use_tf32": str(int(TF32 in self._allow.for_operator(op)))}
        if self._provider == "CANN" + SUFFIX:
            return {**self._device, "precision_mode": "must_keep_origin_dtype", "dump_om_model": "0"}
        return self._device

    def _session(self, op: str, model: bytes, *, alone: bool) -> Any:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), FATAL_ONLY
        options.enable_cpu_mem_arena = False  # an arena would hand back memory that holds the last, right result
        if alone and self._provider != CPU:
            options.add_session_config_entry(*NO_CPU_FALLBACK)
        providers = [(self._provider, self._provider_options(op))]
        return ort.InferenceSession(model, options, providers, enable_fallback=False)

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        try:
            yield
        except NoKernel as error:
            words = str(error).rpartition("NOT_IMPLEMENTED : ")[2].removesuffix(" node with name ''")
            raise Unsupported(f"{call.dtype}: {words}") from error
        except Exception as error:
            if LEFT_TO_THE_CPU in str(error):
                raise Fallback(f"{self._provider} leaves a node of this call to the CPU") from error
            raise

    def _opsets(self, call: Call) -> tuple[int, ...]:
        """The opsets to try, newest first. A provider's kernels lag behind ONNX, but bfloat16 needs the newest."""
        if (opset := checked_model(call).graph.opset) > OPSET:
            return (opset,)
        if self._provider == CPU or _has_bfloat16(call):
            return (OPSET,)
        return tuple(sorted({OPSET, OPSET - 1, checked_model(call).graph.oldest_opset}, reverse=True))

    def _newest_session(self, call: Call, model: bytes) -> Any:
        for older in self._opsets(call)[1:]:
            try:
                return self._session(call.op, model, alone=True)
            except Exception as error:
                if LEFT_TO_THE_CPU not in str(error):
                    raise
            parsed = onnx.load_from_string(model)
            parsed.opset_import[0].version = older
            model = parsed.SerializeToString()
        return self._session(call.op, model, alone=True)

    def load(self, call: Call, model: bytes) -> Session:
        session = self._newest_session(call, model)

        def run(feeds: dict[str, Tensor]) -> list[Tensor]:
            values = {name: _to_value(tensor) for name, tensor in feeds.items()}
            return [_to_tensor(value) for value in session.run_with_ort_values(None, values)]

        return run

    def script_parts(self, call: Call) -> tuple[list[str], list[str]]:
        imports = ["import os", 'os.environ["ORT_DISABLE_TELEMETRY"] = "1"', "import onnx", "import onnxruntime as ort"]
        options = self._provider_options(call.op)
        providers = [(self._provider, options) if options else self._provider]
        run = [
            "options = ort.SessionOptions()",
            "options.intra_op_num_threads = torch.get_num_threads()",
        ]
        start = f"session = ort.InferenceSession(model.SerializeToString(), options, {providers})"
        if self._provider == CPU:
            run.append(start)
        else:
            run += [
                f"options.add_session_config_entry{NO_CPU_FALLBACK}",
                f"for model.opset_import[0].version in {self._opsets(call)}:  # the newest that the provider has",
                "    try:",
                f"        {start}",
                "        break",
                "    except Exception as error:",
                f"        if {LEFT_TO_THE_CPU!r} not in str(error):",
                "            raise",
            ]
        if _has_bfloat16(call):  # which NumPy lacks
            run += [
                "values = {name: ort.OrtValue.from_dlpack(each) for name, each in feeds.items()}",
                "outputs = [torch.from_dlpack(each) for each in session.run_with_ort_values(None, values)]",
            ]
        else:
            run += [
                "arrays = {name: each.numpy() for name, each in feeds.items()}",
                "outputs = [torch.from_numpy(each) for each in session.run(None, arrays)]",
            ]
        return imports, run


def _has_bfloat16(call: Call) -> bool:
    return any(tensor.dtype == "bf16" for tensor in call.tensors.values())


def _find_provider(name: str) -> str:
    known = {provider.removesuffix(SUFFIX).lower(): provider for provider in ort.get_all_providers()}
    key = name.lower().removesuffix(SUFFIX.lower())
    if key not in known:
        raise BackendUnavailable(f"onnxruntime has no provider {name!r}; {suggest(key, known)}")
    if known[key] not in ort.get_available_providers():
        package = {"cuda": "onnxruntime-gpu", "tensorrt": "onnxruntime-gpu", "cann": "onnxruntime-cann"}.get(key)
        advice = f"install {package} in its place" if package else f"it has {', '.join(ort.get_available_providers())}"
        raise BackendUnavailable(f"this build of onnxruntime lacks {known[key]}; {advice}")
    return known[key]


def _to_value(tensor: Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        bits = tensor.view(torch.uint16).numpy()
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(tensor.numpy())


def _to_tensor(value: Any) -> Tensor:
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return torch.from_numpy(value.numpy())
    tensor = torch.empty(value.shape(), dtype=torch.bfloat16)
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor
