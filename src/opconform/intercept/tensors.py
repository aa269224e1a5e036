"""Reads a program's tensors: what lies under the wrappers of `torch.func`, and their dtype and layout."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch as functorch

from opconform.cases.geometry import geometry
from opconform.cases.layouts import PERMUTED, Layout
from opconform.cases.model import TensorSpec
from opconform.cases.vocabulary import LAYOUTS, NPU_FORMATS
from opconform.errors import CaseError
from opconform.numerics.precision import FP8
from opconform.tensors.values import DTYPE_NAMES

#: Bytes. A dense tensor that starts off such a boundary is `offset`.
ALIGNMENT = 16
_DENSE_LAYOUTS = ("contiguous", "channels_last", "transposed")
_BLOCKED_FORMATS = {code: name for name, code in NPU_FORMATS.items() if name.startswith(("fractal", "nc1", "ndc1"))}


class OtherDtype(CaseError):
    """A dtype that case lines lack."""


class UnreadableTensor(Exception):
    """A tensor that only stands for the one that a kernel gets, or that cannot be had."""


def wrappers(tensor: Tensor) -> Iterator[Tensor]:
    """The layers that `torch.func` has put around a tensor, from the outside."""
    while functorch.is_functorch_wrapped_tensor(tensor):
        yield tensor
        tensor = functorch.get_unwrapped(tensor)


def is_rewritten(tensor: Tensor) -> bool:
    """Whether `vmap` or `functionalize` will turn a call on it into other calls."""
    return functorch.is_legacy_batchedtensor(tensor) or not all(map(functorch.is_gradtrackingtensor, wrappers(tensor)))


def plain_tensor(tensor: Tensor) -> Tensor:
    """Without the layers of `torch.func.grad`, which have no storage."""
    if is_rewritten(tensor):
        raise UnreadableTensor("its tensors are batched by vmap")
    for layer in wrappers(tensor):
        tensor = functorch.get_unwrapped(layer)
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):  # reading a DTensor could wait for other ranks
        raise UnreadableTensor(f"it has a {type(tensor).__name__}")
    return tensor


def describe_tensor(tensor: Tensor) -> TensorSpec:
    """With a named layout where one puts every element in the same place."""
    if tensor.dtype not in DTYPE_NAMES:
        raise OtherDtype(f"on {str(tensor.dtype).removeprefix('torch.')}")
    dtype, shape, strides = DTYPE_NAMES[tensor.dtype], tuple(map(int, tensor.shape)), tuple(tensor.stride())
    torch_npu = sys.modules.get("torch_npu") if tensor.device.type == "npu" else None
    if torch_npu and (blocked := _BLOCKED_FORMATS.get(int(torch_npu.get_npu_format(tensor)))):
        return TensorSpec(dtype, shape, blocked)
    named = {name: geometry(shape, name).strides for name, rank in LAYOUTS.items() if rank <= len(shape)}
    is_unaligned = bool(tensor.storage_offset() * tensor.element_size() % ALIGNMENT)
    # The strides of size-1 dimensions place nothing, but kernels read them to tell channels-last: exact matches first.
    for axes in (range(len(shape)), [axis for axis, size in enumerate(shape) if size > 1 and 0 not in shape]):
        for name, steps in named.items():
            if all(steps[axis] == strides[axis] for axis in axes):
                return TensorSpec(dtype, shape, str(Layout(name, (), is_unaligned and name in _DENSE_LAYOUTS)))
    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    if geometry(shape, permuted := str(Layout(PERMUTED, order, is_unaligned))).strides == strides:
        return TensorSpec(dtype, shape, permuted)
    return TensorSpec(dtype, shape, "strides", strides=strides)


def as_array(tensor: Tensor) -> np.ndarray:
    """The values in row-major order, for a .npy file. Dtypes that NumPy lacks become float32."""
    values = tensor.detach().cpu()
    return (values.float() if values.dtype in (torch.bfloat16, *FP8) else values).contiguous().numpy(force=True)
