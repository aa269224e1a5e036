"""A call as the self-test's kernels see it, and the wrapper that gives such a kernel torch's signature."""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.declaration.readers import per_axis
from opconform.declaration.registry import get_operator
from opconform.numerics.evaluation import Operands
from opconform.operators.invoke import Kernel
from opconform.operators.reference import widened_dtypes
from opconform.operators.registry import get_reference


class Invocation:
    """One call of a fault or an alternative. Each argument is an attribute, such as `call.input`."""

    def __init__(self, op: str, args: Arguments, memory: dict[Any, Any], out: Any = None) -> None:
        self.op = op
        self.args = args
        #: Lasts from call to call, for faults that keep state.
        self.memory = memory
        #: The caller's `out=`, or None. It is filled afterwards, unless the kernel returns this very tensor.
        self.out = out

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["args"][name]
        except KeyError:
            raise AttributeError(name) from None

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments, in order, with those inside a tuple or a list."""
        return [each for value in self.args.values() for each in several(value) if isinstance(each, Tensor)]

    def each(self, name: str, rank: int) -> tuple[Any, ...]:
        """A per-axis argument with an entry for each of `rank` axes. As in torch, `2` and `(2,)` mean all axes."""
        return tuple(islice(cycle(per_axis(self.args[name], rank)), rank))

    def npu_format(self, name: str | None = None) -> str | None:
        """The NPU format, such as "nc1hwc0", that the case gave this argument or else the first tensor."""
        return getattr(self.args[name] if name else self.tensors[0], "npu_format_name", None)

    def wide(self, **changes: Any) -> Any:
        """The right result in float64, with some arguments changed. It can be differentiated."""
        args = {name: _widened(value) for name, value in {**self.args, **changes}.items()}
        # As with the arguments, this keeps a strided gradient from torch's backward kernels.
        return _widened(get_reference(self.op).compute(widened_dtypes(args)))

    def correct(self, **changes: Any) -> Any:
        """The right result, rounded once, with some arguments changed. It can be differentiated."""
        dtype = self.tensors[0].dtype

        def rounded(result: Tensor) -> Tensor:
            was_widened = dtype.is_floating_point and result.is_floating_point()
            return self.unshared(result.to(dtype) if was_widened else result)

        result = self.wide(**changes)
        return tuple(map(rounded, result)) if isinstance(result, tuple) else rounded(result)

    def unshared(self, result: Tensor) -> Tensor:
        """`result`, or a copy if it lies in the memory of an argument."""
        address = result.untyped_storage().data_ptr()
        is_shared = any(tensor.untyped_storage().data_ptr() == address for tensor in self.tensors)
        return result.clone() if is_shared else result


Implementation = Callable[[Invocation], Any]


def as_kernel(op: str, implementation: Implementation, memory: dict[Any, Any]) -> Kernel:
    """`implementation` as a function with the signature of torch's, and with the keyword `out`."""

    def kernel(*positional: Any, out: Any = None, **keywords: Any) -> Any:
        args = get_operator(op).bind(positional, keywords)
        get_reference(op).check(Operands(args))  # in float64 every dtype would do
        result = implementation(Invocation(op, args, memory, out))
        if out is None:
            return result
        for target, values in zip(several(out), several(result), strict=True):
            if values is not target:
                target.resize_(values.shape).copy_(values)  # as in torch, one of the right shape keeps its strides
        return out

    return kernel


def several(value: Any) -> tuple[Any, ...]:
    """The members of a tuple or a list, or else the value alone."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def tagged(tensor: Tensor, code: int) -> Tensor:
    """`tensor`, marked as being in the NPU format with this code."""
    vars(tensor)["npu_format_name"] = next(name for name, each in NPU_FORMATS.items() if each == code)
    return tensor


def _widened(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_widened, value))
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float64 if value.is_floating_point() else value.dtype
    # A flat copy in between makes the strides, and those of the gradient, the ordinary ones.
    return value.to(dtype).contiguous().view(-1).view(value.shape)
