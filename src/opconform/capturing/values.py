"""What a case line says of a real tensor's values: their range, or a file that holds them."""

from __future__ import annotations

import hashlib
import math
import os
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from pathlib import Path

import numpy as np
from torch import Tensor

from opconform.cases.model import Fill
from opconform.cases.vocabulary import DTYPES
from opconform.intercept.tensors import as_array
from opconform.numerics.precision import FP8

RANGE_DIGITS = 2


@dataclass
class Range:
    """The finite values that one argument has held, over all the calls."""

    low: float = math.inf
    high: float = -math.inf
    non_finite: bool = False

    def add(self, tensor: Tensor) -> None:
        if not tensor.numel() or tensor.is_meta:
            return
        tensor = tensor.float() if tensor.dtype in FP8 else tensor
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
            return Fill("ints", (int(self.low), int(self.high)))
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
    array = as_array(tensor)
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
