"""The elementwise operators on the simulated device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opconform.numerics.precision import HALVES
from opconform.operators.invoke import Kernel
from opconform.operators.simulated import Simulated


def _in_float32(name: str, when: Callable[..., object]) -> dict[str, Callable[[Kernel], Kernel]]:
    """For an operator and its twin. Unlike `Simulated.widened` it keeps the layout, and spares the other calls."""

    def mend(kernel: Kernel, in_place: bool) -> Kernel:
        def mended(*args: Any, **kwargs: Any) -> Any:
            if not when(*args, **kwargs):
                return kernel(*args, **kwargs)
            dtype = torch.result_type(args[0], args[:2][-1])
            target = args[0] if in_place else kwargs.get("out")
            if dtype not in HALVES or (target is not None and target.dtype != dtype):
                return kernel(*args, **kwargs)
            wide = [each.float() if isinstance(each, Tensor) else each for each in args]
            options = {key: each for key, each in kwargs.items() if key != "out"}
            options |= {"alpha": wide.pop()} if len(wide) > 2 else {}
            result = getattr(torch, name)(*wide, **options).to(dtype)
            if target is None:
                return result
            return (target if in_place or target.shape == result.shape else target.resize_(result.shape)).copy_(result)

        return mended

    return {name: lambda kernel: mend(kernel, False), f"{name}_": lambda kernel: mend(kernel, True)}


def _scales(input: Any, other: Any, alpha: Any = 1, **out: Any) -> bool:
    return alpha != 1


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


#: In halves the CPU rounds alpha's product, and the steps of rsqrt, floor division and some powers. Its erf loses
#: small values.
SIMULATED = Simulated(
    mended={
        **_in_float32("add", _scales),
        **_in_float32("sub", _scales),
        **_in_float32("div", lambda *args, **kwargs: kwargs.get("rounding_mode") == "floor"),
        **_in_float32("pow", lambda input, exponent, **out: not isinstance(exponent, Tensor)),
        **_in_float32("rsqrt", _always),
        **_in_float32("erf", _always),
    }
)
