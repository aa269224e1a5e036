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
    result: type | None = None  # if it is not the first input's type

    @property
    def dtype(self):
        return np.dtype(self.result or self.inputs[0].dtype)


def array(shape, *values, dtype=np.float32):
    return np.resize(np.array(values, dtype), shape)


def ints(name, *values):
    return f"{name} = Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> () "


def resize(sizes, attributes):
    return ints("sizes", *sizes) + f'y = Resize <{attributes}> (x, "", "", sizes)'


def rounded(torch_call, nodes, *inputs):
    """A bfloat16 result that OpenVINO rounds to the wrong side."""
    return Finding(
        "bfloat16-rounding", OV, [x if x.dtype == np.int64 else x.astype(bfloat16) for x in inputs], torch_call, nodes
    )


attention = F.scaled_dot_product_attention
WIDE, FIRST = array((1, 1), 2**32 + 5, dtype=np.int64), array((1, 1), 0, dtype=np.int64)
ODD, ONE = array((1, 1), 2**24 + 1, dtype=np.int32), array((1, 1), 1, dtype=np.int32)
TERMS = array((1, 2), 168, 0.75)  # in bfloat16 their sum is 169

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
    rounded(lambda x, w: x @ w, "y = MatMul (x, w)", TERMS, array((2, 1), 1)),
    rounded(F.linear, "y = Gemm <transB = 1> (x, w)", TERMS, array((1, 2), 1)),
    rounded(lambda x: x.sum(1, keepdim=True), "y = ReduceSum (x)", TERMS),
    rounded(lambda x: x.norm(1, 1, keepdim=True), "y = ReduceL1 (x)", TERMS),
    rounded(lambda x: x.cumsum(1), "axis = Constant <value = int64 {1}> () y = CumSum (x, axis)", TERMS),
    rounded(lambda x: x.softmax(0), "y = Softmax (x)", array(8, *range(8))),
    rounded(lambda x: x.log_softmax(0), "y = LogSoftmax (x)", array(8, *range(8))),
    rounded(
        lambda x, w, b: x.scatter_add(0, w, b), 'y = ScatterElements <reduction = "add"> (x, w, b)',
        array((1, 1), 168), FIRST, array((1, 1), 0.75),
    ),
    rounded(
        lambda x, w, b: x.index_put((w[0],), b, True), 'y = ScatterND <reduction = "add"> (x, w, b)',
        array(1, 168), FIRST, array(1, 0.75),
    ),
    rounded(
        lambda x: F.fold(x, (1, 3), (1, 2)), ints("size", 1, 3) + ints("block", 1, 2) + "y = Col2Im (x, size, block)",
        array((1, 2, 2), 0, 168, 0.75, 0),
    ),
    rounded(
        lambda x: F.lp_pool1d(x, 4, 2, 1), "y = LpPool <kernel_shape = [2], p = 4> (x)",
        array((1, 1, 9), *range(9)),
    ),
    rounded(
        lambda x, w: F.instance_norm(x, weight=w, bias=w), "y = InstanceNormalization (x, w, w)",
        array((1, 1, 8), *range(8)), array(1, 1),
    ),
    Finding("int64-narrowed", OV, [WIDE, FIRST], lambda x, w: x[w], "y = Gather (x, w)"),
    Finding("int64-narrowed", OV, [WIDE], lambda x: torch.cat([x, x]), "y = Concat <axis = 0> (x, x)"),
    Finding("int64-narrowed", OV, [WIDE], lambda x: x @ x.sign(), "one = Sign (x) y = MatMul (x, one)"),
    Finding("int64-narrowed", OV, [array(2, 7, 2**32, dtype=np.int64)], torch.argmax, "y = ArgMax <keepdims = 0> (x)"),
    Finding(
        "int64-narrowed", OV, [array(2, 2**31 - 1, dtype=np.int32)],
        lambda x: x.cumsum(0),
        "axis = Constant <value = int64 {0}> () wide = Cast <to = 7> (x) y = CumSum (wide, axis)", result=np.int64,
    ),
    Finding(
        "int64-narrowed", OV, [array((2, 2), 1, 2, 3, 4), array(2, 1, 2**32 + 1, dtype=np.int64)],
        lambda x, w: F.nll_loss(x, w, ignore_index=2**32 + 1, reduction="none"),
        'y = NegativeLogLikelihoodLoss <ignore_index = 4294967297, reduction = "none"> (x, w)',
    ),
    Finding(
        "far-diagonal", OV, [array((2, 2), 1)],
        lambda x: x.triu(2**62),
        "k = Constant <value = int64 {4611686018427387904}> () y = Trilu (x, k)",
    ),
    Finding("int32-in-float32", OV, [ODD], torch.relu, "y = Relu (x)"),
    Finding("int32-in-float32", OV, [ODD, ONE], torch.mm, "y = MatMul (x, w)"),
    Finding("int32-in-float32", OV, [ODD, ONE], torch.div, "y = Div (x, w)"),
    Finding("int32-in-float32", OV, [ODD, ONE], torch.pow, "y = Pow (x, w)"),
    Finding(
        "int32-in-float32", OV, [array(2, 2**24 + 1, 0, dtype=np.int32)],
        torch.amax,
        "y = ReduceMax <keepdims = 0> (x)",
    ),
    Finding(
        "int32-in-float32", OV, [array(2, 2**24 + 1, 0, dtype=np.int32)],
        torch.sum,
        "y = ReduceSum <keepdims = 0> (x)",
    ),
    Finding("bytes-saturate", OV, [array(1, 100, dtype=np.int8)], lambda x: x.char() + x.char(), "y = Add (x, x)"),
    Finding("bytes-saturate", OV, [array(1, -128, dtype=np.int8)], lambda x: x.char().abs(), "y = Abs (x)"),
    Finding(
        "unstable-sort", OV, [array(8, 1, 0)],
        lambda x: x.argsort(stable=True),
        ints("k", 8) + "values, y = TopK <largest = 0> (x, k)", result=np.int64,
    ),
    Finding(
        "sort-with-nan", OV, [array(4, 3, nan, 1, 2)],
        lambda x: x.sort().values,
        ints("k", 4) + "y, indices = TopK <largest = 0> (x, k)",
    ),
    Finding("extremes-skip-nan", OV, [array(3, 1, nan, 2)], torch.amax, "y = ReduceMax <keepdims = 0> (x)"),
    Finding(
        "extremes-skip-nan", OV, [array(3, 1, nan, 2)],
        torch.argmax,
        "y = ArgMax <keepdims = 0> (x)", result=np.int64,
    ),
    Finding("extremes-skip-nan", OV, [array(2, nan, 1), array(2, 1, nan)], torch.maximum, "y = Max (x, w)"),
    Finding("infinite-extreme", OV, [array(2, -inf)], torch.amax, "y = ReduceMax <keepdims = 0> (x)"),
    Finding("clipping-drops-nan", OV, [array(1, nan)], torch.relu, "y = Relu (x)"),
    Finding(
        "clipping-drops-nan", OV, [array(1, nan), array((), 0), array((), 1)],
        torch.clamp,
        "y = Clip (x, w, b)", constants=("w", "b"),
    ),
    Finding(
        "clip-limits", OV, [array(1, 1), array((), nan), array((), 2)],
        torch.clamp,
        "y = Clip (x, w, b)", constants=("w", "b"),
    ),
    Finding("clip-limits", OV, [array(2, 1, inf), array((), nan)], torch.clamp, "y = Clip (x, w)"),
    Finding("softmax-drops-nan", OV, [array((1, 3), 1, nan, 2)], lambda x: x.softmax(1), "y = Softmax (x)"),
    Finding("softmax-drops-nan", OV, [array((1, 3), 1, inf, 2)], lambda x: x.log_softmax(1), "y = LogSoftmax (x)"),
    Finding(
        "masked-attention-drops-nan", OV, [array((1, 1, 2, 4), 1), array((1, 1, 2, 1), nan, 1)],
        lambda x, w: attention(x, x, w, is_causal=True),
        "y = Attention <is_causal = 1> (x, x, w)", opset=23,
    ),
    Finding(
        "masked-attention-drops-nan", OV, [array((1, 1, 2, 4), 1), array((1, 1, 2, 1), 1, inf)],
        lambda x, w: attention(x, x, w, is_causal=True),
        "y = Attention <is_causal = 1> (x, x, w)", opset=23,
    ),
    Finding("exp-overflows-early", OV, [array(1, 88.5)], torch.exp, "y = Exp (x)"),
    Finding("div-by-reciprocal", OV, [array(1, 1e-40), array(1, 1e-40)], torch.div, "y = Div (x, w)"),
    Finding(
        "pow-by-multiplying", OV, [array(8, *np.linspace(0.97, 1.03, 8)), array((), 100)],
        torch.pow,
        "y = Pow (x, w)", constants=("w",),
    ),
    Finding(
        "bfloat16-infinite-constant", OV, [array(1, 0.5, dtype=bfloat16), array((), inf, dtype=bfloat16)],
        torch.mul,
        "y = Mul (x, w)", constants=("w",),
    ),
    Finding(
        "bfloat16-infinite-constant", OV, [array(1, 0, dtype=bfloat16), array((), 0, dtype=bfloat16)],
        torch.div,
        "y = Div (x, w)", constants=("w",),
    ),
    Finding("half-constants", OV, [array(8, *range(-8, 0), dtype=np.float16)], F.leaky_relu, "y = LeakyRelu (x)"),
    Finding(
        "half-constants", OV, [array(8, *range(8), dtype=np.float16), array((), 1.5, dtype=np.float16)],
        torch.div,
        "y = Div (x, w)", constants=("w",),
    ),
    Finding(
        "half-constants", OV, [array((1, 1), 0, dtype=np.float16), array((1, 8), *range(8), dtype=np.float16)],
        lambda x, w: torch.addmm(w, x, w, beta=0.3),
        "y = Gemm <beta = 0.3> (x, w, w)",
    ),
    Finding(
        "half-constants", OV, [array((1, 1), 0.25, dtype=np.float16)],
        lambda x: torch.addmm(x, x, x, beta=1e5),
        "y = Gemm <beta = 100000.0> (x, x, x)",
    ),
    Finding(
        "half-constants", OV,
        [array((1, 1, 1, 1), 1, dtype=bfloat16), array((1, 1, 2, 1), 0, -100, dtype=bfloat16),
         array((1, 1, 2, 1), 0, 1, dtype=bfloat16)],
        lambda x, w, b: attention(x, w, b, scale=0.3),
        "y = Attention <scale = 0.3> (x, w, b)", opset=23,
    ),
    Finding(
        "fully-masked-row", OV,
        [array((1, 1, 1, 4), 1, dtype=bfloat16), array((1, 1, 2, 4), 1, dtype=bfloat16), array((1, 2), 0, dtype=bool)],
        lambda x, w, b: attention(x, w, w, b.bool()),
        "y = Attention (x, w, w, b)", opset=23,
    ),
    Finding(
        "expanded-mask", OV, [array((1, 2, 2, 4), 1), array((1, 2), 0)],
        lambda x, w: attention(x, x, x, w),
        ints("scores", 2, 2) + "mask = Expand (w, scores) y = Attention (x, x, x, mask)", opset=23,
    ),
    Finding(
        "empty-attention", OV, [array((1, 2, 3, 0), 0), array((1, 2, 3, 5), 1)],
        lambda x, w: attention(x, x, w),
        "y = Attention (x, x, w)", opset=23,
    ),
    Finding(
        "empty-attention", OV, [array((1, 2, 3, 16), 1), array((1, 2, 0, 16), 0)],
        lambda x, w: attention(x, w, w),
        "y = Attention (x, w, w)", opset=23,
    ),
    Finding(
        "empty-gather-crash", OV, [array((6, 3), 1), array(0, 0, dtype=np.int64)],
        lambda x, w: x[w],
        "y = Gather (x, w)",
    ),
    Finding(
        "empty-gather-crash", OV, [array((0, 3), 0), array(0, 0, dtype=np.int64), array(3, 1)],
        lambda x, w, b: F.nll_loss(x, w, b),
        "y = NegativeLogLikelihoodLoss <ignore_index = -100> (x, w, b)", constants=("b",),
    ),
    Finding("empty-constant", OV, [array((3, 0), 0), array((0, 4), 0)], torch.mm, "y = MatMul (x, w)", ("w",)),
    Finding(
        "empty-constant", OV, [array(1, 0, dtype=np.int64), array((6, 0), 0)],
        F.embedding,
        "y = Gather (w, x)", constants=("w",), result=np.float32,
    ),
    Finding(
        "scaled-empty-product", OV,
        [array((3, 0), 0, dtype=np.float16), array((0, 4), 0, dtype=np.float16), array((3, 4), 1, dtype=np.float16)],
        lambda x, w, b: torch.addmm(b, x, w, alpha=2),
        "y = Gemm <alpha = 2.0> (x, w, b)",
    ),
    Finding(
        "pool-empty", OV, [array((0, 1, 2), 0)],
        lambda x: F.lp_pool1d(x, 2, 2),
        "y = LpPool <kernel_shape = [2]> (x)",
    ),
    Finding(
        "smaller-index", OV, [array((2, 3), *range(6)), array((1, 2), 1, dtype=np.int64)],
        lambda x, w: x.gather(0, w),
        "y = GatherElements (x, w)",
    ),
    # These show only on a processor with AVX-512.
    Finding("gelu-of-infinity", OV, [array(3, inf)], lambda x: F.gelu(x.double()), "y = Gelu (x)"),
    Finding("greater-than-nan", OV, [array(3, nan), array(3, 1)], torch.gt, "y = Greater (x, w)", result=bool),
    Finding("greater-than-nan", OV, [array(3, nan), array(3, 1)], torch.ge, "y = GreaterOrEqual (x, w)", result=bool),
    # These show only on a processor with bfloat16 instructions.
    Finding("bfloat16-subnormals", OV, [array(2, 3e-39, dtype=bfloat16)], torch.neg, "y = Neg (x)"),
    Finding("infinite-extreme", OV, [array(2, -inf, dtype=bfloat16)], lambda x: x.amax(0, True), "y = ReduceMax (x)"),
    Finding(
        "bfloat16-sums", OV, [array(300, 1, dtype=bfloat16)],
        lambda x: x.cumsum(0)[-1:],
        ints("last", 299) + "axis = Constant <value = int64 {0}> () sums = CumSum (x, axis) y = Gather (sums, last)",
    ),
    Finding(
        "bfloat16-sums", OV,
        [array(1, 0, dtype=bfloat16), array(300, 0, dtype=np.int64), array(300, 1, dtype=bfloat16)],
        lambda x, w, b: x.scatter_add(0, w, b),
        'y = ScatterElements <reduction = "add"> (x, w, b)',
    ),
    Finding(
        "bfloat16-sums", OV, [array((1, 300, 300), 1, dtype=bfloat16)],
        lambda x: F.fold(x.float(), (1, 599), (1, 300))[..., 299:300],
        ints("size", 1, 599) + ints("block", 1, 300) + ints("middle", 299)
        + "sums = Col2Im (x, size, block) y = Gather <axis = 3> (sums, middle)",
    ),
    Finding(
        "bfloat16-attention-scores", OV,
        [array((1, 1, 1, 4), 1, 1, 0, 0, dtype=bfloat16),
         array((1, 1, 2, 4), 512, 0, 0, 0, 512, 1, 0, 0, dtype=bfloat16),
         array((1, 1, 2, 1), 0, 1, dtype=bfloat16)],
        attention,
        "y = Attention (x, w, b)", opset=23,
    ),
    Finding(
        "bfloat16-loss-terms", OV,
        [array((2, 1), 135, -136, dtype=bfloat16), array(2, 0, dtype=np.int64), array(1, 1.25, dtype=bfloat16)],
        lambda x, w, b: F.nll_loss(x.float(), w, b.float(), reduction="sum"),
        'y = NegativeLogLikelihoodLoss <reduction = "sum"> (x, w, b)', constants=("b",),
    ),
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
