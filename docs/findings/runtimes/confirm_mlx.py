"""Confirms the findings of docs/runtimes.md on MLX alone: opconform takes no part, and nor does torch.

    python docs/findings/runtimes/confirm_mlx.py [FINDING ...]

Each runs in a process of its own, and prints MLX's answer beside the right one. It exits with 1 while any differ.
"""

import multiprocessing
import sys
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np

NAN = float("nan")


def row(*values, dtype=mx.float32):
    """One sample with one channel."""
    return mx.array(values, dtype).reshape(1, -1, 1)


def gradient(function, x):
    return mx.vjp(function, [x], [mx.ones_like(function(x))])[1][0]


def long_gradient():
    weight = mx.ones((1, 56248, 1))
    return gradient(lambda x: mx.conv1d(x, weight, padding=1), mx.ones((2, 56246, 1))).max()


def normalised(x, eps=1e-5):
    return nn.GroupNorm(1, 1, eps, affine=False, pytorch_compatible=True)(x)


def empty_gradient():
    return gradient(nn.Upsample((1, 0.5)), mx.zeros((0, 1, 2, 1))).size


def wave(step, shape):
    return mx.sin(mx.arange(int(np.prod(shape))) * step).astype(mx.bfloat16).reshape(shape)


def rounded_otherwise(layer, x):
    """How many results differ from the same computation in float32, rounded once."""
    got = layer(x)
    layer.set_dtype(mx.float32)
    return (got != layer(x.astype(mx.float32)).astype(x.dtype)).sum()


def half_norm(layer):
    layer.weight, layer.bias = wave(2, (64,)), wave(3, (64,))
    return rounded_otherwise(layer, wave(1, (1, 1, 64)))


#: MLX's answer, the right one, and how far apart rounding alone could put them.
FINDINGS = {
    "long-conv-gradient-crash": (long_gradient, 1, 0),
    "cubic-skips-a-pixel": (lambda: nn.Upsample(21, "cubic", align_corners=True)(row(0, 1))[0, -1], 1, 1e-5),
    "integer-pool-padding": (lambda: nn.MaxPool1d(2, 1, 1)(row(-5, dtype=mx.int16)), -5, 0),
    "max-pool-nan-gradient": (lambda: gradient(nn.MaxPool1d(2), row(NAN, 1))[0, 1], 0, 0),
    "empty-resize-gradient": (empty_gradient, 0, 0),
    "empty-group-norm": (lambda: normalised(mx.zeros((0, 1, 1))).size, 0, 0),
    "float64-conv": (lambda: mx.conv1d(row(0.1, dtype=mx.float64), row(1, dtype=mx.float64)), 0.1, 1e-15),
    "float64-group-norm": (lambda: normalised(row(0, 2, dtype=mx.float64))[0, 1], (1 + 1e-5) ** -0.5, 1e-15),
    "float64-layer-norm": (lambda: nn.LayerNorm(2)(mx.array([0, 2], mx.float64))[1], (1 + 1e-5) ** -0.5, 1e-15),
    "float64-resize": (lambda: nn.Upsample(2, "linear", True)(row(0, 1, dtype=mx.float64))[0, 1], 1 / 3, 1e-15),
    "half-mean-overflow": (lambda: nn.AvgPool1d(2)(row(40000, 40000, dtype=mx.float16)), 40000, 0),
    "half-mean": (lambda: rounded_otherwise(nn.AvgPool1d(3), wave(1, (1, 300, 1))), 0, 0),
    "half-gradient-sums": (
        lambda: gradient(nn.MaxPool1d(300, 1), row(*[0] * 299, 1, *[0] * 299, dtype=mx.bfloat16)).max(),
        300,
        0,
    ),
    "half-group-norm": (lambda: half_norm(nn.GroupNorm(1, 64, pytorch_compatible=True)), 0, 0),
    "half-layer-norm": (lambda: half_norm(nn.LayerNorm(64)), 0, 0),
}


def answer(name):
    result = FINDINGS[name][0]()
    return np.array(result.astype(mx.float64)).flatten()[0] if isinstance(result, mx.array) else result


if __name__ == "__main__":
    confirmed = False
    for name in sys.argv[1:] or FINDINGS:
        _, right, rounding = FINDINGS[name]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                got = process.submit(answer, name).result()
                differs = not abs(got - right) <= rounding
            except BrokenProcessPool:
                got, differs = "a crash", True
            except ValueError as error:
                got, differs = f"ValueError: {error}", True
        confirmed |= differs
        print(f"{name}: {'CONFIRMED' if differs else 'right'}; MLX gives {got}, and {right} is right")
    sys.exit(int(confirmed))
