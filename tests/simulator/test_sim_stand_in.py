import math
import unittest
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sim_child import in_child

from opconform.simulator import Settings, install
from opconform.simulator.testing import decorator, testcase


def stand_in(**settings):
    install(Settings(**settings))
    import torch_npu

    return torch_npu


def format_after_cast(rank, code):
    import torch_npu

    return torch_npu.get_npu_format(torch.ones((2,) * rank).npu().npu_format_cast(code))


@in_child
def test_format_rules():
    torch_npu = stand_in()
    assert [torch_npu.get_npu_format(torch.ones((2,) * rank).npu()) for rank in (3, 4, 5)] == [2, 0, 30]
    assert format_after_cast(4, 3) == 0
    torch.npu.config.allow_internal_format = True
    assert not hasattr(torch.npu.config, "allow_internal_format")
    assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable"
    assert [format_after_cast(*cast) for cast in [(4, 3), (1, 4), (2, 29), (1, 29), (5, 32)]] == [3, 4, 29, 2, 32]
    for code in (27, 32, 33):
        with pytest.raises(RuntimeError, match="4 dimensions"):
            format_after_cast(4, code)

    x = torch.ones(2, 2, 2, 2).npu().requires_grad_()
    assert torch_npu.npu_format_cast(x, 2) is x
    blocked = torch_npu.npu_format_cast(x, 3)
    assert (torch_npu.get_npu_format(x), torch_npu.get_npu_format(blocked)) == (2, 3)
    blocked.sum().backward()
    assert x.grad.eq(1).all()


@in_child
def test_hf32_starts_on_and_rounds_only_when_asked_to():
    stand_in()
    x = torch.full((1, 1, 1), 1 + 2**-12).npu()
    one = torch.ones_like(x)
    assert torch.npu.conv.allow_hf32 and not torch.npu.matmul.allow_hf32
    assert F.conv1d(x, one).item() == 1 + 2**-12
    stand_in(hf32_rounds=True)
    assert F.conv1d(x, one).item() == 1
    assert math.isnan(F.conv1d(x * math.nan, one).item())


@in_child
def test_vendor_operators_compute_or_skip():
    torch_npu = stand_in()
    x, weight = torch.randn(1, 2, 5, 5, requires_grad=True), torch.randn(3, 2, 3, 3, requires_grad=True)
    geometry = ([2, 2], [1, 1], [1, 1], 1)
    expected = F.conv2d(x, weight, None, *geometry)
    got = torch_npu.npu_convolution(x.npu(), weight.npu(), None, *geometry)
    assert torch.equal(got.cpu(), expected)
    gradients = torch_npu.npu_conv2d_backward(x.npu(), got, weight.npu(), *geometry, [True] * 3)
    torch.testing.assert_close([g.cpu() for g in gradients[:2]], torch.autograd.grad(expected, (x, weight), expected))
    assert torch_npu.npu_transpose(got, (0, 2, 3, 1)).is_contiguous()
    with pytest.raises(unittest.SkipTest, match="npu_rms_norm"):
        torch_npu.npu_rms_norm(got)


@in_child
def test_common_tensors_follow_numpy_and_chips_decide_skips():
    stand_in()
    from torch_npu.testing.common_utils import SupportedDevices, create_common_tensor

    shape = (3, 700_000)
    np.random.seed(1)
    on_cpu, on_device = create_common_tensor([np.float16, 2, shape], -1, 1)
    np.random.seed(1)
    assert np.array_equal(on_cpu.numpy(), np.random.uniform(-1, 1, shape).astype(np.float16))
    assert on_device.is_npu and torch.equal(on_device.cpu(), on_cpu)
    assert SupportedDevices(["Ascend910B"])(lambda: "ran")() == "ran"
    with pytest.raises(unittest.SkipTest, match="Ascend950"):
        SupportedDevices(["Ascend950"])(lambda: "ran")()


def test_marked_tests_become_one_for_each_dtype_and_format():
    @decorator.instantiate_tests
    class Tests:
        @decorator.Dtypes(torch.half)
        @decorator.Formats(0, 3)
        def test_op(self, device, dtype, npu_format):
            return device, dtype, npu_format

    assert [name for name in vars(Tests) if name.startswith("test")] == ["test_op_float16_0", "test_op_float16_3"]
    assert Tests().test_op_float16_3() == ("npu", torch.half, 3)


ONES = torch.ones(3)


@pytest.mark.parametrize(
    ("assertion", "x", "y", "holds"),
    [
        ("assertRtolEqual", ONES.numpy()[::-1], ONES.numpy(), True),
        ("assertRtolEqual", ONES, [1, 1, 1], True),
        ("assertRtolEqual", [ONES, ONES], [ONES], True),
        ("assertRtolEqual", [ONES, ONES], [ONES, -ONES], False),
        ("assertRtolEqual", ONES, ONES.half(), False),
        ("assertRtolEqual", 1.0, 1.00001, True),
        ("assertRtolEqual", 1.0, 1.1, False),
        ("assertEqual", {"a": [ONES, 1]}, {"a": [ONES + 1e-6, torch.tensor(1)]}, True),
        ("assertEqual", ONES, ONES + 1e-3, False),
        ("assertEqual", ONES * math.nan, ONES * math.nan, True),
        ("assertEqual", ONES, ONES * math.nan, False),
        ("assertEqual", ONES * math.inf, ONES * math.inf, False),
        ("assertEqual", [ONES, ONES], [ONES], False),
        ("assertEqual", ONES.bool(), ONES.byte(), True),
        ("assertEqual", (ONES / 10).half().numpy(), [0.1] * 3, np.__version__ >= "2"),  # NumPy 1 widens the half
        ("assertWarns", lambda: warnings.warn("old", stacklevel=1), "", True),
        ("assertWarns", lambda: None, "", False),
        ("assertNotWarn", lambda: warnings.warn("old", stacklevel=1), "", False),
        ("assertEqual", "ab", "ac", False),
        ("assertNotEqual", ONES, ONES + 1e-6, False),
        ("assertNotEqual", ONES, -ONES, True),
    ],
)
def test_assertions(assertion, x, y, holds):
    check = getattr(testcase.TestCase(), assertion)
    if holds:
        check(x, y)
    else:
        with pytest.raises(AssertionError):
            check(x, y)
