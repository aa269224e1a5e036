"""torch's and torch_npu's other names for convolutions."""

from __future__ import annotations

from typing import Any

from opconform.operators.spellings import Found, Spellings, Translate, bound


def _convolution(
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *switches: Any,
    **named_switches: Any,
) -> Found:
    rank = weight.dim() - 2
    if transposed:
        return bound(f"conv_transpose{rank}d", input, weight, bias, stride, padding, output_padding, groups, dilation)
    return bound(f"conv{rank}d", input, weight, bias, stride, padding, dilation, groups)


def _slow_conv(
    input: Any, weight: Any, kernel_size: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1
) -> Found:
    return _convolution(input, weight, bias, stride, padding, dilation, False, 0, 1)


def _depthwise_conv(input: Any, *args: Any, **kwargs: Any) -> Found:
    op, found = _slow_conv(input, *args, **kwargs)
    return op, {**found, "groups": input.shape[1]}


def _slow_conv_transpose(
    input: Any,
    weight: Any,
    kernel_size: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
) -> Found:
    return _convolution(input, weight, bias, stride, padding, dilation, True, output_padding, 1)


def _nnpack_conv(input: Any, weight: Any, bias: Any, padding: Any, stride: Any = 1) -> Found:
    return bound("conv2d", input, weight, bias, stride, padding)


def _npu_convolution(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Found:
    op, found = bound("npu_convolution", input, weight, *args, **kwargs)
    # torch_npu reads one value for each spatial axis, and ignores any more.
    return op, {**found, **{name: found[name][: weight.dim() - 2] for name in ("stride", "padding", "dilation")}}


def _npu_convolution_transpose(
    input: Any, weight: Any, bias: Any, padding: Any, output_padding: Any, stride: Any, dilation: Any, groups: int
) -> Found:
    return _convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)


_NAMES: dict[Translate, tuple[str, ...]] = {
    _convolution: ("convolution", "_convolution"),
    _slow_conv: (
        *("thnn_conv2d", "slow_conv3d", "slow_conv_dilated2d", "slow_conv_dilated3d"),
        *("_slow_conv2d_forward", "slow_conv3d_forward"),
    ),
    _depthwise_conv: ("_conv_depthwise2d", "conv_depthwise3d"),
    _slow_conv_transpose: ("slow_conv_transpose2d", "slow_conv_transpose3d"),
    _nnpack_conv: ("_nnpack_spatial_convolution",),
    _npu_convolution: ("npu_convolution", "npu_conv2d", "npu_conv3d"),
    _npu_convolution_transpose: ("npu_convolution_transpose", "npu_conv_transpose2d"),
}
SPELLINGS = Spellings(r"conv(?!ert)", native={name: each for each, names in _NAMES.items() for name in names})
