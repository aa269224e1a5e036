"""Each of torch's names for our operators, as a function from its arguments to ours.

A spelling is listed only if it returns what the operator returns.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from opconform.cases.model import Arguments
from opconform.specs import conv, get_spec, grid, norm, pad, pool, resize, shuffle

Found = tuple[str, Arguments]
Translate = Callable[..., Found]

_RANKS = (1, 2, 3)
_SAMPLING = {0: "bilinear", 1: "nearest", 2: "bicubic"}
_BORDERS = {0: "zeros", 1: "border", 2: "reflection"}


def _same(op: str, /, *args: Any, **kwargs: Any) -> Found:
    return op, get_spec(op).bind(args, kwargs)


def _with_indices(op: str, /, *args: Any, **kwargs: Any) -> Found:
    return op, {**_same(op, *args, **kwargs)[1], "return_indices": True}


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
        return _same(f"conv_transpose{rank}d", input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _same(f"conv{rank}d", input, weight, bias, stride, padding, dilation, groups)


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
    return _same("conv2d", input, weight, bias, stride, padding)


def _npu_convolution(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Found:
    op, found = _same("npu_convolution", input, weight, *args, **kwargs)
    # torch_npu reads one value for each spatial axis, and ignores any more.
    return op, {**found, **{name: found[name][: weight.dim() - 2] for name in ("stride", "padding", "dilation")}}


def _npu_convolution_transpose(
    input: Any, weight: Any, bias: Any, padding: Any, output_padding: Any, stride: Any, dilation: Any, groups: int
) -> Found:
    return _convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _edge_pad(mode: str, rank: int, /, input: Any, padding: Any) -> Found:
    return _same("pad", input, (padding,) * 2 * rank if isinstance(padding, int) else padding, mode)


def _group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Found:
    return _same("group_norm", input, num_groups, weight, bias, eps)


def _grid_sampler(input: Any, grid: Any, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Found:
    return _same("grid_sample", input, grid, _SAMPLING[interpolation_mode], _BORDERS[padding_mode], align_corners)


def _upsample(mode: str, antialias: bool, /, input: Any, output_size: Any, *args: Any, **kwargs: Any) -> Found:
    """Covers both overloads: a size with a scale for each axis, and a size or a list of scales."""
    rest, corners = list(args), None
    if not mode.startswith("nearest"):
        corners = rest.pop(0) if rest else kwargs.pop("align_corners")
    named = [kwargs[name] for name in ("scale_factors", "scales", "scales_d", "scales_h", "scales_w") if name in kwargs]
    scales = [scale for scale in (*rest, *named) if scale is not None]
    options = {"mode": mode, "align_corners": corners, "antialias": antialias}
    if output_size is None:
        return _same("interpolate", input, None, scales[0], **options)
    if not scales:
        return _same("interpolate", input, output_size, **options)
    if [int(size * scale) for size, scale in zip(input.shape[2:], scales)] != list(output_size):
        raise TypeError("interpolate cannot take a size and scales that disagree")
    return _same("interpolate", input, None, scales, **options)


_OURS = [spec.name for module in (conv, pool, pad, norm, resize, grid, shuffle) for spec in module.SPECS]
_MAX_POOLS = [f"{kind}max_pool{rank}d" for kind in ("", "adaptive_") for rank in _RANKS]

#: The functions that torch.nn.functional defines in Python.
FUNCTIONAL: dict[str, Translate] = {
    **{op: partial(_same, op) for op in _OURS},
    **{f"{op}_with_indices": partial(_with_indices, op) for op in _MAX_POOLS},
}

#: The functions of `torch`, `torch._C._nn`, `torch.ops.aten` and `torch_npu`.
NATIVE: dict[str, Translate] = {
    **FUNCTIONAL,
    **{op: partial(_with_indices, op) for op in _MAX_POOLS if op.startswith("adaptive")},
    **{f"_adaptive_avg_pool{rank}d": partial(_same, f"adaptive_avg_pool{rank}d") for rank in (2, 3)},
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **dict.fromkeys(("thnn_conv2d", "slow_conv3d", "slow_conv_dilated2d", "slow_conv_dilated3d"), _slow_conv),
    **dict.fromkeys(("_slow_conv2d_forward", "slow_conv3d_forward"), _slow_conv),
    **dict.fromkeys(("_conv_depthwise2d", "conv_depthwise3d"), _depthwise_conv),
    **dict.fromkeys(("slow_conv_transpose2d", "slow_conv_transpose3d"), _slow_conv_transpose),
    "_nnpack_spatial_convolution": _nnpack_conv,
    **dict.fromkeys(("npu_convolution", "npu_conv2d", "npu_conv3d"), _npu_convolution),
    **dict.fromkeys(("npu_convolution_transpose", "npu_conv_transpose2d"), _npu_convolution_transpose),
    "npu_pad": lambda input, paddings: _same("constant_pad_nd", input, paddings),
    **{f"reflection_pad{rank}d": partial(_edge_pad, "reflect", rank) for rank in _RANKS},
    **{f"replication_pad{rank}d": partial(_edge_pad, "replicate", rank) for rank in _RANKS},
    "_pad_circular": lambda input, pad: _same("pad", input, pad, "circular"),
    "group_norm": _group_norm,
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), _grid_sampler),
    "affine_grid_generator": partial(_same, "affine_grid"),
    **{f"upsample_nearest{rank}d": partial(_upsample, "nearest", False) for rank in _RANKS},
    **{f"_upsample_nearest_exact{rank}d": partial(_upsample, "nearest-exact", False) for rank in _RANKS},
    **{
        f"upsample_{mode}{rank}d": partial(_upsample, mode, False)
        for mode, rank in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3))
    },
    **{f"_upsample_{mode}2d_aa": partial(_upsample, mode, True) for mode in ("bilinear", "bicubic", "lanczos")},
}
