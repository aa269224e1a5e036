"""Hears of the backward pass of one call, through a hook on its node of the autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from opconform.intercept.tensors import plain_tensor


def on_backward(
    output: Tensor,
    inputs: Mapping[str, Tensor],
    aside: Callable[[], AbstractContextManager[None]],
    hear: Callable[[Tensor, tuple[str, ...]], None],
) -> None:
    """Inside `aside()`, `hear` gets the incoming gradient and the names of the inputs whose gradients are computed."""
    shape, base = output.shape, output._base
    # An in-place change of a view cuts the view's own node out of the graph.
    is_fresh = base is not None and not any(base is each or base is each._base for each in inputs.values())
    held = base if base is not None and is_fresh and _long_axes(base) == _long_axes(output) else output
    position = held.output_nr
    # The graph holds these already, so the hook keeps no activation alive.
    sources = {name: each.grad_fn or each for name, each in inputs.items() if each.requires_grad}

    def hook(gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[position]) is not None:
            with aside():
                gradient = plain_tensor(gradient)
                wrt = tuple(name for name, source in sources.items() if _is_wanted(source))
                hear(gradient if gradient.shape == shape else gradient.reshape(shape), wrt or tuple(sources))

    if held.grad_fn is not None:
        held.grad_fn.register_prehook(hook)


def _long_axes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _is_wanted(source: Tensor | Node) -> bool:
    """`autograd.grad` and `backward(inputs=...)` skip the gradients that they do not need."""
    if isinstance(source, Tensor):
        if torch._C._functorch.is_functorch_wrapped_tensor(source):  # what torch.func differentiates by
            return True
        with torch.enable_grad():
            source = get_gradient_edge(source).node
    try:
        return bool(torch._C._will_engine_execute_node(source))
    except RuntimeError:  # torch's answer for a leaf whose gradient autograd.grad returns
        return True
