"""The driver for Ascend NPUs, written from torch_npu's source. It has run only against a stand-in, not on hardware."""

from __future__ import annotations

import os
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from opconform.backends.base import Backend, Description, Fallback, Script, Unsupported
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.errors import BackendUnavailable, describe_error
from opconform.numerics.allowances import TF32, Allowances
from opconform.ops.invoke import invoke

if TYPE_CHECKING:
    from opconform.cases.model import Call

NOTHING_ALLOWED = Allowances()

_REFUSE_FALLBACK = "TORCH_NPU_FALLBACK_CPU_DISABLE"
_RECORDED_VARIABLES = (_REFUSE_FALLBACK, "ASCEND_RT_VISIBLE_DEVICES", "ASCEND_LAUNCH_BLOCKING")
_FALLBACK_WARNING = re.compile(r"operator '([^']+)'.*fall back to (?:run on the )?CPU")
_FALLBACK_ERROR = re.compile(r"operator '([^']+)'.*CPU fallback is disabled", re.DOTALL)
_NO_KERNEL = re.compile(r"not implemented for DT_\w+")  # how CANN refuses a dtype
_FORMAT_NAMES = {code: name for name, code in NPU_FORMATS.items()}
_NPU_CONVOLUTION_SOURCE = (
    "(lambda x, w, b, stride, padding, dilation, groups: torch_npu.npu_convolution(x, w, b, "
    "*([v] * (w.dim() - 2) if isinstance(v, int) else v for v in (stride, padding, dilation)), groups))"
)


class NpuBackend(Backend):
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
        self._stderr = _StderrTap()
        self._announced: set[str] = set()

    def _start(self, index: int) -> None:
        try:
            count = self._npu.device_count()
            if 0 <= index < count:
                self._npu.set_device(index)
                self._npu.config.allow_internal_format = True
                self._set_hf32(False)
                return
        except Exception as error:
            raise BackendUnavailable(f"npu:{index} cannot start: {describe_error(error)}") from error
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (ASCEND_RT_VISIBLE_DEVICES is {visible!r})"
        found = f"there is no npu:{index}: torch_npu finds {count}" if count else "torch_npu finds no NPU device"
        raise BackendUnavailable(found + hint)

    def _set_hf32(self, on: bool) -> None:
        self._npu.conv.allow_hf32 = self._npu.matmul.allow_hf32 = self._hf32 = on

    def _allows_hf32(self, call: Call) -> bool:
        return TF32 in self._allow.for_operator(call.op)

    def describe(self) -> Description:
        versions = {"torch_npu": str(self._torch_npu.__version__)}
        cann_version = getattr(self._torch_npu.utils, "get_cann_version", None)  # older releases have none
        if cann_version and (cann := cann_version()):
            versions["CANN"] = cann
        hf32_operators = {op for kind, op in self._allow.entries if kind == TF32}
        # The switch cannot be read, and some chips overrule it, so ask for a format and see.
        _, granted = self.cast(self.place(torch.zeros(1, 16, 2, 2, dtype=torch.float16)), "nc1hwc0")
        switches = {
            "allow_internal_format": granted == "nc1hwc0",
            "allow_hf32": None in hf32_operators or sorted(filter(None, hf32_operators)) or False,
            "jit_compile": not self._npu.is_jit_compile_false(),
            **{name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
        }
        return Description(f"{self._npu.get_device_name(self.device.index)} ({self.device})", versions, switches)

    def require(self, call: Call) -> None:
        if any(tensor.dtype == "f64" for tensor in call.tensors.values()):
            raise Unsupported("the NPU has no float64")

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        if self._allows_hf32(call) != self._hf32:
            self._set_hf32(not self._hf32)
        watch = _OperatorWatch(self._announced) if self._announced else None
        try:
            with self._stderr.listening(), watch or nullcontext(), _refusals_translated():
                yield
        except Exception:
            self._report_fallback(watch)  # what the CPU raised says nothing about the device
            raise
        self._report_fallback(watch)

    def _report_fallback(self, watch: _OperatorWatch | None) -> None:
        if heard := _FALLBACK_WARNING.findall(self._stderr.heard):
            self._announced.update(name.partition(".")[0] for name in heard)
            raise Fallback(f"{heard[0]} ran on the CPU", once=True)
        if watch and watch.seen:
            raise Fallback(f"{watch.seen} ran on the CPU", once=True)

    def cast(self, tensor: Tensor, npu_format: str) -> tuple[Tensor, str]:
        try:
            tensor = self._torch_npu.npu_format_cast(tensor, NPU_FORMATS[npu_format])
        except RuntimeError:
            self.synchronize()  # a refused rank leaves the device sound; a device error is raised again here
        code = int(self._torch_npu.get_npu_format(tensor))
        return tensor, _FORMAT_NAMES.get(code, f"format {code}")

    def run(self, call: Call, arguments: dict[str, Any]) -> Any:
        with _refusals_translated():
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
        setup = (
            "import torch_npu",
            f"torch.npu.set_device({self.device.index})",
            "torch.npu.config.allow_internal_format = True",
            f"torch.npu.conv.allow_hf32 = torch.npu.matmul.allow_hf32 = {self._allows_hf32(call)}",
        )
        function = _NPU_CONVOLUTION_SOURCE if call.op == "npu_convolution" else None
        return Script("\n".join(setup), function, "torch_npu.npu_format_cast({tensor}, {code})")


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


@contextmanager
def _refusals_translated() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if refused := _FALLBACK_ERROR.search(str(error)):
            raise Fallback(f"{refused[1]} would run on the CPU") from error
        if missing := _NO_KERNEL.search(str(error)):
            raise Unsupported(missing[0]) from error
        raise


class _StderrTap:
    """Hears what C++ writes to descriptor 2, without keeping it from where it was going."""

    def __init__(self) -> None:
        self.heard = ""

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.heard = ""
        # A log that can be read back is left in place, so that it still gets the last words of a crash.
        with nullcontext() if _stderr_is_readable_file() else _stderr_through_file():
            start = os.fstat(2).st_size
            try:
                yield
            finally:
                self.heard = _read_stderr(start).decode(errors="replace")


def _stderr_is_readable_file() -> bool:
    try:
        os.pread(2, 1, 0)
    except OSError:
        return False
    return stat.S_ISREG(os.fstat(2).st_mode)


def _read_stderr(start: int) -> bytes:
    return os.pread(2, max(os.fstat(2).st_size - start, 0), start)


@contextmanager
def _stderr_through_file() -> Iterator[None]:
    with tempfile.TemporaryFile() as file, open(os.dup(2), "wb") as original:
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            written = _read_stderr(0)
            os.dup2(original.fileno(), 2)
            original.write(written)


class _OperatorWatch(TorchDispatchMode):
    """Notices the device being given an operator whose one warning this process has already had."""

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self._names = names
        self.seen: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name().partition(".")[0]
        if name in self._names and any(isinstance(arg, Tensor) and not arg.is_cpu for arg in args):
            self.seen = name
        return func(*args, **(kwargs or {}))
