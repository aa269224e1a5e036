"""`sim:FAULT`: one kernel of the library at work, with correct kernels for every other operator."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opconform.backends.base import Backend, Description, Script
from opconform.cases.model import Call, tensors_among
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.faults.library import correct_kernel, get_variant, tagged
from opconform.numerics.allowances import Allowances
from opconform.operators.invoke import Kernel
from opconform.operators.variants import Variant


class VariantBackend(Backend):
    """Its tensors stay on the CPU, where the library's kernels have float64. An NPU format is a tag on them."""

    host_copies = 6.0

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self._kernels = variant.kernels()

    def describe(self) -> Description:
        return Description(f"simulated NPU with the kernel {self.variant.name}", simulated=True)

    def kernel(self, call: Call) -> Kernel:
        if call.op not in self._kernels:
            self._kernels[call.op] = correct_kernel(call.op)
        return self._kernels[call.op]

    def cast(self, tensor: Tensor, npu_format: str) -> tuple[Tensor, str]:
        return tensor, npu_format

    def takes_out(self, call: Call) -> bool:
        return True

    def run(self, call: Call, arguments: dict[str, Any]) -> Any:
        for name, tensor in call.tensors.items():
            if tensor.layout in NPU_FORMATS:
                tagged(tensors_among(arguments, Tensor)[name], NPU_FORMATS[tensor.layout])
        return super().run(call, arguments)

    def script(self, call: Call) -> Script:
        setup = (
            "from opconform.faults.library import get_variant, tagged",
            f"kernels = get_variant({self.variant.name!r}).kernels()",
        )
        return Script("\n".join(setup), f"kernels[{call.op!r}]", "tagged({tensor}, {code})")


def open_simulated(argument: str | None, allow: Allowances) -> Backend:
    """The entry point for `sim`, `sim:INDEX`, `sim:CHIP` and `sim:FAULT`."""
    is_chip = (argument or "").lower().startswith("ascend")
    if argument and not (argument.isdecimal() or is_chip):
        return VariantBackend(get_variant(argument))
    from opconform.simulator.backend import SimBackend, with_quirks

    if argument and is_chip:
        return SimBackend(0, allow, with_quirks(argument))
    return SimBackend(int(argument or 0), allow)
