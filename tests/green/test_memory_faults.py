"""Kernels whose every returned value is right at the moment that they return it, or on their first run."""

import pytest
import torch
import torch.nn.functional as F

import opconform
from opconform.declaration.registry import OPERATORS
from opconform.suites.generate import generate

POOL = "avg_pool2d(f32[1,3,6,6], 2)"


def pool_into(buffers, *, accumulate=False):
    def kernel(x, size):
        y = F.avg_pool2d(x, size)
        if x.requires_grad:
            return y
        buffers.append(out := buffers.pop(0))
        return out.add_(y) if accumulate else out.copy_(y)

    return kernel


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("ring", "line"), [(1, POOL), (1, f"{POOL}; {POOL}"), (5, f"repeat({POOL}, 16)")])
def test_an_output_buffer_that_comes_round_again(ring, line, accumulate):
    kernel = pool_into([torch.zeros(1, 3, 3, 3) for _ in range(ring)], accumulate=accumulate)
    outcome = opconform.check(line, kernel)
    assert (outcome.status, outcome.symptom) == ("wrong", "overwritten")


def test_a_buffer_that_is_copied_before_it_is_returned_is_the_kernels_own_affair():
    kernel = pool_into([torch.zeros(1, 3, 3, 3)])
    assert opconform.check(f"repeat({POOL}, 4); {POOL}", lambda x, size: kernel(x, size).clone())


def test_a_forward_call_runs_without_gradients():
    assert opconform.check(POOL, lambda x, size: F.avg_pool2d(x, size) * torch.is_grad_enabled()).status == "wrong"


@pytest.mark.parametrize("run", [2, 5])
def test_an_input_that_is_spoilt_on_the_last_run(run):
    runs = []

    def kernel(x, size):
        y = F.avg_pool2d(x, size)
        runs.append(y)
        if len(runs) == run:
            x.data.zero_()
        return y

    outcome = opconform.check(f"repeat({POOL}, {run})", kernel)
    assert (outcome.symptom, outcome.attempt) == ("mutation", run)


@pytest.mark.parametrize(
    ("line", "view"),
    [
        ("pad(f32[2,3,4], (0,0))", lambda x, pad: x),
        ("pad(f32[2,3,4], (-1,0))", lambda x, pad: x[..., 1:]),
        ("grad(avg_pool2d(f32[1,2,4,4], 1, 2))", lambda x, *args, **options: x[..., ::2, ::2]),
        ("pixel_shuffle(i32[1,2,3,3], 1)", lambda x, factor: x.view_as(x)),
        ("interpolate(f32[1,2,1], 5)", lambda x, *args, **options: x.expand(1, 2, 5)),
    ],
)
def test_a_view_where_torch_copies(line, view):
    outcome = opconform.check(line, view)
    assert (outcome.status, outcome.symptom) == ("wrong", "aliased")
    assert opconform.check(line, lambda *args, **options: view(*args, **options).clone())


def test_standard_calls_every_operator_twice_without_gradients():
    sequences = (case for case in generate("standard") if len(case.calls) > 1)
    twice = {case.last.op for case in sequences if case.calls[0] == case.calls[1] and case.last.grad is None}
    assert twice == {name for name, spec in OPERATORS.items() if spec.family != "custom"}
