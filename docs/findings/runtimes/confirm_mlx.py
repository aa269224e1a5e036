"""Confirms the findings of docs/runtimes.md on MLX alone: opconform takes no part, and nor does torch.

    python docs/findings/runtimes/confirm_mlx.py [FINDING ...]

Each runs in a process of its own, and prints MLX's answer beside the right one. It exits with 1 while any differ.
"""

import math
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

NAN, INF = math.nan, math.inf


class Finding(NamedTuple):
    name: str
    compute: Callable
    right: float
    rounding: float = 0  # how far from the right answer rounding alone could put MLX's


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


def in_steps(function, *arrays):
    """How many results differ from the same computation in float32, rounded once."""
    exact = function(*(each.astype(mx.float32) for each in arrays))
    return (function(*arrays) != exact.astype(arrays[0].dtype)).sum()


def half(*values):
    return mx.array(values, mx.float16)


def attention(query, key, value, mask=None):
    """Each tensor is one head."""
    return mx.fast.scaled_dot_product_attention(*(x[None, None] for x in (query, key, value)), scale=1, mask=mask)


def without_heads():
    x = mx.zeros((1, 0, 2, 4))
    return mx.fast.scaled_dot_product_attention(x, x, x, scale=1).sum()


def blocked_infinity(function):
    return mx.vjp(function, [mx.array(-1.0)], [mx.array(INF)])[1][0]


def addend_gradient(x):
    return mx.vjp(lambda addend: mx.addmm(addend, x, x, beta=0.3), [x], [x])[1][0]


def weight_gradient(x, bias):
    return mx.vjp(lambda weight: mx.addmm(bias, x, weight), [x[0]], [x])[1][0]


