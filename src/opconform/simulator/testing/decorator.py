"""`torch_npu.testing.decorator`: one test for each dtype and format."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from itertools import product
from typing import Any

import torch

Test = Callable[..., Any]


def Dtypes(*dtypes: torch.dtype) -> Callable[[Test], Test]:
    if not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
        raise RuntimeError(f"not all of {dtypes} are torch dtypes")
    return _marker("dtypes", dtypes)


def Formats(*formats: int) -> Callable[[Test], Test]:
    return _marker("formats", formats)


def _marker(attribute: str, values: tuple[Any, ...]) -> Callable[[Test], Test]:
    if not values:
        raise RuntimeError(f"no {attribute} given")

    def mark(test: Test) -> Test:
        setattr(test, attribute, values)
        return test

    return mark


def instantiate_tests(cls: type) -> type:
    """Replace each marked test by its variants, such as `test_add_float16_3`."""
    for name, test in list(vars(cls).items()):
        axes = {word: getattr(test, f"{word}s") for word in ("dtype", "format") if hasattr(test, f"{word}s")}
        if not axes:
            continue
        parameters = inspect.getfullargspec(test).args
        receivers = [_parameter_for(word, parameters) for word in axes]
        fixed = {"device": "npu"} if "device" in parameters else {}
        delattr(cls, name)
        for values in product(*axes.values()):
            variant = "_".join([name, *(str(value).removeprefix("torch.") for value in values)])
            setattr(cls, variant, _bound(test, variant, {**fixed, **dict(zip(receivers, values))}))
    return cls


def _parameter_for(word: str, parameters: list[str]) -> str:
    matches = [parameter for parameter in parameters if word in parameter]
    if len(matches) != 1:
        raise RuntimeError(f"exactly one of the parameters {parameters} must have {word!r} in its name")
    return matches[0]


def _bound(test: Test, name: str, arguments: dict[str, Any]) -> Test:
    @wraps(test)
    def variant(self: Any) -> Any:
        return test(self, **arguments)

    variant.__name__ = name
    return variant
