"""The smallest model for each finding, with the torch call that it stands for. confirm.py runs them."""

from collections.abc import Callable
from math import inf, nan, pi
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from ml_dtypes import bfloat16

ORT, OV, BOTH = ("onnxruntime",), ("openvino",), ("onnxruntime", "openvino")


class Finding(NamedTuple):
    name: str
    runtimes: tuple[str, ...]
    inputs: list[np.ndarray]
    torch: Callable
    nodes: str
    constants: tuple[str, ...] = ()  # inputs that are part of the model
    opset: int = 22


def array(shape, *values, dtype=np.float32):
    return np.resize(np.array(values, dtype), shape)


def ints(name, *values):
    return f"{name} = Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> () "


def resize(sizes, attributes):
    return ints("sizes", *sizes) + f'y = Resize <{attributes}> (x, "", "", sizes)'


FINDINGS = [
    Finding(
        "max-pool-nan", BOTH, [array((1, 1, 2, 2), nan, 1, 2, 3)],
        lambda x: F.max_pool2d(x, 2),
        "y = MaxPool <kernel_shape = [2, 2]> (x)",
    ),
    Finding(
        "max-pool-minus-inf", BOTH, [array((1, 1, 2), -inf)],
        lambda x: F.max_pool1d(x, 2),
        "y = MaxPool <kernel_shape = [2]> (x)",
    ),
    Finding(
        "group-norm-variance", ORT, [array((1, 1, 2), 3000, 3000.5), array(1, 1)],
        lambda x, w: F.group_norm(x, 1, w, w),
        "y = GroupNormalization <num_groups = 1> (x, w, w)",
    ),
    Finding(
        "group-norm-empty", ORT, [array((0, 2, 3), 0), array(2, 1)],
        lambda x, w: F.group_norm(x, 1, w, w),
        "y = GroupNormalization <num_groups = 1> (x, w, w)",
    ),
    Finding(
        "layer-norm-empty", ORT, [array((3, 0), 0), array(0, 1)],
        lambda x, w: F.layer_norm(x, (0,), w),
        "y = LayerNormalization (x, w)",
    ),
    Finding(
        "output-padding", ORT, [array((1, 1, 2), 1, 2), array((1, 1, 2), 1, 10)],
        lambda x, w: F.conv_transpose1d(x, w, output_padding=1, dilation=2),
        "y = ConvTranspose <output_padding = [1], dilations = [2]> (x, w)",
    ),
    Finding(
        "wrap-empty", ORT, [array((0, 1, 2), 0)],
        lambda x: F.pad(x, (1, 1), mode="circular"),
        ints("pads", 0, 0, 1, 0, 0, 1) + 'y = Pad <mode = "wrap"> (x, pads)',
    ),
    Finding(
        "nearest-rounding", BOTH, [array((1, 1, 49), *range(49))],
        lambda x: F.interpolate(x, 7),
        resize((1, 1, 7), 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'),
    ),
    Finding(
        "nearest-rounding", BOTH, [array((1, 1, 14), *range(14))],
        lambda x: F.interpolate(x, 8),
        resize((1, 1, 8), 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'),
    ),
    Finding(
        "linear-nan-leak", ORT, [array((2, 1, 2), 1, 2, nan, nan)],
        lambda x: F.interpolate(x, 3, mode="linear"),
        resize((2, 1, 3), 'mode = "linear"'),
    ),
    Finding(
        "cubic-uint8", ORT, [array((1, 1, 1, 2), 100, dtype=np.uint8)],
        lambda x: F.interpolate(x, (1, 4), mode="bicubic"),
        resize((1, 1, 1, 4), 'mode = "cubic"'),
    ),
    Finding(
        "border-far", ORT, [array((1, 1, 1, 2), 1, 2), array((1, 1, 1, 2), 1e10, 0)],
        lambda x, w: F.grid_sample(x, w, padding_mode="border", align_corners=False),
        'y = GridSample <padding_mode = "border"> (x, w)',
    ),
    Finding(
        "reflection-tie", BOTH, [array((1, 1, 1, 4), 1, 2, 3, 4), array((1, 1, 1, 2), 1.5, 0)],
        lambda x, w: F.grid_sample(x, w, "nearest", "reflection", align_corners=False),
        'y = GridSample <mode = "nearest", padding_mode = "reflection"> (x, w)',
    ),
    Finding(
        "affine-one-pixel", BOTH, [array((1, 2, 3), 1, 0, 0, 0, 1, 0)],
        lambda x: F.affine_grid(x, (1, 1, 1, 2), align_corners=True),
        ints("size", 1, 1, 1, 2) + "y = AffineGrid <align_corners = 1> (x, size)",
    ),
    Finding(
        "ceil-extra-window", OV, [array((1, 1, 2), 1, 2)],
        lambda x: F.max_pool1d(x, 1, 2, ceil_mode=True),
        "y = MaxPool <kernel_shape = [1], strides = [2], ceil_mode = 1> (x)",
    ),
    Finding(
        "only-padding-crash", OV, [array((1, 1, 2, 1), 1), array((2, 1, 1, 1), 1), array(2, 5)],
        lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1, dilation=2),
        "y = Conv <strides = [2, 2], pads = [1, 1, 1, 1], dilations = [2, 2]> (x, w, b)", constants=("w", "b"),
    ),
    Finding(
        "many-channels-crash", OV, [array((1, 32770, 1, 2, 2), 1), array((32770, 2, 2, 2, 2), 1)],
        lambda x, w: F.conv_transpose3d(x, w, stride=2, padding=1, output_padding=1),
        "y = ConvTranspose <strides = [2, 2, 2], pads = [1, 1, 1, 1, 1, 1], output_padding = [1, 1, 1]> (x, w)",
    ),
    Finding(
        "index-of-lowest", OV, [array((1, 1, 2), 5, 0, dtype=np.uint8)],
        lambda x: F.max_pool1d(x, 1, return_indices=True)[1].double(),
        "values, indices = MaxPool <kernel_shape = [1]> (x) y = CastLike (indices, x)",
    ),
    Finding(
        "pool-empty", OV, [array((0, 1, 2), 0)],
        lambda x: F.avg_pool1d(x, 2),
        "y = AveragePool <kernel_shape = [2]> (x)",
    ),
    Finding(
        "pad-empty", OV, [array((0, 1, 2), 0)],
        lambda x: F.pad(x, (1, 1), mode="reflect"),
        ints("pads", 0, 0, 1, 0, 0, 1) + 'y = Pad <mode = "reflect"> (x, pads)',
    ),
    Finding(
        "ceil-divisor", OV, [array((1, 1, 4), 6)],
        lambda x: F.avg_pool1d(x, 3, 2, 1, ceil_mode=True),
        "y = AveragePool <kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1> (x)",
    ),
    Finding(
        "antialias-ignored", OV, [array((1, 1, 1, 4), 8, 0, 0, 0)],
        lambda x: F.interpolate(x, (1, 2), mode="bilinear", antialias=True),
        resize((1, 1, 1, 2), 'mode = "linear", antialias = 1, exclude_outside = 1'),
    ),
    Finding(
        "exclude-outside-ignored", OV, [array((1, 1, 1, 2), 8, 0)],
        lambda x: F.interpolate(x, (1, 4), mode="bicubic", antialias=True),
        resize((1, 1, 1, 4), 'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1'),
    ),
    Finding(
        "int64-narrowed", OV, [array(1, 2**32 + 5, dtype=np.int64)],
        lambda x: F.pad(x, (1, 0)),
        ints("pads", 1, 0) + "y = Pad (x, pads)",
    ),
    Finding(
        "int32-fill", OV, [array(1, 7, dtype=np.int32)],
        lambda x: F.pad(x, (1, 0), value=2**31 - 1),
        ints("pads", 1, 0) + "value = Constant <value = int32 {2147483647}> () y = Pad (x, pads, value)",
    ),
    Finding(
        "bfloat16-rounding", OV, [array((1, 1, 1), 135, dtype=bfloat16), array((1, 1, 1), 1.25, dtype=bfloat16)],
        F.conv1d,
        "y = Conv (x, w)",
    ),
    Finding(
        "bfloat16-rounding", OV,
        [array((1, 2), -1, 1, dtype=bfloat16), array(2, 0.75, dtype=bfloat16), array(2, 168, dtype=bfloat16)],
        lambda x, w, b: F.layer_norm(x, (2,), w, b),
        "y = LayerNormalization (x, w, b)",
    ),
    Finding(
        "affine-half", OV, [array((1, 2, 3), 1, 0, 0, 0, 1, 0, dtype=np.float16)],
        lambda x: F.affine_grid(x, (1, 1, 2, 2), align_corners=False),
        ints("size", 1, 1, 2, 2) + "y = AffineGrid (x, size)",
    ),
    Finding(
        "float64-gelu-constants", ORT, [array(1, -1, dtype=np.float64)],
        lambda x: F.gelu(x, approximate="tanh"),
        'y = Gelu <approximate = "tanh"> (x)',
    ),
    Finding(
        "float64-log-softmax-drops-nan", ORT, [array(3, 1, nan, 2, dtype=np.float64)],
        lambda x: F.log_softmax(x, 0),
        "y = LogSoftmax (x)",
    ),
    Finding(
        "half-attention-scores", ORT,
        [array((1, 1, 1, 4), 1, 1, 0, 0, dtype=np.float16),
         array((1, 1, 2, 4), 4096, 0, 0, 0, 4096, 1, 0, 0, dtype=np.float16),
         array((1, 1, 2, 1), 0, 1, dtype=np.float16)],
        F.scaled_dot_product_attention,
        "y = Attention (x, w, b)", opset=23,
    ),
    Finding(
        "empty-attention", ORT, [array((0, 1, 2, 4), 0)],
        lambda x: F.scaled_dot_product_attention(x, x, x),
        "y = Attention (x, x, x)", opset=23,
    ),
    Finding(
        "integer-pow-in-double", ORT, [array(1, 3, dtype=np.int64), array(1, 39, dtype=np.int64)],
        torch.pow,
        "y = Pow (x, w)",
    ),
    Finding(
        "integer-sum-in-double", ORT, [array(2, 2**53, 1, dtype=np.int64)],
        lambda x: x.sum(0, keepdim=True),
        "y = ReduceSum (x)",
    ),
    Finding("sigmoid-absolute-error", ORT, [array(2, -16, -30)], torch.sigmoid, "y = Sigmoid (x)"),
    Finding("subnormal-tanh", ORT, [array(1, 1e-42)], torch.tanh, "y = Tanh (x)"),
    Finding("sine-near-its-zeros", ORT, [array(16, pi, 2 * pi, 22, 355, dtype=np.float64)], torch.sin, "y = Sin (x)"),
    Finding("clip-limits", ORT, [array(1, 1), array((), nan)], torch.clamp, "y = Clip (x, w)"),
    Finding("clip-limits", ORT, [array(1, inf), array((), 0)], torch.clamp, "y = Clip (x, w)"),
    Finding(
        "half-scatter-reduction", ORT, [array(1, 1, dtype=np.float16), array(1, 0, dtype=np.int64)],
        lambda x, w: x.scatter_add(0, w, x),
        'y = ScatterElements <reduction = "add"> (x, w, x)',
    ),
    Finding(
        "empty-cross-entropy", ORT, [array((0, 3), 0), array(0, 0, dtype=np.int64)],
        lambda x, w: F.cross_entropy(x, w, reduction="sum"),
        'y = SoftmaxCrossEntropyLoss <reduction = "sum"> (x, w)',
    ),
    Finding(
        "extremes-skip-nan", ORT, [array(3, 1, nan, 2)],
        lambda x: x.amax(0, keepdim=True),
        "y = ReduceMax (x)",
    ),
    Finding(
        "extremes-skip-nan", OV, [array((2, 3), 1, nan, inf, inf, nan, 1)],
        lambda x: x.logsumexp(1, keepdim=True),
        ints("axes", 1) + "y = ReduceLogSumExp (x, axes)",
    ),
    Finding(
        "empty-bool-extreme", ORT, [array((2, 0), 0, dtype=bool)],
        lambda x: x.any(1, keepdim=True),
        ints("axes", 1) + "y = ReduceMax (x, axes)",
    ),
    Finding("softplus-absolute-error", OV, [array(2, -12, -20)], F.softplus, "y = Softplus (x)"),
    Finding("erf-absolute-error", OV, [array(2, 1e-5, 1e-10)], torch.erf, "y = Erf (x)"),
    Finding("exp-of-nan", OV, [array(1, nan)], torch.exp, "y = Exp (x)"),
    Finding("int64-narrowed", OV, [array(1, 2**32 + 5, dtype=np.int64)], torch.abs, "y = Abs (x)"),
    Finding(
        "bfloat16-rounding", OV, [array(1, 135, dtype=bfloat16), array(1, 1.25, dtype=bfloat16)],
        torch.mul,
        "y = Mul (x, w)",
    ),
    Finding("bfloat16-rounding", OV, [array(1, -1, dtype=bfloat16)], F.hardswish, "y = HardSwish (x)"),
    Finding(
        "half-batch-norm", OV,
        [array((1, 1, 1), 100, dtype=np.float16), array(1, 100, dtype=np.float16), array(1, 0.7, dtype=np.float16)],
        lambda x, w, b: F.batch_norm(x, w, b, b, b),
        "y = BatchNormalization (x, b, b, w, b)", constants=("w", "b"),
    ),
    # These show only on a processor with bfloat16 instructions.
    Finding(
        "bfloat16-indices", OV, [array((1, 1, 2), 1, 2, dtype=bfloat16)],
        lambda x: F.max_pool1d(x, 2, return_indices=True)[1].double(),
        "values, indices = MaxPool <kernel_shape = [2]> (x) y = CastLike (indices, x)",
    ),
    Finding(
        "bfloat16-subnormals", OV, [array((1, 1, 2), 3e-39, dtype=bfloat16)],
        lambda x: F.interpolate(x, 3),
        resize((1, 1, 3), 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'),
    ),
    Finding(
        "bfloat16-padded-conv", OV,
        [array((32768, 1, 1, 1, 1), 1, dtype=bfloat16), array((1, 1, 3, 3, 3), 1, dtype=bfloat16)],
        lambda x, w: F.conv3d(x, w, padding=1),
        "y = Conv <pads = [1, 1, 1, 1, 1, 1]> (x, w)", constants=("w",),
    ),
]  # fmt: skip
