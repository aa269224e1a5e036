"""Assembles the stand-in `torch_npu` in `sys.modules`. No such package exists on disk, to shadow a real one."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

from opconform.simulator import formats, runtime, vendor
from opconform.simulator.state import state
from opconform.simulator.testing import common_utils, decorator, testcase
from opconform.version import __version__

NAME = "torch_npu"

_TENSOR_TYPES = [
    f"{kind}Tensor" for kind in ("Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
]


def publish() -> ModuleType:
    for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
        del sys.modules[name]  # what a failed import of the real package left behind

    casts = {"npu_format_cast": formats.npu_format_cast, "npu_format_cast_": formats.npu_format_cast_}
    operators = {name: vendor.overridable(operator) for name, operator in vendor.OPERATORS.items()}
    root = _add(
        NAME,
        __version__=f"{__version__}+simulated",
        __getattr__=_missing_operator,
        Format=formats.Format,
        get_npu_format=formats.get_npu_format,
        **casts,
        **operators,
    )
    _publish_in_torch_ops({**casts, **operators, "get_npu_format": formats.get_npu_format})
    for name, method in {**casts, "npu_transpose": vendor.npu_transpose}.items():
        setattr(torch.Tensor, name, method)

    _add(f"{NAME}._C", _npu_getOption=_get_option, _npu_setOption=runtime.set_option)
    _add(f"{NAME}.npu", **_contents(runtime), **{name: _typed_tensor(name) for name in _TENSOR_TYPES})
    sys.modules["torch.npu.amp"] = _add(
        f"{NAME}.npu.amp", autocast=_autocast, GradScaler=partial(torch.GradScaler, "npu")
    )
    _add(
        f"{NAME}.npu.utils",
        get_cann_version=_no_cann_version,
        _is_gte_cann_version=lambda *_, **__: True,
        is_support_inf_nan=lambda: not state.is_before_910b(),
    )
    _add(f"{NAME}.utils", get_cann_version=_no_cann_version)
    _add(f"{NAME}.testing")
    _add(f"{NAME}.testing.testcase", **_contents(testcase))
    _add(f"{NAME}.testing.common_utils", **_contents(common_utils))
    _add(f"{NAME}.testing.decorator", **_contents(decorator))
    _add(f"{NAME}.testing.common_distributed", skipIfUnsupportMultiNPU=common_utils.skipIfUnsupportMultiNPU)
    return root


def _publish_in_torch_ops(operators: dict[str, Any]) -> None:
    """`torch.ops.npu.NAME` is another spelling of `torch_npu.NAME`."""
    namespace = ModuleType("torch.ops.npu")
    vars(namespace).update(operators, __getattr__=_missing_operator)
    vars(torch.ops)["npu"] = namespace


def _contents(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("__")}


def _add(name: str, /, **contents: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


def _autocast(enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> torch.autocast:
    return torch.autocast("npu", dtype, enabled, cache_enabled)


def _typed_tensor(name: str) -> Callable[..., torch.Tensor]:
    def make(*args: Any) -> torch.Tensor:
        return getattr(torch, name)(*args).to("npu")

    make.__name__ = name
    return make


def _get_option(name: str) -> bytes | None:
    return state.options[name].encode() if name in state.options else None


def _no_cann_version(module: str = "CANN") -> str:
    return ""


def _missing_operator(name: str) -> Callable[..., NoReturn]:
    if not name.startswith(("npu_", "_npu_")):
        raise AttributeError(f"the simulated torch_npu has no attribute {name!r}")

    def skip(*args: Any, **kwargs: Any) -> NoReturn:
        state.missing.append(f"torch_npu.{name} is a vendor operator that the simulator does not have")
        raise unittest.SkipTest(state.missing[-1])

    return skip
