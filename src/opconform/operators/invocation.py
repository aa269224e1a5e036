"""A call as the self-test's kernels see it, and the wrapper that gives such a kernel torch's signature."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import cycle, islice, repeat
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, TensorSpec, tensors_among
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.declaration.operator import INPLACE
from opconform.declaration.readers import per_axis
from opconform.declaration.registry import get_operator
from opconform.numerics.evaluation import Operands
from opconform.operators.invoke import Kernel, spelled_arguments
from opconform.operators.reference import widened_dtypes
from opconform.operators.registry import get_reference
from opconform.tensors.values import DTYPE_NAMES, TORCH_DTYPES


class Invocation:
    """One call of a fault or an alternative. Each argument is an attribute, such as `call.input`."""

    def __init__(self, op: str, args: Arguments, memory: dict[Any, Any], out: Any = None) -> None:
        self.op = op
        self.args = args
        #: Lasts from call to call, for faults that keep state.
        self.memory = memory
        #: The caller's `out=`, or the tensor of a call in place. It is filled afterwards, unless the kernel returns it.
        self.out = out
        #: New values for the arguments that the operator updates. `wide` sets them, and they are written last.
        self.updates: dict[str, Tensor] = {}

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
        reference = get_reference(self.op)
        args = reference.settled({**self.args, **changes})
        wide = {name: _widened(value) for name, value in args.items()}
        updated = reference.operator.updated(args).values()
        wide |= {name: wide[name].clone() for name in updated}
        result = reference.compute(widened_dtypes(wide))
        self.updates = {name: wide[name] for name in updated}
        # As with the arguments, this keeps a strided gradient from torch's backward kernels.
        return _widened(result)

    def correct(self, **changes: Any) -> Any:
        """The right result, rounded once, with some arguments changed. It can be differentiated."""
        result, dtypes = self.wide(**changes), self._result_dtypes()
        rounded = [
            self.unshared(each.to(dtype) if each.is_floating_point() and dtype.is_floating_point else each)
            for each, dtype in zip(several(result), dtypes)
        ]
        return tuple(rounded) if isinstance(result, tuple) else rounded[0]

    def _result_dtypes(self) -> Iterable[torch.dtype]:
        operator, tensors = get_operator(self.op), tensors_among(self.args, Tensor)
        if all(each.dtype in (None, operator.main_variable, "i64") for each in operator.results.values()):
            dtype = operator.main_dtype(self.args)
            return repeat(TORCH_DTYPES.get(dtype, dtype))
        specs = {name: TensorSpec(DTYPE_NAMES[each.dtype], tuple(each.shape)) for name, each in tensors.items()}
        results = operator.result_specs(operator.canonical(spelled_arguments(self.args, specs)))
        return [TORCH_DTYPES[each.dtype] for each in results.values() if each.returned]

    def unshared(self, result: Tensor) -> Tensor:
        """`result`, or a copy if it lies in the memory of an argument."""
        address = result.untyped_storage().data_ptr()
        is_shared = any(tensor.untyped_storage().data_ptr() == address for tensor in self.tensors)
        return result.clone() if is_shared else result


Implementation = Callable[[Invocation], Any]


def as_kernel(op: str, implementation: Implementation, memory: dict[Any, Any]) -> Kernel:
    """`implementation` as a function with the signature of torch's, and with the keyword `out`."""

    def kernel(*positional: Any, out: Any = None, **keywords: Any) -> Any:
        operator = get_operator(op)
        args = operator.bind(positional, keywords)
        get_reference(op).check(Operands(args))  # in float64 every dtype would do
        if (written := operator.destination(args)) is not None:  # it runs as a call with out=
            out, args = args[written], {**args, written: args[written].clone()}
            args |= {INPLACE: False} if INPLACE in args else {}
        call = Invocation((operator.original or operator).name, args, memory, out)
        result = implementation(call)
        for name, values in call.updates.items():
            args[name].detach().copy_(values.detach())
        if out is None:
            return result
        if written is not None:
            return out if result is out else out.copy_(result)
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
