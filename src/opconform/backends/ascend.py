"""What the sources of torch_npu and op-plugin say of each chip and operator. None of it has met hardware. No torch."""

from __future__ import annotations

import ctypes
import re
from functools import cache

from opconform.cases.model import Call
from opconform.declaration.readers import per_axis
from opconform.declaration.registry import get_operator
from opconform.operators.vision.resize_spec import Resize

#: The formats that need `allow_internal_format`. The others only label a tensor.
INTERNAL_FORMATS = frozenset({"nc1hwc0", "fractal_z", "fractal_nz", "ndhwc", "ndc1hwc0", "fractal_z_3d"})
#: The operators for which the vendor lists float64.
WITH_FLOAT64 = frozenset(
    {"pad", "constant_pad_nd", "pixel_shuffle", "pixel_unshuffle"}
    | {"interpolate", "upsample", "upsample_nearest", "grid_sample"}
)

#: How torch_npu and CANN decline a call that is valid.
_LIMITS = re.compile(
    r"not implemented for DT_\w+"
    r"|Current device only support aclnn operators?|Acl op is disabled"
    r"|private format does not support 3D input"
    r"|H and W must be divisible|only support D=1 && H=1 && W=1|only support \[1, 255\]|not support torch\.fp64"
)
_NO_INTERNAL_FORMAT = "do not support internal format"
#: torch_npu's code for "feature not supported". It also gives that to some calls that are not valid.
_NOT_SUPPORTED = re.compile(r"\bERR\d\d007\b")
#: CANN's code for a parameter that it does not take. Its words for dilation are not in any source that we have.
_BAD_PARAMETER = re.compile(r"\b161002\b|\bEZ1001\b|dilation", re.IGNORECASE)

#: Antialiased resizing, by input size over output size: the most forward, and the least backward.
_LARGEST_SCALE, _SMALLEST_SCALES, _LARGEST_BICUBIC_GRADIENT = 50, {"bilinear": 0.02, "bicubic": 0.03}, 8192


def is_modern(chip: str) -> bool:
    """The 910B1 and later, but not the 310B. A plain "Ascend910B" is of the 910A's generation."""
    return not re.fullmatch(r"Ascend(910(Premium|Pro)?[AB]|310[PB].*)", chip)


def declared_limit(call: Call, error: str) -> str | None:
    """The limit that an error's text states, if it is one."""
    if _NO_INTERNAL_FORMAT in error:
        return "the operator takes no internal format"
    if stated := _LIMITS.search(error):
        return stated[0]
    if call.rejects:
        return None
    if call.op.startswith("max_pool") and call.args["dilation"] != 1 and _BAD_PARAMETER.search(error):
        return "the NPU's max pooling takes no dilation"
    return error.partition("\n")[0] if _NOT_SUPPORTED.search(error) else None


def silent_fallback(call: Call, chip: str) -> str | None:
    """Why op-plugin would compute the call on the CPU without a word, whatever torch_npu's switches say."""
    spec = get_operator(call.op)
    if call.rejects or call.output_shape is None:
        return None
    if call.op == "adaptive_max_pool3d":
        return _missing_kernel("aclnnAdaptiveMaxPool3d", call)
    if not isinstance(spec, Resize):
        return None
    args = spec.as_interpolate(call.args)
    if args["mode"] == "nearest-exact":
        return _missing_kernel(f"aclnnUpsampleNearestExact{len(call.input.shape) - 2}d", call)
    if not args["antialias"] or args["mode"] not in _SMALLEST_SCALES:
        return None
    if not is_modern(chip):
        return f"torch_npu resizes with antialiasing on the CPU, on an {chip}"
    sizes, resized = call.input.shape[2:], call.output_shape[2:]
    if args["scale_factor"] is None or args["recompute_scale_factor"]:
        scales = [size / new if new else 0 for size, new in zip(sizes, resized)]
    else:
        scales = [1 / factor for factor in per_axis(args["scale_factor"], len(sizes))]
    is_too_wide = args["mode"] == "bicubic" and max(resized) > _LARGEST_BICUBIC_GRADIENT
    is_too_fine = any(0 < scale < _SMALLEST_SCALES[args["mode"]] for scale in scales)
    if max(scales) > _LARGEST_SCALE or (call.grad and (is_too_wide or is_too_fine)):
        return "torch_npu resizes with antialiasing on the CPU, at this scale or size"
    return _missing_kernel(f"aclnnUpsample{args['mode'].title()}2dAA", call)


def _missing_kernel(name: str, call: Call) -> str | None:
    library = _kernel_library()
    needed = [name, name + ("Grad" if "Bicubic" in name else "Backward")] if call.grad else [name]
    missing = [each for each in needed if library is not None and not hasattr(library, each)]
    return f"this CANN lacks {missing[0]}, so torch_npu computes it on the CPU" if missing else None


@cache
def _kernel_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libopapi.so")
    except OSError:
        return None
