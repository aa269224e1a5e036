"""`interpolate`, one axis at a time."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Shape
from opconform.declaration.readers import per_axis
from opconform.declaration.registry import get_operator
from opconform.operators.algorithms import affordable, algorithm, along, require, working
from opconform.operators.invocation import Invocation
from opconform.operators.pool.alternatives import apply_matrix, averaging_matrix
from opconform.operators.vision.resize_spec import Resize


@dataclass(frozen=True)
class SampledAxis:
    dim: int
    size: int
    outputs: int
    step: Fraction  # inputs for each output
    aligned: bool

    def coordinates(self, dtype: torch.dtype) -> Tensor:
        index = torch.arange(self.outputs, dtype=dtype)
        return index * float(self.step) if self.aligned else (index + 0.5) * float(self.step) - 0.5

    def select(self, x: Tensor, index: Tensor) -> Tensor:
        affordable(x.numel() // self.size * self.outputs)
        return x.index_select(self.dim, index.clamp(0, self.size - 1))


def _plan(call: Invocation, shape: Shape) -> tuple[Arguments, list[SampledAxis]]:
    """The arguments as `interpolate` takes them, and the axes."""
    spec = get_operator(call.op)
    assert isinstance(spec, Resize)
    args, axes = spec.as_interpolate(call.args), []
    factors = per_axis(None if args["recompute_scale_factor"] else args["scale_factor"], len(shape) - 2)
    for dim, factor in enumerate(factors, 2):
        size, outputs = call.input.shape[dim], shape[dim]
        step = Fraction(size, outputs)
        if args["align_corners"]:
            step = Fraction(size - 1, outputs - 1) if outputs > 1 else Fraction(0)
        elif factor and args["mode"] != "area":
            # Where such a factor leaves the size as it is, torch's own kernels disagree on whether to resample.
            shortcuts = (size, 2 * size) if args["mode"].startswith("nearest") else (size,)
            require(outputs not in shortcuts or factor * size == outputs)
            step = 1 / Fraction(factor)
        axes.append(SampledAxis(dim, size, outputs, step, bool(args["align_corners"])))
    return args, axes


def cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys' cubic convolution kernel, for distances that are not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return torch.where(distance <= 1, near, far.where(distance < 2, 0))


def _antialias_matrix(axis: SampledAxis, mode: str, dtype: torch.dtype) -> Tensor:
    centres = (torch.arange(axis.outputs, dtype=dtype)[:, None] + 0.5) * float(axis.step)
    distance = (torch.arange(axis.size, dtype=dtype) + 0.5 - centres).abs() / max(float(axis.step), 1)
    if mode == "lanczos":
        weights = (distance.sinc() * (distance / 3).sinc()).where(distance < 3, 0)
    else:
        weights = cubic(distance, -0.5) if mode == "bicubic" else (1 - distance).clamp(min=0)
    total = weights.sum(1, keepdim=True)
    require(axis.step * axis.outputs <= axis.size + 1 or total.min() > 0.25)  # aligned corners can overshoot the edge
    return weights / total


def _matrix(axis: SampledAxis, args: Arguments, dtype: torch.dtype) -> Tensor:
    affordable(axis.size * axis.outputs)
    mode = args["mode"]
    if mode == "area":
        return averaging_matrix(axis.size, axis.outputs, dtype)
    if args["antialias"]:
        return _antialias_matrix(axis, mode, dtype)
    coordinates = axis.coordinates(dtype)[:, None]
    if mode == "bicubic":
        taps = coordinates.floor() + torch.arange(-1, 3)
        weights = cubic((taps - coordinates).abs())
    else:
        coordinates = coordinates.clamp(min=0)
        taps = coordinates.floor() + torch.arange(2)
        weights = 1 - (taps - coordinates).abs()
    return weights.new_zeros(axis.outputs, axis.size).scatter_add(1, taps.long().clamp(0, axis.size - 1), weights)


def _floating(x: Tensor) -> Tensor:
    return working(x) if x.is_floating_point() else x.float()


def _quantised(call: Invocation, y: Tensor) -> Tensor:
    return y if call.input.is_floating_point() else y.round().clamp(0, 255)


@algorithm("interpolate", "upsample", "upsample_nearest", "upsample_bilinear", integers=True, mixes=True)
def resize_matrices(call: Invocation, shape: Shape) -> Tensor:
    """Multiplies by one weight matrix for each axis, first axis first. Nearest modes look up a rounded coordinate."""
    args, axes = _plan(call, shape)
    require(call.input.is_floating_point() or call.input.dtype == torch.uint8)
    x = _floating(call.input)
    for axis in axes:
        if args["mode"].startswith("nearest"):
            index = torch.arange(axis.outputs, dtype=x.dtype) + (0.5 if args["mode"] == "nearest-exact" else 0)
            x = axis.select(x, (index * float(axis.step)).long())
        else:
            x = apply_matrix(x, _matrix(axis, args, x.dtype), axis.dim)
    return _quantised(call, x)


@algorithm("interpolate", "upsample", "upsample_bilinear", integers=True, mixes=True)
def resize_lerp(call: Invocation, shape: Shape) -> Tensor:
    """Linear modes as a + t * (b - a), at the coordinates index * step + offset."""
    args, axes = _plan(call, shape)
    require(args["mode"].endswith("linear") and not args["antialias"])
    x = _floating(call.input)
    for axis in reversed(axes):
        step = x.new_tensor(float(axis.step))
        offset = 0 if axis.aligned else 0.5 * step - 0.5
        coordinates = (torch.arange(axis.outputs, dtype=x.dtype) * step + offset).clamp(0, axis.size - 1)
        left, right = axis.select(x, coordinates.long()), axis.select(x, coordinates.long() + 1)
        x = left + along(coordinates.frac(), axis.dim, x.dim()) * (right - left)
    return _quantised(call, x)


@algorithm("interpolate", "upsample", "upsample_nearest", integers=True)
def resize_nearest_integer(call: Invocation, shape: Shape) -> Tensor:
    """Nearest modes with no floating-point coordinate: each index is a quotient of whole numbers."""
    args, axes = _plan(call, shape)
    require(args["mode"].startswith("nearest"))
    x = working(call.input)
    for axis in axes:
        step = axis.step.limit_denominator(1 << 30)  # keeps the products within int64
        halves = 2 * torch.arange(axis.outputs) + int(args["mode"] == "nearest-exact")
        x = axis.select(x, halves * step.numerator // (2 * step.denominator))
    return x
