"""The dtypes, layouts, NPU formats and fills that case lines name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
    torch_name: str
    size: int  # bytes
    lowest: float
    highest: float
    is_float: bool = False

    @property
    def has_gradient(self) -> bool:
        """torch stores and moves fp8, but computes nothing in it."""
        return self.is_float and self.size > 1


def _float(torch_name: str, size: int, highest: float) -> Dtype:
    return Dtype(torch_name, size, -highest, highest, is_float=True)


def _signed(bits: int) -> Dtype:
    return Dtype(f"int{bits}", bits // 8, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


DTYPES = {
    "f64": _float("float64", 8, 1.7976931348623157e308),
    "f32": _float("float32", 4, 3.4028234663852886e38),
    "f16": _float("float16", 2, 65504.0),
    "bf16": _float("bfloat16", 2, 3.3895313892515355e38),
    "i64": _signed(64),
    "i32": _signed(32),
    "i16": _signed(16),
    "i8": _signed(8),
    "u8": Dtype("uint8", 1, 0, 255),
    "bool": Dtype("bool", 1, 0, 1),
    "f8e4m3": _float("float8_e4m3fn", 1, 448.0),
    "f8e5m2": _float("float8_e5m2", 1, 57344.0),
}
FLOATS = ("f32", "f16", "bf16", "f64")
INTEGERS = ("i64", "i32", "i16", "i8", "u8")
HALVES = ("f16", "bf16")
FP8 = ("f8e4m3", "f8e5m2")

DTYPE_SPELLINGS = {
    **{name: name for name in DTYPES},
    **{dtype.torch_name: name for name, dtype in DTYPES.items()},
    "double": "f64",
    "fp64": "f64",
    "float": "f32",
    "fp32": "f32",
    "half": "f16",
    "fp16": "f16",
    "long": "i64",
    "int": "i32",
    "short": "i16",
    "char": "i8",
    "byte": "u8",
}

#: Each layout, with the lowest rank that it applies to.
LAYOUTS = {
    "contiguous": 0,
    "channels_last": 3,
    "channel_slice": 3,
    "transposed": 2,
    "strided": 1,
    "offset": 0,
    "cropped": 1,
    "expanded": 1,
    "broadcast": 0,
}

#: torch_npu's code for each format.
NPU_FORMATS = {
    "nchw": 0,
    "nhwc": 1,
    "nd": 2,
    "nc1hwc0": 3,
    "fractal_z": 4,
    "ndhwc": 27,
    "fractal_nz": 29,
    "ncdhw": 30,
    "ndc1hwc0": 32,
    "fractal_z_3d": 33,
}

FILLS = ("uniform", "normal", "ints", "special", "spikes", "marks", "values", "data")
