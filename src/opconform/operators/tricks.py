"""Ways to go wrong that several faults share.

Each function that takes `when` gives the right result unless that is true, and leaves empty tensors alone. A fault
of the forward pass has a right backward pass, and the other way round. Both have right second derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from opconform.cases.names import GRADIENT
from opconform.declaration.registry import get_operator
from opconform.operators.invocation import Invocation

HALVES = (torch.float16, torch.bfloat16)
GITHUB = "https://github.com/"
TORCH_ISSUE = GITHUB + "pytorch/pytorch/issues/"
TORCH_PULL = GITHUB + "pytorch/pytorch/pull/"

Change = Callable[[Tensor], Tensor]


class _Splice(torch.autograd.Function):
    """Gives `values` forward, and hands `source` the gradient as `change` leaves it.

    A second derivative passes through as if `change` did nothing.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, values: Tensor, change: Change) -> Tensor:
        ctx.change, ctx.shape = change, source.shape
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with torch.no_grad():
            changed = fit(ctx.change(gradient.detach()), ctx.shape).to(gradient.dtype)
        if torch.is_grad_enabled():
            changed = _Splice.apply(gradient, changed, _unchanged)
        return changed, None, None


def _unchanged(gradient: Tensor) -> Tensor:
    return gradient


def values_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _with_values(result: Any, values: Tensor) -> Any:
    return (values, *result[1:]) if isinstance(result, tuple) else values


def has_empty_tensor(call: Invocation) -> bool:
    return any(tensor.numel() == 0 for tensor in call.tensors)


def wrong_output(call: Invocation, change: Change, *, when: object) -> Any:
    """The right output after `change`, which may work in place."""
    result = call.correct()
    right = values_of(result)
    if not when or right.numel() == 0 or has_empty_tensor(call):
        return result
    with torch.no_grad():
        wrong = change(right.detach().clone(memory_format=torch.contiguous_format)).to(right.dtype)
    return _with_values(result, _Splice.apply(right, wrong.detach(), _unchanged))


def wrong_gradient(call: Invocation, name: str, change: Callable[[Tensor, Tensor], Tensor], *, when: object) -> Any:
    """The gradient of the argument `name` is `change(right gradient, incoming gradient)`."""
    tensor = call.args[name]
    if not when or tensor is None or not tensor.requires_grad or has_empty_tensor(call):
        return call.correct()
    incoming: list[Tensor] = []

    def note(gradient: Tensor) -> Tensor:
        incoming[:] = [gradient]
        return gradient

    def spoil(right: Tensor) -> Tensor:
        if not incoming:  # a second derivative, which does not come through the output
            return right
        gradient = incoming.pop()
        return change(right.clone(memory_format=torch.contiguous_format), gradient) if gradient.numel() else right

    result = call.correct(**{name: _Splice.apply(tensor, tensor.detach(), spoil)})
    return _with_values(result, _Splice.apply(values_of(result), values_of(result).detach(), note))


def wrong_second_derivative(call: Invocation, name: str, change: Change, *, when: object) -> Any:
    """The gradient of `name` is right, but what is sent back through it goes through `change`."""
    tensor = call.args[name]
    if not when or not tensor.requires_grad or has_empty_tensor(call):
        return call.correct()
    alias = tensor.view_as(tensor)
    alias.register_hook(lambda first: _Splice.apply(first, first.detach(), change) if first.requires_grad else None)
    return call.correct(**{name: alias})


def _applied(call: Invocation, changes: dict[str, Any]) -> dict[str, Any]:
    """The arguments, detached, after `changes`: each a new value, or a function of the old one."""
    args = {name: value.detach() if isinstance(value, Tensor) else value for name, value in call.args.items()}
    return args | {name: change(args[name]) if callable(change) else change for name, change in changes.items()}


def output_with(call: Invocation, **changes: Any) -> Tensor:
    """The float64 output for changed arguments."""
    return values_of(call.wide(**_applied(call, changes)))


def gradient_with(call: Invocation, name: str, incoming: Tensor, **changes: Any) -> Tensor:
    """The float64 gradient of `name` for changed arguments."""
    args = _applied(call, changes)
    with torch.enable_grad():
        args[name] = args[name].double().clone().requires_grad_()
        output = values_of(call.wide(**args))
        return torch.autograd.grad(output, args[name], fit(incoming.double(), output.shape).contiguous())[0]


def forward_with(call: Invocation, *, when: object, **changes: Any) -> Any:
    """The forward pass sees changed arguments."""
    return wrong_output(call, lambda right: fit(output_with(call, **changes), right.shape), when=when)


def backward_with(call: Invocation, name: str, *, when: object, **changes: Any) -> Any:
    """The backward pass for `name` sees changed arguments. `gradient=` changes the incoming gradient."""
    read = changes.pop(GRADIENT, lambda incoming: incoming)

    def change(right: Tensor, incoming: Tensor) -> Tensor:
        seen = read(incoming)
        return gradient_with(call, name, seen, **changes) if changes or seen is not incoming else right

    return wrong_gradient(call, name, change, when=when)


def output_shape(call: Invocation) -> tuple[int, ...]:
    """Zeros stand for a shape that the arguments do not give."""
    return get_operator(call.op).output_shape(call.args) or (0,) * 5


def unwritten_output(call: Invocation, axis: int, start: int, *, when: object) -> Any:
    """From `start` on along `axis`, the output keeps what the allocator left there."""
    # Allocated first, so that it cannot inherit the block of a right intermediate result.
    buffer = call.tensors[0].new_empty(output_shape(call) if when else 0)
    return wrong_output(call, lambda right: _written(buffer, right, axis, start), when=when)


