"""torch_npu's `assertRtolEqual` rule, which counts outliers instead of bounding each element."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

BLOCK_ELEMENTS = 1 << 18

_COUNTED_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64)
_COUNTED = (torch.float16, torch.float32, torch.float64, *_COUNTED_INTEGERS)


class RtolTally:
    """Judges one result, which may be added in parts.

    With p for the precision, it fails if more than a share p of the elements are off by more than p, and more than a
    share p are off by more than p relatively. The arithmetic is NumPy's in the tensors' own dtype, as in torch_npu:
    so integers wrap, and an infinity is an outlier even where both sides have it.
    """

    def __init__(self, prec: float = 1e-4, prec16: float = 1e-3) -> None:
        self._prec, self._prec16 = prec, prec16
        self._precision = prec
        self._elements = self._absolute_outliers = self._relative_outliers = 0
        self._mismatch: str | None = None
        #: Of the expected values: how many the rule can tell from zero, and whether the result strays from them.
        self._visible, self._strays = 0, False

    def add(self, expected: Tensor, got: Tensor) -> None:
        """Count a part of the result. Both tensors are on the CPU, with any strides."""
        if expected.shape != got.shape:
            self._note(f"shape {list(got.shape)}, expected {list(expected.shape)}")
        elif expected.dtype != got.dtype:
            self._note(f"dtype {got.dtype}, expected {expected.dtype}")
        elif expected.dtype not in (*_COUNTED, torch.bfloat16, torch.bool):
            self._note(f"the rule does not cover dtype {expected.dtype}")
        else:
            self._add_in_blocks(torch.atleast_1d(expected.detach()), torch.atleast_1d(got.detach()))

    def failure(self) -> str | None:
        """Why everything added so far fails, or None."""
        if self._mismatch:
            return self._mismatch
        allowed = self._elements * self._precision
        if min(self._absolute_outliers, self._relative_outliers) <= allowed:
            return None
        return (
            f"of {self._elements} elements, {self._absolute_outliers} have an absolute error and "
            f"{self._relative_outliers} a relative error above {self._precision:g}; {int(allowed)} may"
        )

    def is_vacuous(self) -> bool:
        """Whether zeros would pass as well as this result, which is not simply the expected one."""
        return self._strays and self._visible <= self._elements * self._precision

    def _note(self, mismatch: str) -> None:
        self._mismatch = self._mismatch or mismatch

    def _add_in_blocks(self, expected: Tensor, got: Tensor) -> None:
        if expected.numel() > BLOCK_ELEMENTS:
            axis = next(at for at, size in enumerate(expected.shape) if size > 1)
            for halves in zip(expected.chunk(2, axis), got.chunk(2, axis)):
                self._add_in_blocks(*halves)
        elif expected.dtype == torch.bool:
            if not torch.equal(expected, got):
                self._note("boolean elements differ")
        elif expected.dtype == torch.bfloat16:
            self._note_sizes(expected, got, self._prec16)
            if not torch.allclose(expected, got, rtol=self._prec16, atol=self._prec16):
                self._note(f"bfloat16 elements are not all within {self._prec16:g}, absolute plus relative")
        else:
            self._count(expected, got)

    def _note_sizes(self, expected: Tensor, got: Tensor, precision: float) -> None:
        self._visible += int((~(expected.abs() <= precision)).sum()) if precision < 1 else 0
        self._strays = self._strays or not torch.equal(expected, got)

    def _count(self, expected: Tensor, got: Tensor) -> None:
        self._precision, floor = (self._prec16, 6e-8) if expected.dtype == torch.float16 else (self._prec, 1e-9)
        self._note_sizes(expected, got, self._precision)
        wanted, found = expected.numpy(force=True), got.numpy(force=True)
        undefined = np.isnan(wanted)
        if not np.array_equal(undefined, np.isnan(found)):
            self._note("NaNs are in different places")
        with np.errstate(all="ignore"):
            error = np.abs(found - wanted)
            error[undefined] = 0
            relative = error / (np.maximum(np.abs(wanted), np.abs(found)) + floor)
            self._absolute_outliers += error.size - int(np.count_nonzero(error <= self._precision))
            self._relative_outliers += error.size - int(np.count_nonzero(relative <= self._precision))
        self._elements += error.size
