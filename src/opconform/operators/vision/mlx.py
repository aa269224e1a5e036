"""MLX's resizing, with torch's signature."""

from __future__ import annotations

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from opconform.operators.mlx_bridge import channels_last, lacks


def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """MLX takes only factors. With one that gives no whole size it centres the result, where torch does not."""
    rank, sizes = x.ndim - 2, x.shape[2:]
    lacks(mode in ("area", "nearest-exact", "lanczos"), f"{mode} resizing")
    lacks(mode != "nearest" and not mx.issubdtype(x.dtype, mx.floating), "integer interpolation")
    lacks(antialias and align_corners, "antialiasing with align_corners")
    target = scale_factor if size is None else size
    target = target if isinstance(target, tuple) else (target,) * rank
    resized = target if size is not None else [math.floor(n * factor) for n, factor in zip(sizes, target)]
    factors = tuple(m / n for n, m in zip(sizes, resized))
    is_whole = size is not None or recompute_scale_factor or factors == target
    lacks(not is_whole or [int(n * f) for n, f in zip(sizes, factors)] != list(resized), "factor for this size")
    lacks(mode == "nearest" and any(f > 1 and f % 1 for f in factors), "rounding down when it enlarges by a fraction")
    kind = "cubic" if mode == "bicubic" else mode if mode == "nearest" else "linear"
    layer = nn.Upsample(factors, kind, bool(align_corners), antialias)
    return channels_last(layer, x, rank).astype(x.dtype)


KERNELS = {"interpolate": interpolate}