FINDINGS = [
    Finding("long-conv-gradient-crash", long_gradient, 1),
    Finding("cubic-skips-a-pixel", lambda: nn.Upsample(21, "cubic", align_corners=True)(row(0, 1))[0, -1], 1, 1e-5),
    Finding("integer-pool-padding", lambda: nn.MaxPool1d(2, 1, 1)(row(-5, dtype=mx.int16)), -5),
    Finding("max-pool-nan-gradient", lambda: gradient(nn.MaxPool1d(2), row(NAN, 1))[0, 1], 0),
    Finding("empty-scatter", empty_gradient, 0),
    Finding("empty-reshape", lambda: normalised(mx.zeros((0, 1, 1))).size, 0),
    Finding("float64-conv", lambda: mx.conv1d(row(0.1, dtype=mx.float64), row(1, dtype=mx.float64)), 0.1, 1e-15),
    Finding("float64-norm", lambda: normalised(row(0, 2, dtype=mx.float64))[0, 1], (1 + 1e-5) ** -0.5, 1e-15),
    Finding("float64-norm", lambda: nn.LayerNorm(2)(mx.array([0, 2], mx.float64))[1], (1 + 1e-5) ** -0.5, 1e-15),
    Finding("float64-resize", lambda: nn.Upsample(2, "linear", True)(row(0, 1, dtype=mx.float64))[0, 1], 1 / 3, 1e-15),
    Finding("half-mean-overflow", lambda: nn.AvgPool1d(2)(row(40000, 40000, dtype=mx.float16)), 40000),
    Finding("half-mean", lambda: rounded_otherwise(nn.AvgPool1d(3), wave(1, (1, 300, 1))), 0),
    Finding(
        "half-scatter-sums",
        lambda: gradient(nn.MaxPool1d(300, 1), row(*[0] * 299, 1, *[0] * 299, dtype=mx.bfloat16)).max(),
        300,
    ),
    Finding("half-norm", lambda: half_norm(nn.GroupNorm(1, 64, pytorch_compatible=True)), 0),
    Finding("half-norm", lambda: half_norm(nn.LayerNorm(64)), 0),
    Finding("float64-norm", lambda: mx.fast.rms_norm(mx.array([1, 2], mx.float64), None, 0)[0], 2.5**-0.5, 1e-15),
    Finding("half-norm", lambda: half_norm(nn.RMSNorm(64)), 0),
    Finding("half-batch-norm", lambda: nn.BatchNorm(1, affine=False)(half([300], [-300])), 1, 1e-3),
    Finding("half-steps", lambda: nn.hardswish(half(20000)), 20000),
    Finding(
        "half-steps", lambda: in_steps(lambda x, y: nn.losses.mse_loss(x, y, "none"), wave(1, (64,)), wave(2, (64,))), 0
    ),
    Finding("half-steps", lambda: mx.linalg.norm(half(300, 400)), 500),
    Finding("half-cumsum", lambda: mx.cumsum(mx.ones(300, mx.bfloat16))[-1], 300),
    Finding("half-steps", lambda: mx.sigmoid(half(-12)), 1 / (1 + math.exp(12)), 1e-7),
    Finding(
        "half-attention-scores",
        lambda: attention(half([1, 1]), half([4096, 0], [4096, 1]), half([0], [1])),
        1 / (1 + math.exp(-1)),
        1e-3,
    ),
    Finding("attention-without-heads-crash", without_heads, 0),
    Finding(
        "fully-masked-row", lambda: attention(half([1]), half([1], [1]), half([2], [4]), mx.array([False, False])), 0
    ),
    Finding("leaky-relu-as-maximum", lambda: nn.leaky_relu(mx.array(1.0), 2), 1),
    Finding("gradient-at-a-tie", lambda: gradient(lambda x: mx.maximum(x, 1), mx.array(1.0)), 0.5),
    Finding("gradient-by-mask", lambda: blocked_infinity(lambda x: mx.where(x > 0, x, 0)), 0),
    Finding("gradient-squares-the-divisor", lambda: gradient(lambda x: 300 / x, half(300)), -1 / 300, 1e-5),
    Finding("floor-of-a-rounded-quotient", lambda: mx.floor_divide(mx.array(1.0), mx.array(0.1)), 9),
    Finding("pow-gradient-at-zero", lambda: gradient(lambda x: mx.power(x, 0), mx.array(0.0)), 0),
    Finding("norm-gradient-at-zero", lambda: gradient(mx.linalg.norm, mx.zeros(2)), 0),
    Finding("negative-integer-exponent", lambda: mx.power(mx.array(1), mx.array(-1)), 1),
    Finding("exp-overflows-early", lambda: mx.exp(mx.array(88.5)), math.exp(88.5), 1e34),
    Finding("erf-absolute-error", lambda: mx.erf(mx.array(2.0**-20)), math.erf(2**-20), 1e-11),
    Finding("sine-near-its-zeros", lambda: mx.sin(mx.array(52174.0 * 2)), math.sin(52174 * 2), 1e-11),
    Finding("empty-reduction-raises", lambda: mx.logsumexp(mx.zeros((0, 3)), 1).size, 0),
    Finding(
        "addmm-without-terms-keeps-nan",
        lambda: mx.addmm(mx.array([[NAN]]), mx.zeros((1, 0)), mx.zeros((0, 1)), beta=0),
        0,
    ),
    Finding("empty-reshape", lambda: mx.addmm(mx.ones(1), mx.zeros((2, 3, 0)), mx.zeros((0, 1))), 1),
    Finding("addmm-half-scales", lambda: in_steps(addend_gradient, wave(1, (8, 8))), 0),
    Finding("linear-gradient-by-matrix", lambda: in_steps(weight_gradient, wave(1, (4, 8, 8)), wave(2, (4, 8, 8))), 0),
    Finding("empty-reshape", lambda: nn.InstanceNorm(1)(mx.zeros((0, 2, 1))).size, 0),
    Finding("empty-scatter", lambda: mx.zeros(0).at[mx.zeros(0, mx.int32)].add(mx.zeros(0)).size, 0),
    Finding("empty-reduction-raises", lambda: mx.argmax(mx.zeros((0, 3)), 1).size, 0),
    Finding("half-scatter-sums", lambda: mx.zeros(1, mx.bfloat16).at[mx.zeros(300, mx.int32)].add(1), 300),
    Finding("half-mean-overflow", lambda: nn.losses.mse_loss(half(200, 200), half(0, 0)), 40000),
    Finding("gradient-at-a-tie", lambda: gradient(nn.leaky_relu, mx.array(0.0)), 0.01, 1e-8),
    Finding("half-steps", lambda: gradient(nn.hardswish, mx.array(2.984375, mx.bfloat16)), 1.495, 0.02),
    Finding("gradient-by-mask", lambda: blocked_infinity(nn.relu), 0),
]


def answer(index):
    mx.disable_compile()  # which would need a C++ compiler for the activations
    result = FINDINGS[index].compute()
    return np.array(result.astype(mx.float64)).flatten()[0] if isinstance(result, mx.array) else result


if __name__ == "__main__":
    names = list(dict.fromkeys(finding.name for finding in FINDINGS))
    if set(sys.argv[1:]) - set(names):
        print(f"{__doc__}\nFindings: {', '.join(names)}", file=sys.stderr)
        sys.exit(2)
    confirmed = False
    for index, (name, _, right, rounding) in enumerate(FINDINGS):
        if name not in (sys.argv[1:] or names):
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                got = process.submit(answer, index).result()
                differs = not abs(got - right) <= rounding
            except BrokenProcessPool:
                got, differs = "a crash", True
            except ValueError as error:
                got, differs = f"ValueError: {error}", True
        confirmed |= differs
        print(f"{name}: {'CONFIRMED' if differs else 'right'}; MLX gives {got}, and {right} is right")
    sys.exit(int(confirmed))
