"""Whatever is recognised must give the same result as the operator that it is taken for."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from opconform.intercept import describe_call, recognise
from opconform.operators.invoke import invoke, torch_function

aten, native = torch.ops.aten, torch._C._nn
x1, x, x3 = torch.randn(2, 4, 9), torch.randn(2, 4, 7, 9), torch.randn(2, 4, 5, 6, 7)
w, w3, b = torch.randn(4, 4, 3, 2), torch.randn(4, 4, 2, 2, 3), torch.randn(4)
grid, theta = torch.rand(2, 3, 5, 2) * 3 - 1.5, torch.randn(2, 2, 3)

SPELLINGS = [
    ("conv2d", lambda: nn.Conv2d(4, 2, 3, padding="same", groups=2)(x)),
    ("conv2d", lambda: torch.conv2d(x, w, None, np.int64(2), [1, 0])),
    ("conv2d", lambda: torch.convolution(x, w, b, [2, 1], [1, 0], [1, 2], False, [0, 0], 1)),
    ("conv2d", lambda: aten.convolution.default(x, w, b, [2], [1], [1], False, [0], 1)),
    ("conv2d", lambda: native.slow_conv_dilated2d(x, w, (3, 2), b, 1, (0, 1), 2)),
    ("conv2d", lambda: native.thnn_conv2d(x, w, (3, 2), b, (2, 1))),
    ("conv3d", lambda: native.slow_conv3d(x3, w3, (2, 2, 3), None, [1, 2, 1], [1, 1, 0])),
    ("conv_transpose2d", lambda: torch._convolution(x, w, b, [2, 3], [1, 0], [1, 2], True, [1, 2], 1, *[False] * 4)),
    ("conv_transpose2d", lambda: native.slow_conv_transpose2d(x, w, (3, 2), b, 3, 1, 2, (1, 2))),
    ("conv_transpose3d", lambda: nn.ConvTranspose3d(4, 2, 2, 2, output_padding=1)(x3)),
    ("max_pool1d", lambda: torch.max_pool1d_with_indices(x1, 2)),
    ("max_pool2d", lambda: torch.max_pool2d(x, [2, 3], [])),
    ("max_pool2d", lambda: nn.MaxPool2d(3, 2, ceil_mode=True)(x)),
    ("max_pool2d", lambda: F.max_pool2d_with_indices(x, 2)),
    ("max_pool3d", lambda: aten.max_pool3d_with_indices(x3, [2, 2, 2])),
    ("adaptive_max_pool1d", lambda: torch.adaptive_max_pool1d(x1, 4)),
    ("adaptive_max_pool2d", lambda: F.adaptive_max_pool2d(x, (None, 4))),
    ("adaptive_max_pool2d", lambda: F.adaptive_max_pool2d(x, 3, return_indices=True)),
    ("adaptive_max_pool2d", lambda: native.adaptive_max_pool2d(x, 3)),
    ("adaptive_avg_pool2d", lambda: torch._adaptive_avg_pool2d(x, (2, 5))),
    ("avg_pool2d", lambda: aten.avg_pool2d(self=x, kernel_size=[2, 2], divisor_override=3)),
    ("avg_pool3d", lambda: nn.AvgPool3d(3, 2, 1, True, False)(x3)),
    ("pad", lambda: F.pad(x, [1, 2], value=np.float32(0.5))),
    ("pad", lambda: native.reflection_pad2d(x, 2)),
    ("pad", lambda: native.replication_pad1d(x1, [1, 3], out=torch.empty(0))),
    ("constant_pad_nd", lambda: torch.constant_pad_nd(x, (1, -2), value=3)),
    ("group_norm", lambda: torch.group_norm(x, 2, b, b, 0.1, False)),
    ("group_norm", lambda: nn.GroupNorm(2, 4)(x)),
    ("interpolate", lambda: F.interpolate(x, torch.Size([3, 4]), mode="bicubic", antialias=True)),
    ("interpolate", lambda: F.interpolate(x, [torch.tensor(3), np.int32(4)])),
    ("interpolate", lambda: native.upsample_bilinear2d(x, [11, 15], False, 1.7, 1.7)),
    ("interpolate", lambda: aten.upsample_bicubic2d.vec(x, None, True, [1.7, 0.6])),
    ("interpolate", lambda: native._upsample_nearest_exact1d(x1, [5])),
    ("interpolate", lambda: native._upsample_bilinear2d_aa(x, [3, 4], align_corners=False)),
    ("grid_sample", lambda: F.grid_sample(x, grid, align_corners=False)),
    ("grid_sample", lambda: torch.grid_sampler_2d(x, grid, 2, 1, True)),
    ("affine_grid", lambda: torch.affine_grid_generator(theta, x.shape, True)),
    ("pixel_shuffle", lambda: nn.PixelShuffle(2)(x)),
]


class Recorder(TorchFunctionMode):
    found = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.found = recognise(func, args, kwargs) or self.found
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("op", "spelling"), SPELLINGS)
def test_a_spelling_is_the_same_as_its_operator(op, spelling):
    with Recorder() as recorder:
        result = spelling()
    name, args = recorder.found
    assert name == op
    torch.testing.assert_close(invoke(torch_function(op, args), op, args), result)
    assert describe_call(op, args).output_shape == (result[0] if isinstance(result, tuple) else result).shape


def test_other_calls_are_not_recognised():
    assert recognise(torch.atan2, (x, x)) is None
    assert recognise(np.pad, (x, (1, 1))) is None
    assert recognise(F.conv2d, (x,)) is None
    assert recognise(F.pad, ("text", (1, 1))) is None
    assert recognise(native.upsample_nearest2d, (x, [20, 20], 2.0, 2.0)) is None
