"""The ONNX Runtime and OpenVINO backends, on the real runtimes."""

import sys
from importlib.util import find_spec
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from opconform.api import check
from opconform.backends.registry import open_backend
from opconform.engine.check import host_tensors
from opconform.errors import BackendUnavailable
from opconform.language import parse_case
from opconform.operators.invoke import split_arguments
from opconform.results.model import Status

needs = {name: pytest.mark.skipif(not find_spec(name), reason=f"needs {name}") for name in ("onnxruntime", "openvino")}

LINES = [
    "conv2d(f32[2,4,6,5].channels_last, f32[6,2,3,2], f32[6], stride=2, groups=2)",
    "conv_transpose1d(f16[3,5].strided, f16[3,2,3], stride=2)",
    "conv1d(f32[1,2,4], f32[1,2,1].broadcast, f32[1].strided)",
    "max_pool2d(f32[2,3,6,6], 2, return_indices=True)",
    "group_norm(f32[2,4,5], 2, bias=f32[4])",
    "layer_norm(f32[2,3,4].permuted(2,0,1).offset, (3,4), f32[3,4], f32[3,4])",
    "layer_norm(f16[2,5], (5,))",
    "pad(bool[2,3], (1,2), value=1)",
    "pad(bf16[2,3].transposed, (1,2), value=1.47)",
    "pad(i32[2,3].offset, (-1,2), value=7)",
    "grid_sample(f32[1,2,4,4], f32[1,3,3,2])",
]


@pytest.fixture(scope="module", params=[pytest.param(name, marks=mark) for name, mark in needs.items()])
def backend(request):
    return open_backend(request.param)


@pytest.mark.parametrize("line", LINES)
def test_ordinary_calls_pass(backend, line):
    result = check(line, backend)
    assert result.status is Status.PASS, result.reason


@pytest.mark.parametrize("line", LINES)
def test_the_script_computes_what_the_backend_does(backend, line):
    call = parse_case(line).last
    arguments = {**call.args, **{name: host.values for name, host in host_tensors(call, 0, 0).items()}}
    script, names = backend.script(call), {"torch": torch, "F": F}
    assert "opconform" not in script.setup + script.function
    exec(script.setup, names)
    positional, keywords = split_arguments(call.op, arguments)
    got = eval(script.function, names)(*positional, **keywords)
    torch.testing.assert_close(got, backend.run(call, arguments), rtol=0, atol=0)


def test_backward_is_unsupported_once_the_forward_result_is_judged(backend, monkeypatch):
    line = "grad(avg_pool2d(f32[1,1,4,4], 2))"
    result = check(line, backend)
    assert result.status is Status.UNSUPPORTED
    assert "backward" in result.reason
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda *args: run(*args) + 1)
    assert check(line, backend).status is Status.WRONG


def test_a_missing_kernel_is_unsupported(backend):
    assert check("conv_transpose3d(f64[1,1,2,2,2], f64[1,1,1,1,1])", backend).status is Status.UNSUPPORTED


@needs["onnxruntime"]
def test_a_missing_weight_needs_no_bfloat16_kernel_but_the_operators_own():
    result = check("layer_norm(bf16[2,5], (5,))", open_backend("onnxruntime"))
    assert result.status is Status.PASS, result.reason


@needs["onnxruntime"]
def test_a_provider_that_leaves_the_node_to_the_cpu_is_a_fallback():
    import onnxruntime

    if "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs a provider that has no kernels of its own")
    assert check("avg_pool2d(f32[1,1,4,4], 2)", open_backend("onnxruntime:azure")).status is Status.FALLBACK


@needs["onnxruntime"]
def test_a_provider_that_fails_to_start_is_not_replaced(monkeypatch):
    import onnxruntime

    start = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", onnxruntime.get_all_providers)
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda model, *_, **__: start(model, providers=["CPUExecutionProvider"])
    )
    with pytest.raises(BackendUnavailable, match="CUDAExecutionProvider cannot start"):
        open_backend("onnxruntime:CUDA")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        pytest.param("onnxruntime:cude", "did you mean cuda", marks=needs["onnxruntime"]),
        pytest.param("onnxruntime:VSINPU", "lacks VSINPUExecutionProvider", marks=needs["onnxruntime"]),
        pytest.param("onnxruntime:CPU:1", "no device '1'", marks=needs["onnxruntime"]),
        pytest.param("openvino:GPU.9", "finds no device 'GPU.9'", marks=needs["openvino"]),
        pytest.param("openvino:AUTO", "finds no device", marks=needs["openvino"]),
    ],
)
def test_a_missing_provider_or_device_is_named(name, message):
    with pytest.raises(BackendUnavailable, match=message):
        open_backend(name)


@pytest.mark.parametrize("runtime", list(needs))
def test_a_missing_extra_says_how_to_install_it(runtime, monkeypatch):
    monkeypatch.setitem(sys.modules, runtime, None)
    with pytest.raises(BackendUnavailable, match=rf"is not installed; run: pip install 'opconform\[{runtime}\]'"):
        open_backend(runtime)


@needs["openvino"]
def test_a_feature_that_openvino_declines_is_unsupported_and_other_failures_are_errors(monkeypatch):
    backend = open_backend("openvino")
    for words, status in (("Unsupported padding mode: [wrap]", Status.UNSUPPORTED), ("bad shape", Status.ERROR)):
        monkeypatch.setattr(backend, "load", Mock(side_effect=RuntimeError(f"Exception from core.cpp:\n{words}\n")))
        assert check("pad(f32[1,2,3], (1,1), mode='circular')", backend).status is status
