"""The ways in which torch_npu differs from torch, as its source and op-plugin's have them. No arithmetic is modelled.

CANN has two sets of kernels: aclnn, and the older aclop, which it compiles for each shape.
"""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from opconform.simulator.formats import Format, get_npu_format, is_internal
from opconform.simulator.state import COMPATIBLE_IMPL, JIT_COMPILE, state

ACLNN, ACLOP, CPU = "aclnn", "aclop", "cpu"

_OF_OUR_FAMILIES = re.compile(r"convolution|pool|group_norm|upsample|grid_sampler|pad\dd")
_ONLY_IN_ACLNN = re.compile(r"_upsample_(nearest_exact|\w+_aa)|adaptive_max_pool3d")
_ANTIALIASED = re.compile(r"_upsample_(bilinear|bicubic)2d_aa(_backward)?")
_MAX_POOL = re.compile(r"(adaptive_)?max_pool(\d)d(?:_with_indices)?(_backward)?")
_CANN_DTYPES = {
    torch.float64: "DOUBLE", torch.int64: "INT64", torch.int32: "INT32", torch.int16: "INT16",
    torch.int8: "INT8", torch.uint8: "UINT8",
}  # fmt: skip
_DROPPED = 0x5A

_compiled: set[tuple[Any, ...]] = set()


def launch(name: str, args: Sequence[Any], host_args: list[Any], compute: Callable[[], Any]) -> Any:
    """`args` are the device's, and `compute` reads `host_args`. Raises what torch_npu raises at once."""
    state.synchronize()  # a launch meets the error of an earlier one
    pool = _MAX_POOL.fullmatch(name)
    if pool and pool[3]:
        host_args[-1] = getattr(host_args[-1].untyped_storage(), "positions", host_args[-1]).long()
    result = compute()  # torch's own checks come first
    if _OF_OUR_FAMILIES.search(name):
        route = _route(name, args)
        state.routes.append((name, route))
        _check_limits(name, args, route)
        if route == ACLOP:
            _compile(name, args)
    if pool and not pool[3]:
        result = result[0], _as_the_device_gives(result[1], args, rank=int(pool[2]), adaptive=bool(pool[1]))
    if state.queue_is_closed or state.queued_error:
        return tuple(map(_never_written, result)) if isinstance(result, tuple) else _never_written(result, name)
    return result


def require_aclop(name: str) -> None:
    if state.has_only_aclnn():
        _raise(
            f"Current device only support aclnn operator, but current operator {name} do not have aclnn implementation"
        )


def _formats(args: Sequence[Any]) -> list[Format]:
    return [get_npu_format(each) for each in args if isinstance(each, Tensor) and not each.is_cpu]


def _route(name: str, args: Sequence[Any]) -> str:
    if antialiased := _ANTIALIASED.fullmatch(name):
        return ACLNN if _fits_antialiasing(args, antialiased[1], backward=bool(antialiased[2])) else CPU
    if _ONLY_IN_ACLNN.match(name) or state.has_only_aclnn():
        return ACLNN
    if name.startswith("convolution"):
        is_3d = args[2 if name.endswith("backward") else 1].dim() == 5
        is_old = state.keeps_internal_formats() or state.is_on(JIT_COMPILE)
        return ACLOP if is_old and not is_3d and not state.is_on(COMPATIBLE_IMPL) else ACLNN
    return ACLOP if state.is_on(JIT_COMPILE) or any(map(is_internal, _formats(args))) else ACLNN


def _fits_antialiasing(args: Sequence[Any], mode: str, *, backward: bool) -> bool:
    resized, sizes = args[1], (args[2] if backward else args[0].shape)[2:]
    factors = [*args[4 if backward else 3 :], None, None]
    scales = [1 / factor if factor else size / new for size, new, factor in zip(sizes, resized, factors)]
    if state.is_before_910b():
        return False
    if not backward:
        return max(scales) <= 50
    return min(scales) >= 0.02 if mode == "bilinear" else min(scales) >= 0.03 and max(resized) <= 8192


