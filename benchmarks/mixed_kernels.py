"""Several faults of the library in one kernel, and crashes, which the library lacks. fault_sets.py uses it."""

import math
import os

import torch

from opconform.faults.library import correct_kernel, get_variant

#: Each crashes a kernel whose first tensor meets its condition.
CRASHES = {
    "crash-on-17-channels": lambda x: x.dim() > 2 and x.shape[1] == 17,
    "crash-on-bf16-batch-of-3": lambda x: x.dim() > 2 and x.dtype == torch.bfloat16 and len(x) == 3 and x.shape[-1] > 4,
    "crash-on-rows-of-64": lambda x: x.dim() > 2 and x.shape[-1] > 0 and x.shape[-1] % 64 == 0,
    "crash-on-strided-f16": lambda x: x.dim() > 2 and x.dtype == torch.float16 and x.stride(-1) == 2,
}


def distance(got, right):
    if got.shape != right.shape or got.dtype != right.dtype:
        return math.inf
    differs = (got != right) & ~(got.isnan() & right.isnan())
    return (got[differs].double() - right[differs].double()).abs().nan_to_num(1e300, 1e300).sum().item()


def furthest(results):
    """Of tensors whose first is the right one."""
    return max(results, key=lambda each: distance(each.detach(), results[0].detach()))


class Mixture(torch.autograd.Function):
    """Each result is that of the kernel which gets it most wrong."""

    @staticmethod
    def forward(ctx, calls, *tensors):
        ctx.leaves = [each.detach().requires_grad_(each.requires_grad) for each in tensors]
        with torch.set_grad_enabled(any(ctx.needs_input_grad)):
            returned = [call(ctx.leaves) for call in calls]
        results = [each if isinstance(each, tuple) else (each,) for each in returned]
        ctx.outputs = [each[0] for each in results]
        chosen = tuple(furthest(column).detach() for column in zip(*results))
        return chosen if len(chosen) > 1 else chosen[0]

    @staticmethod
    def backward(ctx, gradient, *_):
        wanted = [leaf for leaf in ctx.leaves if leaf.requires_grad]
        outputs = [each for each in ctx.outputs if each.shape == gradient.shape and each.requires_grad]
        rows = [torch.autograd.grad(each, wanted, gradient, materialize_grads=True) for each in outputs]
        chosen = map(furthest, zip(*rows))
        return None, *(next(chosen) if leaf.requires_grad else None for leaf in ctx.leaves)


def mixed_kernel(op, names):
    crashes = [CRASHES[name] for name in names if name in CRASHES]
    kernels = [correct_kernel(op), *(get_variant(name).kernels()[op] for name in names if name not in CRASHES)]

    def kernel(*args, **keywords):
        if any(crashes_on(args[0]) for crashes_on in crashes):
            os.abort()
        given = {**dict(enumerate(args)), **keywords}
        places = [place for place, value in given.items() if torch.is_tensor(value)]

        def call_of(function):
            def call(tensors):
                values = given | dict(zip(places, tensors))
                return function(*(values[at] for at in range(len(args))), **{name: values[name] for name in keywords})

            return call

        return Mixture.apply(list(map(call_of, kernels)), *(given[place] for place in places))

    return kernel
