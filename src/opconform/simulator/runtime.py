"""The stand-in's `torch.npu`: devices, switches, streams and random state."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opconform.simulator.dispatch import check_index
from opconform.simulator.state import COMPATIBLE_IMPL, CONV_HF32, INTERNAL_FORMAT, JIT_COMPILE, MATMUL_HF32, state

Device = torch.device | str | int | None


class _Config:
    """`allow_internal_format` can be set, and never read."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "allow_internal_format":
            state.switch(INTERNAL_FORMAT, bool(value))


class _Hf32Switch:
    def __init__(self, option: str) -> None:
        self._option = option

    @property
    def allow_hf32(self) -> bool:
        return state.is_on(self._option)

    @allow_hf32.setter
    def allow_hf32(self, on: bool) -> None:
        if not isinstance(on, bool):
            raise TypeError(f"allow_hf32 must be a bool, not {type(on).__name__}")
        state.switch(self._option, on)


config = _Config()
conv = _Hf32Switch(CONV_HF32)
matmul = _Hf32Switch(MATMUL_HF32)


def set_option(option: dict[str, Any]) -> None:
    state.options.update({name: str(value) for name, value in option.items()})


def set_compile_mode(jit_compile: bool = False) -> None:
    state.switch(JIT_COMPILE, jit_compile)


def is_jit_compile_false() -> bool:
    return not state.is_on(JIT_COMPILE)


def use_compatible_impl(is_enable: bool) -> None:
    state.switch(COMPATIBLE_IMPL, is_enable)


def are_compatible_impl_enabled() -> bool:
    return state.is_on(COMPATIBLE_IMPL)


def device_count() -> int:
    return int(state.settings.has_device)


def is_available() -> bool:
    return device_count() > 0


def init() -> None:
    state.initialize()


def is_initialized() -> bool:
    return state.initialized and not state.forked


def _is_in_bad_fork() -> bool:
    return state.forked


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    state.initialize()
    if device is not None:
        check_index(device if isinstance(device, int) else torch.device(device).index or 0)


def device(device: Device) -> AbstractContextManager[None]:
    if device != -1:  # torch's way to say "leave it as it is"
        set_device(device)
    return nullcontext()


def get_device_name(device_name: Device = None) -> str:
    set_device(device_name)
    return state.settings.chip


def get_device_properties(device_name: Device = None) -> SimpleNamespace:
    import psutil

    return SimpleNamespace(name=get_device_name(device_name), total_memory=psutil.virtual_memory().total)


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device: Device = None) -> None:
    state.synchronize()


def empty_cache() -> None:
    """There is no cache: memory goes straight back to the host."""


# The device draws from the CPU's generator, which `torch.manual_seed` seeds in any case.


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


manual_seed_all = manual_seed


def get_rng_state(device: Device = None) -> Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: Tensor, device: Device = None) -> None:
    torch.set_rng_state(new_state)


class Event:
    """Every operator has finished when it returns, so an event is only a time."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._recorded = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._recorded - self._recorded) * 1000

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        state.synchronize()

    def wait(self, stream: Stream | None = None) -> None:
        pass


class Stream:
    def __init__(self, device: Device = None, priority: int = 0) -> None:
        set_device(device)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        state.synchronize()

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: Stream) -> None:
        pass


def current_stream(device: Device = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def stream(stream: Stream | None) -> AbstractContextManager[None]:
    return nullcontext()
