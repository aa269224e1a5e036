"""NPU storage formats. Here a format is a tag on a storage: the memory itself is never rearranged."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from opconform.simulator.state import state


class Format(IntEnum):
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33

    def __str__(self) -> str:
        return self.name


#: The plain format that each internal one gives way to.
_BASE_OF = {
    Format.NC1HWC0: Format.NCHW,
    Format.FRACTAL_Z: Format.NCHW,
    Format.FRACTAL_NZ: Format.ND,
    Format.NDHWC: Format.NCDHW,
    Format.NDC1HWC0: Format.NCDHW,
    Format.FRACTAL_Z_3D: Format.NCDHW,
}


def is_internal(npu_format: Format) -> bool:
    return npu_format in _BASE_OF


def fresh_format(rank: int) -> Format:
    return Format.NCHW if rank == 4 else Format.NCDHW if rank == 5 else Format.ND


def get_npu_format(tensor: Tensor) -> Format:
    return _storage(tensor).npu_format


def npu_format_cast(tensor: Tensor, acl_format: int | Tensor, customize_dtype: Any = None) -> Tensor:
    """The tensor in a format, or in that of another tensor. Between base formats it is retagged in place."""
    current, granted = get_npu_format(tensor), _granted(tensor, acl_format)
    if granted != current and (granted in _BASE_OF or current in _BASE_OF):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    _storage(tensor).npu_format = granted
    return tensor


def npu_format_cast_(tensor: Tensor, acl_format: int | Tensor, customize_dtype: Any = None) -> Tensor:
    _storage(tensor).npu_format = _granted(tensor, acl_format)
    return tensor


def _storage(tensor: Tensor) -> Any:
    if tensor.device.type != "npu":
        raise RuntimeError(f"Expected an NPU tensor, but this one is on {tensor.device}")
    return tensor.untyped_storage()


def _granted(tensor: Tensor, request: int | Tensor) -> Format:
    """The format that the device gives for a request."""
    try:
        wanted = get_npu_format(request) if isinstance(request, Tensor) else Format(request)
    except ValueError:
        raise RuntimeError(f"unknown NPU format {request!r}") from None
    if wanted not in _BASE_OF:
        return wanted
    base, rank = _BASE_OF[wanted], tensor.dim()
    if not state.keeps_internal_formats():
        state.warn_once("allow_internal_format is off, so tensors are given base formats in place of internal ones.")
        return base
    if wanted is Format.FRACTAL_NZ and rank < 2:
        return base
    if (base is Format.NCHW and rank > 4) or (base is Format.NCDHW and rank not in (0, 5)):
        raise RuntimeError(f"format {wanted.name} cannot hold a tensor of {rank} dimensions")
    return wanted
