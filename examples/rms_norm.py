"""A declared operator of your own, and a kernel for it. The declaration gives it a suite.

opconform run --op rms_norm --backend examples/rms_norm.py
"""

import torch

import opconform
from opconform.declaration import FLOATS, Independent, Number, Operator, Output, Reduced, SameAs, Tensor

RMS_NORM = Operator(
    "rms_norm",
    params={
        "input": Tensor("*rows features"),
        "weight": Tensor("features", "W", default=None),
        "eps": Number(1e-6, choices=(1e-3, 0.5)),
    },
    results={"output": Output("*rows features")},
    axes={"rows": Independent(), "features": Reduced(usual=(768, 4096))},
    dtypes={"T": FLOATS, "W": SameAs("T", or_for_halves="f32")},
)


def reference(input, weight=None, eps=1e-6):
    normalised = input * (input.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normalised if weight is None else normalised * weight


opconform.register_operator(RMS_NORM, reference, opconform.Steps())


def rms_norm(input, weight=None, eps=1e-6):
    """The kernel under test: float32 or better inside, and one rounding at the end."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    y = x / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
    return (y if weight is None else y * weight).to(input.dtype)
