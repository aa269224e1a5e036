"""A tensor's values, which depend on the seed and the case alone."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from opconform.cases.layouts import layout_of
from opconform.cases.model import Fill, TensorSpec
from opconform.cases.vocabulary import DTYPES
from opconform.errors import CaseError
from opconform.tensors import fills

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, dtype.torch_name) for name, dtype in DTYPES.items()}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

#: Each run of this many values has a generator of its own, so threads can draw them. Changing it changes the data.
DRAW = 2**18

RANDOM_FILLS: dict[str, Callable[..., Tensor]] = {
    function.__name__: function
    for function in (fills.uniform, fills.normal, fills.ints, fills.special, fills.spikes, fills.marks)
}
_UNIFORM = Fill("uniform", (-1, 1))
_local = threading.local()


def fill_of(spec: TensorSpec) -> Fill:
    dtype = DTYPES[spec.dtype]
    return spec.fill or (_UNIFORM if dtype.is_float else Fill("ints", (dtype.lowest, dtype.highest)))


def tensor_seed(seed: int, position: int, name: str, spec: TensorSpec) -> int:
    """Dtype and layout are left out, so that changing only those keeps the data."""
    return zlib.crc32(f"{seed} {position} {name} {spec.shape}".encode())


def draw(spec: TensorSpec, seed: int, start: int, count: int) -> Tensor:
    """`count` values in row-major order from element `start`, a multiple of DRAW."""
    fill, dtype = fill_of(spec), TORCH_DTYPES[spec.dtype]
    if fill.kind == "values":
        pattern = torch.tensor(fill.args, dtype=torch.float64 if spec.is_float else torch.int64).to(dtype)
        return pattern[torch.arange(start, start + count) % len(pattern)]
    if fill.kind == "data":
        return torch.from_numpy(np.array(_saved(spec, fill.args[0])[start : start + count])).to(dtype)
    if not hasattr(_local, "generator"):
        _local.generator = torch.Generator()
    generator = _local.generator.manual_seed(seed + start // DRAW)
    if fill is _UNIFORM and dtype != torch.float64 and count < DRAW:  # the same values, in fewer steps
        return torch.empty(count, dtype=torch.float32).uniform_(-1, 1, generator=generator).to(dtype)
    return RANDOM_FILLS[fill.kind](count, dtype, generator, *fill.args)


def _saved(spec: TensorSpec, path: str) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise CaseError(f"cannot read {path} as a .npy file of numbers: {error}") from None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub" or array.shape != spec.shape:
        raise CaseError(f"{path} does not hold numbers of shape {list(spec.shape)}")
    return array.reshape(-1)


def is_finite(spec: TensorSpec) -> bool:
    """Whether the fill rules out NaN and infinity."""
    return spec.fill is None or spec.fill.kind in ("uniform", "ints")


def is_spread(spec: TensorSpec) -> bool:
    """Whether the values are independent and far apart, so that a sum's roundings are too."""
    fill = fill_of(spec)
    if layout_of(spec.layout).name in ("expanded", "broadcast", "strides"):
        return False
    if fill.kind == "uniform":
        return 2 * (fill.args[1] - fill.args[0]) >= max(map(abs, fill.args))
    return fill.kind == "normal" and 4 * fill.args[1] >= abs(fill.args[0])
