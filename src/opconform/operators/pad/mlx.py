"""MLX's padding, with torch's signature."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from opconform.operators.mlx_bridge import lacks


def pad(x: Any, pad: tuple[int, ...], mode: str = "constant", value: float | None = None) -> Any:
    lacks(mode == "circular" or min(pad, default=0) < 0, "circular or negative padding")
    pairs = list(zip(pad[::2], pad[1::2]))[::-1]
    widths = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    fill = mx.array(0 if value is None else value, x.dtype)
    return mx.pad(x, widths, "edge" if mode == "replicate" else mode, fill)


KERNELS = {"pad": pad}
