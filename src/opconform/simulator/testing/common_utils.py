"""`torch_npu.testing.common_utils`: makers of inputs, and decorators that skip."""

from __future__ import annotations

import os
import re
import unittest
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.simulator import runtime
from opconform.simulator.formats import npu_format_cast

Test = Callable[..., Any]

_NO_CAST = -1
_DRAWS_AT_ONCE = 1 << 20


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    runtime.set_device(get_npu_device())
    return get_npu_device()


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> tuple[Tensor, Tensor]:
    """Uniform values for `[NumPy dtype, format code, shape]`, on the CPU and on the device."""
    dtype, npu_format, shape = item[:3]
    return _on_both(_uniform(minValue, maxValue, shape, dtype), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = _NO_CAST,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: str | None = None,
) -> tuple[Tensor, Tensor]:
    """As in torch_npu, every dtype but half, float and bool gives int32."""
    if dtype in (torch.float16, torch.float32):
        values = _uniform(min_value, max_value, shape, np.float16 if dtype == torch.float16 else np.float32)
    else:
        low, high, kind = (0, 1, np.bool_) if dtype == torch.bool else (min_value, max_value, np.int32)
        values, npu_format = np.random.randint(low, high + 1, shape).astype(kind), _NO_CAST
    if no_zero:
        values[values == 0] = 1
    return _on_both(values, npu_format, device)


def _uniform(low: float, high: float, shape: Sequence[int], dtype: Any) -> Any:
    """The values of one `np.random.uniform` call, without its whole float64 array."""
    values = np.empty(shape, dtype)
    flat = values.reshape(-1)
    for start in range(0, flat.size, _DRAWS_AT_ONCE):
        block = flat[start : start + _DRAWS_AT_ONCE]
        block[:] = np.random.uniform(low, high, block.size)
    return values


def _on_both(values: Any, npu_format: int, device: str | None) -> tuple[Tensor, Tensor]:
    on_cpu = torch.from_numpy(values)
    on_device = on_cpu.to(device or get_npu_device())
    return on_cpu, on_device if npu_format == _NO_CAST else npu_format_cast(on_device, npu_format)


def is_iterable(obj: Any) -> bool:
    try:
        iter(obj)
    except TypeError:
        return False
    return True


@contextmanager
def freeze_rng_state() -> Iterator[None]:
    with torch.random.fork_rng(devices=[], device_type="npu"):
        yield


def _skip_when(reason_to_skip: Callable[[], str | None]) -> Callable[[Test], Test]:
    def decorate(test: Test) -> Test:
        @wraps(test)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if reason := reason_to_skip():
                raise unittest.SkipTest(reason)
            return test(*args, **kwargs)

        return guarded

    return decorate


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Test], Test]:
    def wrong_chip() -> str | None:
        name = runtime.get_device_name()
        series = match[0] if (match := re.match(r"Ascend(950|910_\d\d|\w{4})", name)) else name
        return None if series in supported_devices else f"only for {supported_devices}; the simulated chip is {series}"

    return _skip_when(wrong_chip)


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[[Test], Test]:
    """The stand-in has torch's kernels, which wait on no CANN release, so the test always runs."""
    return lambda test: test


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Test], Test]:
    reason = f"needs {npu_number_needed} NPUs; the simulator has one"
    return _skip_when(lambda: reason if runtime.device_count() < npu_number_needed else None)