def unwritten_gradient(call: Invocation, name: str, axis: int, start: int, *, when: object) -> Any:
    """From `start` on along `axis`, the gradient of `name` keeps what the allocator left there."""
    buffer = call.args[name].new_empty(call.args[name].shape if when else 0)
    return wrong_gradient(call, name, lambda right, _: _written(buffer, right, axis, start), when=when)


def _written(buffer: Tensor, right: Tensor, axis: int, count: int) -> Tensor:
    buffer.narrow(axis, 0, count).copy_(right.narrow(axis, 0, count))
    return buffer


def fit(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor`, cropped or filled with zeros at the end of each axis."""
    if tuple(tensor.shape) == tuple(shape):
        return tensor
    fitted = tensor.new_zeros(tuple(shape))
    common = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, shape))
    fitted[common] = tensor[common]
    return fitted


def zeroed(tensor: Tensor, axis: int, start: int, stop: int | None = None) -> Tensor:
    """A copy with zeros in `start:stop` along `axis`."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    copy.movedim(axis, 0)[start:stop] = 0
    return copy


def has_tail(size: int, block: int) -> bool:
    """Whether there are whole blocks and then a part of one."""
    return size > block and size % block != 0


def without_tail(axis: int, block: int) -> Change:
    """Zeroes what follows the last whole block."""
    return lambda tensor: zeroed(tensor, axis, tensor.shape[axis] // block * block)


def wrapped(axis: int, limit: int) -> Change:
    """Reads through an index that wraps round at `limit`."""
    return lambda tensor: tensor.index_select(axis, torch.arange(tensor.shape[axis], device=tensor.device) % limit)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() >= 3 and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()


def is_transposed(tensor: Tensor) -> bool:
    return tensor.dim() >= 2 and not tensor.is_contiguous() and tensor.mT.is_contiguous()


def is_expanded(tensor: Tensor, axis: int = 0) -> bool:
    return tensor.shape[axis] > 1 and tensor.stride(axis) == 0


def extent(tensor: Tensor) -> int:
    """How many elements of storage lie from the first element to the last."""
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))


def as_dense(tensor: Tensor) -> Tensor:
    """The storage read as if the tensor were contiguous. Zeros stand for what lies beyond it."""
    storage = tensor.as_strided((extent(tensor),), (1,))
    return fit(storage, (tensor.numel(),)).view(tensor.shape)


def read_as_channels_last(tensor: Tensor) -> Tensor:
    """Contiguous storage under channels-last strides."""
    return tensor.view(tensor.movedim(1, -1).shape).movedim(-1, 1)


def dense_if(test: Callable[[Tensor], object]) -> Change:
    return lambda tensor: as_dense(tensor) if test(tensor) else tensor


def aligned_down(tensor: Tensor) -> Tensor:
    """The tensor read from the 16-byte boundary before its start."""
    offset = int(tensor.storage_offset())
    return tensor.as_strided(tensor.shape, tensor.stride(), offset - offset % (16 // tensor.element_size()))


def read_as(dtype: torch.dtype) -> Change:
    """The first bytes of a tensor, taken for as many values of a narrower dtype."""
    return lambda tensor: tensor.contiguous().view(-1).view(dtype)[: tensor.numel()].view(tensor.shape).to(tensor.dtype)


def as_tf32(tensor: Tensor) -> Tensor:
    """Rounded to 10 bits of mantissa."""
    bits = tensor.float().contiguous().view(torch.int32)
    return torch.where(tensor.isfinite(), ((bits + 0x1000) & ~0x1FFF).view(torch.float32), tensor.float())


def truncated(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded towards zero to a 16-bit type."""
    nearest = wide.to(dtype).contiguous()
    overshot = nearest.double().abs() > wide.abs()
    return (nearest.view(torch.int16) - overshot.to(torch.int16)).view(dtype)


def backward_summed_in_half(call: Invocation, name: str, axis: int, *, when: object) -> Any:
    """The gradient of `name` is added up over up to 16 stretches of the output's `axis`, and rounded after each."""

    def summed(right: Tensor, incoming: Tensor) -> Tensor:
        total, step = torch.zeros_like(right), math.ceil(incoming.shape[axis] / 16)
        for start in range(0, incoming.shape[axis], step):
            stretch = zeroed(zeroed(incoming, axis, 0, start), axis, start + step)
            total = (total + gradient_with(call, name, stretch)).to(right.dtype)
        return total

    return wrong_gradient(call, name, summed, when=when)


def every(call: Invocation, period: int) -> bool:
    """True once in `period` times that it is asked. Stands for bad luck in a race."""
    call.memory["count"] = call.memory.get("count", 0) + 1
    return call.memory["count"] % period == 0


def cache_key(call: Invocation, *omitted: str) -> Hashable:
    """The shapes, dtypes and arguments of the call, except those omitted."""
    args = {name: value for name, value in call.args.items() if name not in omitted}
    return call.op, repr([(v.shape, v.dtype, v.requires_grad) if isinstance(v, Tensor) else v for v in args.values()])


def last_cached(call: Invocation, key: Hashable, value: Any) -> Any:
    """What a cache with one entry gives: `value`, unless `key` was also the last key."""
    if call.memory.get("key") != key:
        call.memory.update(key=key, value=value)
    return call.memory["value"]


def stale(call: Invocation, name: str) -> Any:
    """The argument as a one-entry plan cache has it, whose key omits that argument."""
    call.correct()  # a call that is refused leaves no plan behind
    return last_cached(call, cache_key(call, name), call.args[name])
