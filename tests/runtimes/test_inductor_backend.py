"""The Inductor backend. One test generates C++; the others put a cheap compiler in Inductor's place."""

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd

from opconform.api import check
from opconform.backends import clock
from opconform.backends.registry import open_backend
from opconform.errors import BackendUnavailable
from opconform.language import parse_case
from opconform.results.model import Status


@pytest.fixture(scope="module")
def inductor():
    try:
        yield open_backend("inductor")
    except BackendUnavailable as error:
        pytest.skip(str(error))
    torch._dynamo.reset()


@pytest.fixture
def events(monkeypatch):
    """Each compilation and each run of compiled code, with whether the hang clock was running."""
    seen = []

    def compile_graph(graph, example_inputs):
        seen.append(("compile", bool(clock.cells[clock.STARTED])))

        def run(inputs):
            seen.append(("run", bool(clock.cells[clock.STARTED])))
            return graph(*inputs)

        run._boxed_call = True
        return run

    def backend(graph, example_inputs, inner_compile=compile_graph):
        return aot_autograd(fw_compiler=inner_compile)(graph, example_inputs)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", compile_graph)
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: backend)
    return seen


def test_forward_and_backward_compile_off_the_clock_and_run_on_it(inductor, events):
    assert check("grad(avg_pool2d(f32[1,2,4,4], 2))", inductor).status is Status.PASS
    assert sorted(events) == [("compile", False)] * 2 + [("run", True)] * 4


def test_every_case_is_compiled_however_many_came_before(inductor, events):
    for size in range(1, 13):
        assert check(f"pad(f32[{size}], (1,2))", inductor).status is Status.PASS
    assert events.count(("compile", False)) == 12


def test_what_dynamo_cannot_trace_is_unsupported(inductor, monkeypatch):
    monkeypatch.setattr(inductor, "kernel", lambda call: lambda x, pad: torch._dynamo.graph_break() or F.pad(x, pad))
    result = check("pad(f32[2,1], (1,1))", inductor)
    assert result.status is Status.UNSUPPORTED
    assert "cannot trace" in result.reason


def test_a_second_derivative_is_unsupported_once_the_gradients_are_judged(inductor, events):
    line = "grad(grad(layer_norm(f32[2,5], (5,))))"
    assert "donated_buffer = False" in inductor.script(parse_case(line).last).setup
    result = check(line, inductor)
    assert result.status is Status.UNSUPPORTED, result.reason
    assert "no second derivative" in result.reason


def test_an_eager_run_is_no_pass(inductor, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    assert check("pad(f32[2,2], (1,1))", inductor).status is Status.UNSUPPORTED


def test_an_unknown_device_is_named():
    with pytest.raises(BackendUnavailable, match="'gpu' is no torch device"):
        open_backend("inductor:gpu")


def test_generated_code_runs_in_the_backend_and_in_its_script(inductor):
    line = "pad(f32[3], (1,0))"
    assert check(f"grad({line})", inductor).status is Status.PASS
    kernel = eval(inductor.script(parse_case(line).last).function, {"torch": torch, "F": F})
    assert kernel(torch.ones(3), (1, 0)).tolist() == [0, 1, 1, 1]
