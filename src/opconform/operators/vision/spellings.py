"""torch's other names for resizing, sampling grids, patches and shuffles."""

from __future__ import annotations

from functools import partial
from typing import Any

from opconform.operators.spellings import Found, NoComputation, Spellings, bound

_RANKS = (1, 2, 3)
_SAMPLING = {0: "bilinear", 1: "nearest", 2: "bicubic"}
_BORDERS = {0: "zeros", 1: "border", 2: "reflection"}


def _grid_sampler(input: Any, grid: Any, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Found:
    return bound("grid_sample", input, grid, _SAMPLING[interpolation_mode], _BORDERS[padding_mode], align_corners)


def _upsample(mode: str, antialias: bool, /, input: Any, output_size: Any, *args: Any, **kwargs: Any) -> Found:
    """Covers both overloads: a size with a scale for each axis, and a size or a list of scales."""
    rest, corners = list(args), None
    if not mode.startswith("nearest"):
        corners = rest.pop(0) if rest else kwargs.pop("align_corners")
    named = [kwargs[name] for name in ("scale_factors", "scales", "scales_d", "scales_h", "scales_w") if name in kwargs]
    scales = [scale for scale in (*rest, *named) if scale is not None]
    options = {"mode": mode, "align_corners": corners, "antialias": antialias}
    if output_size is None:
        return bound("interpolate", input, None, scales[0], **options)
    if not scales:
        return bound("interpolate", input, output_size, **options)
    if [int(size * scale) for size, scale in zip(input.shape[2:], scales)] != list(output_size):
        raise TypeError("interpolate cannot take a size and scales that disagree")
    return bound("interpolate", input, None, scales, **options)


def _tensor_unfold(input: Any, dimension: int, size: int, step: int) -> Found:
    """`Tensor.unfold` has only its name in common with `F.unfold`."""
    raise NoComputation


SPELLINGS = Spellings(
    r"upsample|interpolate|grid_sampl|affine_grid|pixel_.*shuffle",
    native={
        **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), _grid_sampler),
        "affine_grid_generator": partial(bound, "affine_grid"),
        "im2col": partial(bound, "unfold"),
        "col2im": partial(bound, "fold"),
        "unfold": _tensor_unfold,
        "native_channel_shuffle": partial(bound, "channel_shuffle"),
        **{f"upsample_nearest{rank}d": partial(_upsample, "nearest", False) for rank in _RANKS},
        **{f"_upsample_nearest_exact{rank}d": partial(_upsample, "nearest-exact", False) for rank in _RANKS},
        **{
            f"upsample_{mode}{rank}d": partial(_upsample, mode, False)
            for mode, rank in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3))
        },
        **{f"_upsample_{mode}2d_aa": partial(_upsample, mode, True) for mode in ("bilinear", "bicubic", "lanczos")},
    },
    hidden=("upsample", "upsample_nearest", "upsample_bilinear"),
)
