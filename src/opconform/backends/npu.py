"""The driver for Ascend NPUs, written from torch_npu's source. It has run only against a stand-in, not on hardware."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opconform.backends import ascend
from opconform.backends.base import Backend, Description, Fallback, Script, Unsupported
from opconform.backends.fallbacks import PrintedWarnings, raising_on_warnings
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.errors import BackendUnavailable, describe_error
from opconform.numerics.allowances import TF32, Allowances
from opconform.operators.invoke import invoke

if TYPE_CHECKING:
    from opconform.cases.model import Call

NOTHING_ALLOWED = Allowances()
#: What a call's first run gets beyond the timeout, where CANN compiles it.
COMPILE_SECONDS = 300.0

_REFUSE_FALLBACK = "TORCH_NPU_FALLBACK_CPU_DISABLE"
_RECORDED_VARIABLES = (
    _REFUSE_FALLBACK,
    "TORCH_NPU_USE_COMPATIBLE_IMPL",
    "TASK_QUEUE_ENABLE",
    "ASCEND_LAUNCH_BLOCKING",
    "ASCEND_RT_VISIBLE_DEVICES",
    "ACL_OP_INIT_MODE",
    "INF_NAN_MODE_ENABLE",
    "INF_NAN_MODE_FORCE_DISABLE",
)
_FALLBACK_ERROR = re.compile(r"operator '([^']+)'.*CPU fallback is disabled", re.DOTALL)
_FORMAT_NAMES = {code: name for name, code in NPU_FORMATS.items()}
_NPU_CONVOLUTION_SOURCE = (
    "(lambda x, w, b, stride, padding, dilation, groups: torch_npu.npu_convolution(x, w, b, "
    "*([v] * (w.dim() - 2) if isinstance(v, int) else v for v in (stride, padding, dilation)), groups))"
)


class NpuBackend(Backend):
    """It leaves the chip's own defaults alone, so that it tests the kernels that a model runs. Only HF32 goes off."""

    # A format belongs to a whole storage, so a tensor that is cast must own all of its own.
    guards_contiguous = False

    def __init__(self, index: int = 0, allow: Allowances = NOTHING_ALLOWED) -> None:
        # An error names every case that falls back; the warning names only the first, and can be silenced.
        os.environ.setdefault(_REFUSE_FALLBACK, "1")
        os.environ["TORCH_NPU_WARNING_DISABLE"] = "0"
        self._torch_npu = _import_torch_npu()
        self._npu = self._torch_npu.npu
        self._allow = allow
        self._start(index)
        self.device = torch.device("npu", index)
        self._printed = PrintedWarnings()
        #: Whether the call under way goes to CANN's older kernels, which are compiled for each shape.
        self._is_compiled: bool | None = None

    def _start(self, index: int) -> None:
        try:
            count = self._npu.device_count()
            if 0 <= index < count:
                self._npu.set_device(index)
                self._set_hf32(False)
                self.chip = str(self._npu.get_device_name(index))
                self._jit_compile = not self._npu.is_jit_compile_false()
                option = self._option("ALLOW_INTERNAL_FORMAT")
                self._internal_by_default = option == "enable" if option else not ascend.is_modern(self.chip)
                return
        except Exception as error:
            raise BackendUnavailable(f"npu:{index} cannot start: {describe_error(error)}") from error
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (ASCEND_RT_VISIBLE_DEVICES is {visible!r})"
        found = f"there is no npu:{index}: torch_npu finds {count}" if count else "torch_npu finds no NPU device"
        raise BackendUnavailable(found + hint)

    def _option(self, name: str) -> str | None:
        return _if_offered(lambda: self._torch_npu._C._npu_getOption(name).decode())

    def _set_hf32(self, on: bool) -> None:
        self._npu.conv.allow_hf32 = self._npu.matmul.allow_hf32 = on

    def _allows_hf32(self, call: Call) -> bool:
        return TF32 in self._allow.for_operator(call.op)

    def describe(self) -> Description:
        versions = {"torch_npu": str(self._torch_npu.__version__)}
        if cann := _if_offered(lambda: self._torch_npu.utils.get_cann_version()):
            versions["CANN"] = cann
        hf32_operators = {op for kind, op in self._allow.entries if kind == TF32}
        keeps_float32 = ascend.is_modern(self.chip) or "310B" in self.chip
        switches = {
            "allow_internal_format": self._internal_by_default,
            "allow_hf32": None in hf32_operators or sorted(filter(None, hf32_operators)) or False,
            "jit_compile": self._jit_compile,
            "precision_mode": self._option("ACL_PRECISION_MODE")
            or ("must_keep_origin_dtype" if keeps_float32 else "allow_fp32_to_fp16"),
            "inf_nan_mode": _if_offered(lambda: self._npu.utils.is_support_inf_nan()),
            "compatible_impl": _if_offered(lambda: self._npu.are_compatible_impl_enabled()),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "TASK_QUEUE_ENABLE": "1",
            **{name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
        }
        known = {name: value for name, value in switches.items() if value is not None}
        return Description(f"{self.chip} ({self.device})", versions, known)

    def require(self, call: Call) -> None:
        if call.op not in ascend.WITH_FLOAT64 and any(tensor.dtype == "f64" for tensor in call.tensors.values()):
            raise Unsupported("the NPU has no float64 for this operator")

    def silent_fallback(self, call: Call) -> str | None:
        return ascend.silent_fallback(call, self.chip)

    def _compiles(self, call: Call) -> bool:
        takes_old_kernels = self._jit_compile or self._internal_by_default or call.op == "npu_convolution"
        return takes_old_kernels or _asks_for_internal_format(call)

    def compile_seconds(self, call: Call) -> float:
        """CANN compiles in the queue's thread, while we wait for the kernel."""
        return COMPILE_SECONDS if self._compiles(call) else 0.0

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        if self._npu.conv.allow_hf32 != self._allows_hf32(call):
            self._set_hf32(self._allows_hf32(call))
        self._is_compiled = self._compiles(call)
        try:
            with (
                self._internal_formats(_asks_for_internal_format(call)),
                self._printed.raising(),
                raising_on_warnings(),
                _refusals_translated(call),
            ):
                yield
        finally:
            self._is_compiled = None

    @contextmanager
    def _internal_formats(self, wanted: bool) -> Iterator[None]:
        """The switch also sends every 1-d and 2-d convolution to other kernels."""
        self._npu.config.allow_internal_format = wanted or self._internal_by_default
        try:
            yield
        finally:
            self._npu.config.allow_internal_format = self._internal_by_default

    def cast(self, tensor: Tensor, npu_format: str) -> tuple[Tensor, str]:
        is_alone = self._is_compiled is None
        # The cast only changes a label, and the older kernels would then take an NCHW shape for NHWC.
        if not (npu_format == "nhwc" and self._is_compiled):
            try:
                with self._internal_formats(True) if is_alone else nullcontext():
                    tensor = self._torch_npu.npu_format_cast(tensor, NPU_FORMATS[npu_format])
            except RuntimeError as error:
                # A refused rank leaves the device sound, and the tensor runs as it is.
                if isinstance(error, torch.OutOfMemoryError) or not self.is_sound():
                    raise
        code = int(self._torch_npu.get_npu_format(tensor))
        return tensor, _FORMAT_NAMES.get(code, f"format {code}")

    def takes_out(self, call: Call) -> bool:
        return True

    def run(self, call: Call, arguments: dict[str, Any]) -> Any:
        if reason := self.silent_fallback(call):
            raise Fallback(reason)
        with _refusals_translated(call):
            if call.op == "npu_convolution":
                return invoke(self._npu_convolution, call.op, arguments)
            return super().run(call, arguments)

    def _npu_convolution(self, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        """torch_npu wants a list for each of stride, padding and dilation, where a case may give one number."""
        lists = [[value] * (weight.dim() - 2) if isinstance(value, int) else value for value in geometry[:-1]]
        return self._torch_npu.npu_convolution(x, weight, bias, *lists, geometry[-1])

    def synchronize(self) -> None:
        self._npu.synchronize()

    def script(self, call: Call) -> Script:
        setup = [
            "import torch_npu",
            f"torch.npu.set_device({self.device.index})",
            f"torch.npu.conv.allow_hf32 = torch.npu.matmul.allow_hf32 = {self._allows_hf32(call)}",
        ]
        if _asks_for_internal_format(call):
            setup.append("torch.npu.config.allow_internal_format = True")
        function = _NPU_CONVOLUTION_SOURCE if call.op == "npu_convolution" else None
        cast = "torch_npu.npu_format_cast({tensor}, {code})"
        if self._compiles(call) and any(tensor.layout == "nhwc" for tensor in call.all_tensors.values()):
            cast = cast.replace("{code}", "0 if {code} == 1 else {code}")
        return Script("\n".join(setup), function, cast)


def _asks_for_internal_format(call: Call) -> bool:
    return any(tensor.layout in ascend.INTERNAL_FORMATS for tensor in call.all_tensors.values())


def _if_offered(question: Callable[[], Any]) -> Any:
    """Older releases of torch_npu lack some functions, and an option that was never set is None."""
    with suppress(AttributeError):
        return question()
    return None


@contextmanager
def _refusals_translated(call: Call) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if refused := _FALLBACK_ERROR.search(str(error)):
            raise Fallback(f"{refused[1]} would run on the CPU") from error
        if not isinstance(error, Unsupported) and (limit := ascend.declared_limit(call, str(error))):
            raise Unsupported(limit) from error
        raise


def _import_torch_npu() -> Any:
    try:
        module = import_module("torch_npu")
        _ = module.npu  # a half-removed package imports, and lacks it
        return module
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            raise BackendUnavailable("torch_npu is not installed") from None
        raise BackendUnavailable(
            f"torch_npu is installed but cannot be loaded ({describe_error(error, 500)}). "
            "It needs the CANN toolkit, with its set_env.sh sourced, and the torch release that it was built for"
        ) from error