def _check_limits(name: str, args: Sequence[Any], route: str) -> None:
    x, formats = args[0], _formats(args)
    if _ONLY_IN_ACLNN.match(name) and any(map(is_internal, formats)):
        _raise(f"Current operator {name} do not support internal format. ")
    if route == ACLOP and Format.NHWC in formats:
        _refuse(name, "E60005: the shape does not fit the format NHWC.", at_once=False)
    if route == ACLOP and name == "adaptive_max_pool2d" and any(n % m for n, m in zip(x.shape[-2:], args[1]) if m):
        _raise("H and W must be divisible", "ERR01001 OPS invalid parameter")
    if route == ACLOP and name == "_adaptive_avg_pool3d" and math.prod(args[1]) != 1:
        _raise("adaptive_avg_pool3d only support D=1 && H=1 && W=1 current!", "ERR01001 OPS invalid parameter")
    if "pool" in name and x.dtype in _CANN_DTYPES:
        _refuse(name, f"EZ1001: Tensor self not implemented for DT_{_CANN_DTYPES[x.dtype]}.")
    elif name.endswith("_with_indices") and len(args) > 4 and any(each != 1 for each in args[4]):
        _refuse(name, "EZ1001: The value of dilation must be 1.")


def _stamp(code: str) -> str:
    return f"\n[ERROR] {time.strftime('%Y-%m-%d-%H:%M:%S')} (PID:{os.getpid()}, Device:0, RankID:-1) {code}"


def _raise(words: str, code: str = "ERR00007 PTA feature not supported") -> NoReturn:
    raise RuntimeError(words + _stamp(code))


def _refuse(name: str, reason: str, *, at_once: bool = True) -> None:
    """CANN's refusal. aclnn checks a call before it is queued, unless the queue is at its second level."""
    level = "0" if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1" else os.environ.get("TASK_QUEUE_ENABLE", "1")
    stamp, kernel = _stamp("ERR00100 PTA call acl api failed"), "aclnn" + name.title().replace("_", "")
    if level == "0" or (level == "1" and at_once):
        raise RuntimeError(
            f"operator():op_api.cpp:1 NPU function error: call {kernel} failed, error code is 161002{stamp}.\n{reason}"
        )
    if not state.queue_is_closed:
        state.queued_error = (
            "The Inner error is reported as above. The process exits for this inner error, and the current working "
            f"operator name is {kernel}.\nSince the operator is called asynchronously, the stacktrace may be "
            f"inaccurate.\nNote: ASCEND_LAUNCH_BLOCKING=1 makes it accurate, and slower.{stamp}.\n{reason}"
        )


def _compile(name: str, args: Sequence[Any]) -> None:
    key = (name, *((each.shape, each.dtype) if isinstance(each, Tensor) else str(each) for each in args))
    if key not in _compiled:
        _compiled.add(key)
        time.sleep(state.settings.compile_seconds)


def _as_the_device_gives(indices: Tensor, args: Sequence[Any], *, rank: int, adaptive: bool) -> Tensor:
    if adaptive and (rank == 2 or state.has_only_aclnn()):
        return indices
    if rank == 3 or state.is_on(COMPATIBLE_IMPL) or state.has_only_aclnn():
        return indices.int()
    window = math.prod(args[1]) if len(args[1]) == 2 else args[1][0] ** 2
    blocks = math.ceil(math.prod(indices.shape[-2:]) / 16) + 1
    mask = torch.zeros(*indices.shape[:-2], window, 32 * blocks, dtype=torch.int8)
    mask.untyped_storage().positions = indices  # type: ignore[attr-defined]  # the backward pass reads them here
    return mask


def _never_written(result: Any, name: str = "") -> Any:
    if not isinstance(result, Tensor) or name.endswith("_") or result.dtype == torch.int64:
        return result
    garbage = torch.full((result.numel() * result.element_size(),), _DROPPED, dtype=torch.uint8)
    return garbage.view(result.dtype).view(result.shape) if result.numel() else result
