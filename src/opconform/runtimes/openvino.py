"""OpenVINO, on one physical device. Its virtual devices (AUTO, HETERO) are refused: they may choose the CPU."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import openvino as ov
import torch
from torch import Tensor

from opconform.backends.base import Description, Unsupported
from opconform.cases.model import Call
from opconform.errors import BackendUnavailable
from opconform.runtimes.onnx_backend import OnnxBackend, Session

#: OpenVINO raises the same type for a missing feature as for a bug. These are its words for the first.
_DECLINES = re.compile(
    r"Unsupported padding mode: \[\w+\]|\w+ is only supported for \w+ input tensors|No conversion rule found for .*"
)


class OpenVino(OnnxBackend):
    def __init__(self, device: str) -> None:
        super().__init__()
        self._core, self._device = ov.Core(), device.upper()
        # Asking for the list starts every plugin, so the CPU is spared it.
        present = ["CPU"] if self._device == "CPU" else self._core.available_devices
        if not any(self._device in (name, name.partition(".")[0]) for name in present):
            raise BackendUnavailable(f"OpenVINO finds no device {device!r}; it has {', '.join(present)}")
        self._properties = self._core.get_property(self._device, "SUPPORTED_PROPERTIES")
        self._has_float32 = "FP32" in self._core.get_property(self._device, "OPTIMIZATION_CAPABILITIES")

    def describe(self) -> Description:
        name = self._core.get_property(self._device, "FULL_DEVICE_NAME").strip()
        versions = {"openvino": ov.__version__, "onnx": onnx.__version__}
        return Description(f"OpenVINO, {self._device} ({name})", versions, self._config())

    def _config(self) -> dict[str, Any]:
        """By default it may compute in bfloat16 or float16, and pins every worker to the same core."""
        config = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        precision = {"INFERENCE_PRECISION_HINT": "f32"} if self._has_float32 else {}
        return {name: value for name, value in {**precision, **config}.items() if name in self._properties}

    def require(self, call: Call) -> None:
        super().require(call)
        if any(tensor.dtype == "f64" for tensor in call.tensors.values()):
            raise Unsupported("OpenVINO has no float64 kernels; it would silently compute in float32")

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not call.rejects and (found := _DECLINES.search(str(error))):
                raise Unsupported(found.group()) from error
            raise

    def load(self, call: Call, model: bytes) -> Session:
        compiled = self._core.compile_model(self._core.read_model(model), self._device, self._config())

        def run(feeds: dict[str, Tensor]) -> list[Tensor]:
            request = compiled.create_infer_request()  # a new one has new output buffers
            request.infer([_to_value(tensor) for tensor in feeds.values()], share_outputs=True)
            return [_to_tensor(value) for value in request.output_tensors]

        return run

    def script_parts(self, call: Call) -> tuple[list[str], list[str]]:
        imports = [
            "import os",
            "import sys",
            'os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"',
            'sys.modules["openvino_telemetry"] = None',
            "import onnx",
            "import openvino as ov",
        ]
        run = [
            f"core, config = ov.Core(), {self._config()}",
            f"compiled = core.compile_model(core.read_model(model.SerializeToString()), {self._device!r}, config)",
        ]
        if any(tensor.dtype == "bf16" for tensor in call.tensors.values()):  # NumPy lacks it, so it passes as float16
            run += [
                "inputs, outputs = [], []",
                "for x in feeds.values():",
                "    if x.dtype == torch.bfloat16:",
                "        inputs.append(ov.Tensor(x.view(torch.half).numpy(), list(x.shape), ov.Type.bf16))",
                "    else:",
                "        inputs.append(x.numpy())",
                "for port, array in compiled(inputs).items():",
                "    y = torch.from_numpy(array)",
                "    outputs.append(y.view(torch.bfloat16) if port.element_type == ov.Type.bf16 else y)",
            ]
        else:
            run += ["outputs = [torch.from_numpy(y) for y in compiled([x.numpy() for x in feeds.values()]).values()]"]
        return imports, run


def _to_value(tensor: Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return ov.Tensor(tensor.view(torch.float16).numpy(), ov.Shape(list(tensor.shape)), ov.Type.bf16)
    return ov.Tensor(tensor.numpy(), shared_memory=tensor.numel() > 0)


def _to_tensor(value: Any) -> Tensor:
    tensor = torch.from_numpy(value.data.copy())
    return tensor.view(torch.bfloat16) if value.element_type == ov.Type.bf16 else tensor
