"""Someone's own kernels: a kernels file, or functions given in Python."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from torch import Tensor

from opconform.backends.base import Backend, Description, Script, Unsupported
from opconform.cases.model import Call
from opconform.errors import BackendUnavailable, describe_error
from opconform.operators.invoke import Kernel


class Functions(Backend):
    """Runs the function that `find` gives for an operator, on tensors that `host` places."""

    host_copies = 2.0  # kernels written in torch make intermediate copies

    def __init__(self, find: Callable[[str], Kernel | None], host: Backend, label: str) -> None:
        self._find, self._host, self._label = find, host, label
        self.device, self.guards_contiguous = host.device, host.guards_contiguous
        self.allocates_on_host = host.allocates_on_host

    def describe(self) -> Description:
        host = self._host.describe()
        return replace(host, device=f"{self._label} on {host.device}")

    def require(self, call: Call) -> None:
        self._host.require(call)
        self.kernel(call)

    def kernel(self, call: Call) -> Kernel:
        function = self._find(call.op)
        if not callable(function):
            raise Unsupported(f"{self._label} has no function {call.op}")
        return function

    def running(self, call: Call) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._host.running(call)

    def cast(self, tensor: Tensor, npu_format: str) -> tuple[Tensor, str]:
        return self._host.cast(tensor, npu_format)

    def synchronize(self) -> None:
        self._host.synchronize()

    def compile_seconds(self, call: Call) -> float:
        return self._host.compile_seconds(call)


class KernelsFile(Functions):
    def __init__(self, path: Path, open_device: Callable[[str], Backend]) -> None:
        self._path = path.resolve()
        module = import_file(path)
        host = open_device(str(getattr(module, "DEVICE", None) or "cpu"))
        super().__init__(lambda op: getattr(module, op, None), host, path.name)

    def script(self, call: Call) -> Script:
        host = self._host.script(call)
        setup = (
            "import runpy",
            "import sys",
            f"sys.path.insert(0, {str(self._path.parent)!r})",
            f"kernels = runpy.run_path({str(self._path)!r})",
        )
        return replace(host, setup="\n".join((*setup, host.setup)).strip(), function=f"kernels[{call.op!r}]")


_IMPORTED: dict[Path, tuple[bytes, ModuleType]] = {}


def import_file(path: Path) -> ModuleType:
    """A user's Python file as a module, with its folder importable. It runs again only once it has changed."""
    full = path.resolve()
    try:
        source = full.read_bytes()
    except OSError as error:
        raise BackendUnavailable(f"cannot read {path}: {error.strerror}") from None
    if full in _IMPORTED and _IMPORTED[full][0] == source:
        return _IMPORTED[full][1]
    name = f"opconform_file_{len(_IMPORTED)}_{full.stem}"
    spec = importlib.util.spec_from_file_location(name, full.with_suffix(".py"))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(full.parent) not in sys.path:
        sys.path.insert(0, str(full.parent))
    try:
        # Not through the loader: its cache would miss an edit of the same length within one second.
        exec(compile(source, str(full), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(full)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        raise BackendUnavailable(f"{path}:{line}: cannot be imported: {describe_error(error, 500)}") from None
    _IMPORTED[full] = source, module
    return module
