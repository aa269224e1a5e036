"""Opens a backend by name. One that was asked for by name is never replaced by another."""

from __future__ import annotations

import inspect
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec

import torch

from opconform.backends.base import Backend
from opconform.backends.functions import KernelsFile
from opconform.backends.hardware import ascend_without_torch_npu, instead_of_simulating
from opconform.backends.names import ENTRY_POINT_GROUP, TORCH_DEVICES, kernels_path, known_backends
from opconform.backends.npu import NpuBackend
from opconform.backends.torch_device import Cuda, TorchDevice, cuda_obstacle, device_count, load_extensions
from opconform.errors import BackendUnavailable, UsageError, describe_error, suggest
from opconform.numerics.allowances import Allowances

NOTHING_ALLOWED = Allowances()


def open_backend(name: str, allow: Allowances = NOTHING_ALLOWED) -> Backend:
    """Raises `BackendUnavailable`, which names the cause."""
    if name == "auto":
        return open_backend(choose_backend()[0], allow)
    if path := kernels_path(name):
        load_extensions()
        return KernelsFile(path, lambda device: open_backend(device, allow))
    kind, _, argument = name.partition(":")
    if kind == "npu":
        if argument and not argument.isdecimal():
            raise BackendUnavailable(f"{name} is no device; write npu, npu:0 or npu:all")
        return NpuBackend(int(argument or 0), allow)
    if kind not in TORCH_DEVICES and (entry := next(iter(entry_points(group=ENTRY_POINT_GROUP, name=kind)), None)):
        return _from_entry_point(entry, argument or None, allow)
    failures = {} if kind in TORCH_DEVICES else load_extensions()
    try:
        device = torch.device(name)
    except RuntimeError:
        advice = suggest(kind, ["auto", *known_backends()])
        broken = "".join(f"; the torch extension {each} failed to load: {why}" for each, why in failures.items())
        raise BackendUnavailable(f"unknown backend {name!r}; {advice} (a kernels file ends in .py){broken}") from None
    return Cuda(device, allow) if kind == "cuda" else TorchDevice(device)


def _from_entry_point(entry: EntryPoint, argument: str | None, allow: Allowances) -> Backend:
    """The entry point is a class or a function. It gets `argument` and `allow` if it has such parameters."""
    try:
        factory = entry.load()
        wanted = inspect.signature(factory).parameters
        if argument and "argument" not in wanted:
            raise BackendUnavailable(f"{entry.name} takes nothing after a colon")
        backend = factory(**{key: value for key, value in (("argument", argument), ("allow", allow)) if key in wanted})
    except UsageError:
        raise
    except Exception as error:
        raise BackendUnavailable(f"{entry.value} failed: {describe_error(error, 500)}") from error
    if not isinstance(backend, Backend):
        raise BackendUnavailable(f"{entry.value} gave a {type(backend).__name__}, not an opconform Backend")
    return backend


def choose_backend() -> tuple[str, list[str]]:
    """What `auto` means here, and notes on hardware that was passed over. Best asked in a process of its own.

    Raises `BackendUnavailable` rather than let the simulator pass in the place of a device that is broken.
    """
    simulator = import_module("opconform.simulator")
    if simulator.is_installed():
        return "sim", []
    last_resort = "cpu" if simulator.why_unavailable() else "sim"
    obstacles: dict[str, str | None] = {}
    if find_spec("torch_npu"):
        try:
            NpuBackend()
            return "npu", []
        except BackendUnavailable as error:
            obstacles["npu"] = str(error)
    else:
        obstacles["npu"] = ascend_without_torch_npu()
    chosen = _working_accelerator()
    if chosen != "cuda":
        obstacles["cuda"] = cuda_obstacle()
        failed = {name: why for name, why in load_extensions().items() if name != "torch_npu"}
        obstacles |= {name: f"the torch extension {name} failed to load: {why}" for name, why in failed.items()}
    if chosen is None and any(obstacles.values()):
        raise instead_of_simulating(list(filter(None, obstacles.values())))
    return chosen or last_resort, [f"{name} was passed over: {why}" for name, why in obstacles.items() if why]


def _working_accelerator() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    load_extensions()
    kinds = ("xpu", "mps", "mtia", "hpu", torch._C._get_privateuse1_backend_name())
    return next((kind for kind in kinds if kind != "npu" and device_count(kind)), None)


def resolve_backend(name: str) -> tuple[list[str], list[str]]:
    """The backends that `auto` or `KIND:all` stands for, and notes for the user."""
    if name == "auto":
        chosen, notes = choose_backend()
        return [chosen], notes
    kind = name.removesuffix(":all")
    device = open_backend(kind).device
    return [kind] if device.type == "cpu" else [f"{kind}:{index}" for index in range(device_count(device.type))], []
