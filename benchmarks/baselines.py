"""What opconform's speed is measured against. `speed.py` runs each in a process of its own."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from workloads import small_calls

from opconform.suites.targets import Selection, load_target

PRECISION, FLOOR = 1e-4, 1e-9


def check(op, shapes, options):
    """The operator, the operator in float64, and `assert_close`."""
    tensors, function = [torch.rand(shape) * 2 - 1 for shape in shapes], getattr(F, op, None) or getattr(torch, op)
    exact = function(*(tensor.double() for tensor in tensors), **options)
    torch.testing.assert_close(function(*tensors, **options).double(), exact, rtol=1e-3, atol=1e-3)


def bare_loop(count):
    for call in small_calls(int(count)):
        check(*call)


def one_call(op, *shapes):
    check(op, [tuple(map(int, shape.split(","))) for shape in shapes], {})


def whole_array_rule(expected, got):
    """torch_npu's rule with its cost: every step makes an array of the full size."""
    difference = got - expected
    undefined = np.isnan(expected)
    assert np.array_equal(undefined, np.isnan(got))
    error = np.abs(difference)
    scale = np.maximum(np.abs(expected), np.abs(got))
    absolute, relative = error <= PRECISION, error / (scale + FLOOR) <= PRECISION
    assert absolute.all() or relative.all() or min((~absolute).sum(), (~relative).sum()) <= error.size * PRECISION


def torch_npu_way():
    """NumPy draws float64 and casts, a copy stands for the device, and the operator runs twice."""
    for case, _ in load_target("torch-npu", Selection.parse(["group_norm"], ["f32"])):
        if case.last.args["num_groups"] == 32:
            host = torch.from_numpy(np.random.uniform(-100, 100, case.last.input.shape).astype(np.float32))
            device = host.clone()
            expected, got = F.group_norm(host, 32).numpy(), F.group_norm(device, 32).numpy()
            whole_array_rule(expected, got)
            del host, device, expected, got


if __name__ == "__main__":
    {"small": bare_loop, "one": one_call, "large": torch_npu_way}[sys.argv[1]](*sys.argv[2:])
