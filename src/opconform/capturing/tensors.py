"""What a case line says of a real tensor: its layout, the range of its values, or a file that holds them."""

from __future__ import annotations

import hashlib
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch as functorch

from opconform.cases.geometry import geometry
from opconform.cases.model import Fill, TensorSpec
from opconform.cases.vocabulary import DTYPES, LAYOUTS, NPU_FORMATS
from opconform.errors import CaseError
from opconform.tensors.values import DTYPE_NAMES

#: Bytes. A dense tensor that starts off such a boundary is `offset`.
ALIGNMENT = 16
RANGE_DIGITS = 2
_BLOCKED_FORMATS = {code: name for name, code in NPU_FORMATS.items() if name.startswith(("fractal", "nc1", "ndc1"))}


class OtherDtype(CaseError):
    """A dtype that case lines lack."""


class Unreadable(Exception):
    """A tensor that only stands for the one that a kernel gets."""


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
        raise Unreadable("its tensors are batched by vmap")
    for layer in wrappers(tensor):
        tensor = functorch.get_unwrapped(layer)
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):  # reading a DTensor could wait for other ranks
        raise Unreadable(f"it has a {type(tensor).__name__}")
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
    # The strides of size-1 dimensions place nothing, but kernels read them to tell channels-last: exact matches first.
    for axes in (range(len(shape)), [axis for axis, size in enumerate(shape) if size > 1 and 0 not in shape]):
        for name, steps in named.items():
            if all(steps[axis] == strides[axis] for axis in axes):
                unaligned = name == "contiguous" and tensor.storage_offset() * tensor.element_size() % ALIGNMENT
                return TensorSpec(dtype, shape, "offset" if unaligned else name)
    return TensorSpec(dtype, shape, "strides", strides=strides)


@dataclass
class Range:
    """The finite values that one argument has held, over all the calls."""

    low: float = math.inf
    high: float = -math.inf
    non_finite: bool = False

    def add(self, tensor: Tensor) -> None:
        if not tensor.numel() or tensor.is_meta:
            return
        low, high = tensor.min().item(), tensor.max().item()
        if math.isfinite(low) and math.isfinite(high):
            self.low, self.high = min(self.low, low), max(self.high, high)
        else:
            self.non_finite, values = True, tensor.cpu()
            self.add(values[values.isfinite()])

    def fill(self, dtype_name: str) -> Fill | None:
        dtype = DTYPES[dtype_name]
        if self.low > self.high:
            return None
        if not dtype.is_float:
            return Fill("ints", (self.low, self.high))
        if self.low == self.high:
            return Fill("values", (self.low if dtype_name == "f64" else _shortest(self.low),))
        # More digits for a narrow range far from zero, where the narrowness is what troubles a kernel.
        narrowness = max(-self.low, self.high) / (self.high - self.low)
        digits = RANGE_DIGITS + int(math.log10(max(narrowness, 1)))
        low, high = _rounded(self.low, digits, ROUND_FLOOR), _rounded(self.high, digits, ROUND_CEILING)
        return Fill("uniform", (max(low, dtype.lowest), min(high, dtype.highest)))


def _shortest(value: float) -> float:
    """The fewest digits that read back as the same float32, unless they would lie outside its range."""
    short = float(str(np.float32(value)))
    return short if abs(value) < DTYPES["bf16"].highest else value


def _rounded(value: float, digits: int, rounding: str) -> float:
    return float(Context(prec=digits, rounding=rounding).plus(Decimal(value))) + 0.0


def save_tensor(tensor: Tensor, folder: Path) -> Fill | None:
    """A .npy file named after its contents, so that shared tensors are stored once and nothing is overwritten."""
    if tensor.is_meta or not tensor.numel():
        return None
    values = tensor.detach().cpu()
    array = (values.float() if values.dtype == torch.bfloat16 else values).contiguous().numpy(force=True)
    digest = hashlib.blake2b(f"{array.dtype} {array.shape}".encode(), digest_size=8)
    digest.update(array.data)
    path = folder / f"{digest.hexdigest()}.npy"
    if not path.exists():
        folder.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        try:
            with unfinished.open("wb") as file:
                np.save(file, array, allow_pickle=False)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    return Fill("data", (f"{folder.name}/{path.name}",))
