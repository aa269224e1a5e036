"""The entry points. Each turns its runtime's telemetry off before anything imports it."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from opconform.backends.base import Backend
from opconform.errors import BackendUnavailable, describe_error
from opconform.numerics.allowances import Allowances


def silence_telemetry() -> None:
    """Both runtimes report home by default, from their import on."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def _import_extra(runtime: str, *also: str) -> None:
    silence_telemetry()
    for module in (*also, runtime):
        try:
            import_module(module)
        except ImportError as error:
            cause = "is not installed" if error.name == module else f"cannot be imported ({describe_error(error, 300)})"
            raise BackendUnavailable(f"{module} {cause}; run: pip install 'opconform[{runtime}]'") from None


def open_onnxruntime(argument: str | None, allow: Allowances) -> Backend:
    _import_extra("onnxruntime", "onnx")
    from opconform.runtimes.onnxruntime import OnnxRuntime

    return OnnxRuntime(argument or "CPU", allow)


def open_openvino(argument: str | None) -> Backend:
    _import_extra("openvino", "onnx")
    from opconform.runtimes.openvino import OpenVino

    return OpenVino(argument or "CPU")


def open_mlx(argument: str | None) -> Backend:
    _import_extra("mlx")
    from opconform.runtimes.mlx import Mlx

    return Mlx(argument or "cpu")


def open_inductor(argument: str | None, allow: Allowances) -> Backend:
    from opconform.runtimes.inductor import Inductor

    return Inductor(argument or "cpu", allow)
