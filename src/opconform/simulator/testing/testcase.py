"""`torch_npu.testing.testcase`: a `unittest.TestCase` whose assertions know tensors."""

from __future__ import annotations

import math
import os
import random
import unittest
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.numerics.rtol import RtolTally
from opconform.simulator.testing.common_utils import is_iterable, set_npu_device

_SCALARS = (Number, np.bool_)


def run_tests() -> None:
    unittest.main()


class TestCase(unittest.TestCase):
    _precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    @property
    def precision(self) -> float:
        return self._precision

    @precision.setter
    def precision(self, tolerance: float) -> None:
        self._precision = tolerance

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)  # torch_npu leaves NumPy unseeded; seeded, a failure can be repeated

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Compare by the rule of `RtolTally`. As in torch_npu, the rest of a longer sequence is ignored."""
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for expected, got in zip(x, y):
                self.assertRtolEqual(expected, got, prec, prec16, auto_trans_dtype, message)
            return
        if isinstance(x, Sequence) and isinstance(y, Tensor):
            x = torch.as_tensor(x, dtype=y.dtype)
        elif isinstance(x, Tensor) and isinstance(y, Sequence):
            y = torch.as_tensor(y, dtype=x.dtype)
        if isinstance(x, Tensor) != isinstance(y, Tensor):
            self._fail(f"cannot compare a {type(x).__name__} with a {type(y).__name__}", message)
        if auto_trans_dtype and isinstance(x, Tensor):
            x = x.to(y.dtype)
        tally = RtolTally(prec, prec16)
        tally.add(_on_cpu(x), _on_cpu(y))
        if failure := tally.failure():
            self._fail(failure, message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str | None = "",
        allow_inf: bool | None = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Equal within the absolute tolerance `prec`, through any nesting of containers."""
        if isinstance(prec, str):
            prec, message = None, prec
        tolerance = self.precision if prec is None else prec
        exact_dtype = self.exact_dtype if exact_dtype is None else exact_dtype
        for left, right in self._leaves(x, y, message):
            if isinstance(left, Tensor) and isinstance(right, Tensor):
                super().assertEqual(left.shape, right.shape, message)
                if exact_dtype:
                    super().assertEqual(left.dtype, right.dtype, message)
                self.assertLessEqual(_distance(left, right, bool(allow_inf)), tolerance, message)
            elif isinstance(left, _SCALARS) or isinstance(right, _SCALARS):
                self._assert_numbers_close(_number(left), _number(right), tolerance, bool(allow_inf), message)
            else:
                super().assertEqual(left, right, message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg, allow_inf)

    def assertNotEqual(self, x: Any, y: Any, prec: float | str | None = None, message: str | None = "") -> None:
        if isinstance(prec, str):
            prec, message = None, prec
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            super().assertNotEqual(x, y, message)
        elif x.shape == y.shape:
            self.assertGreaterEqual(_distance(x, y, True), self.precision if prec is None else prec, message)

    def assertTensorsSlowEqual(self, x: Tensor, y: Tensor, prec: float | None = None, message: str = "") -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        self.assertTrue(any(item is obj for item in iterable), "object not found in iterable")

    def assertWarns(self, call_fn: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """torch_npu's takes a function to call. unittest's form, with a category, works too."""
        if isinstance(call_fn, type | tuple):
            return super().assertWarns(call_fn, *args, **kwargs)
        return self.assertTrue(_warnings_of(call_fn), *args, **kwargs)

    def assertNotWarn(self, call_fn: Callable[[], Any], msg: str = "") -> None:
        self.assertFalse(_warnings_of(call_fn), msg)

    def _fail(self, reason: str, message: str | None) -> None:
        self.fail(f"{reason} : {message}" if message else reason)

    def _leaves(self, x: Any, y: Any, message: str | None) -> Iterable[tuple[Any, Any]]:
        """The pairs of corresponding items, once the containers around them are known to match."""
        if isinstance(x, dict) and isinstance(y, dict):
            keys = list if isinstance(x, OrderedDict) and isinstance(y, OrderedDict) else set
            super().assertEqual(keys(x), keys(y), message)
            x, y = list(x.values()), [y[key] for key in x]
        whole = any(isinstance(x, kind) and isinstance(y, kind) for kind in (Tensor, (str, bytes), set))
        if whole or not (is_iterable(x) and is_iterable(y)):
            yield x, y
            return
        super().assertEqual(len(x), len(y), message)
        for left, right in zip(x, y):
            yield from self._leaves(left, right, message)

    def _assert_numbers_close(self, x: Any, y: Any, tolerance: float, allow_inf: bool, message: str | None) -> None:
        if math.inf not in (abs(x), abs(y)):
            self.assertLessEqual(abs(x - y), tolerance, message)
        elif allow_inf:
            super().assertEqual(x, y, message)
        else:
            self._fail(f"expected finite numbers, but got {x} and {y}", message)


def _warnings_of(function: Callable[[], Any]) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(each.message) for each in caught]


def _number(value: Any) -> Any:
    """NumPy's floats stay, since the difference is taken in their precision."""
    return value.item() if isinstance(value, Tensor | np.integer | np.bool_) else value


def _on_cpu(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    return torch.from_numpy(np.require(value, requirements=("C", "W")))


def _distance(x: Tensor, y: Tensor, allow_inf: bool) -> float:
    """The largest difference between elements. NaNs match each other, and infinities do if allowed."""
    if not x.numel():
        return 0.0
    # The first operand's dtype decides, except that torch_npu widens a half on the CPU.
    dtype = torch.float32 if x.is_cpu and x.dtype in (torch.float16, torch.bfloat16) else x.dtype
    x, y = _on_cpu(x).to(dtype), _on_cpu(y).to(dtype)
    if not (x.is_floating_point() or x.is_complex()):
        x, y = x.long(), y.long()
    matching = (x.isnan() & y.isnan()) | ((x == y) & (x.isfinite() | allow_inf))
    return float((x - y).abs().masked_fill(matching, 0).nan_to_num(math.inf, math.inf).max())
