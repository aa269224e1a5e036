"""Other providers of ONNX Runtime, as mocks in front of its CPU provider."""

from types import SimpleNamespace

import pytest
import torch

from opconform.api import check
from opconform.backends.registry import open_backend
from opconform.language import parse_case
from opconform.runtimes.entry import silence_telemetry

silence_telemetry()
ort, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")


@pytest.fixture
def provider(monkeypatch):
    real, seen = ort.InferenceSession, SimpleNamespace(names=[], options=None, newest={})

    def session(model, options, providers, **_):
        parsed, (name, seen.options) = onnx.load_from_string(model), providers[0]
        seen.names.append(parsed.graph.name)
        if any(parsed.opset_import[0].version > seen.newest.get(node.op_type, 99) for node in parsed.graph.node):
            raise RuntimeError("fallback to CPU EP has been explicitly disabled by the user")
        opened = real(model, providers=["CPUExecutionProvider"])
        opened.get_providers = lambda: [name]
        return opened

    monkeypatch.setattr(ort, "InferenceSession", session)
    monkeypatch.setattr(ort, "get_available_providers", ort.get_all_providers)
    return seen


def test_no_two_models_share_a_name_and_cann_leaves_no_files(provider):
    backend = open_backend("onnxruntime:CANN")
    for seed in (0, 1):
        assert check("conv1d(f32[1,1,5], f32[1,1,1], stride=s) for s in (1, 2)", backend, seed=seed)
    assert len(set(provider.names[1:])) == len(provider.names[1:]) == 4
    assert provider.options["dump_om_model"] == "0"


def test_a_provider_that_lags_behind_gets_an_older_opset(provider):
    provider.newest = {"MaxPool": 21, "Pad": 18}
    backend = open_backend("onnxruntime:CUDA")
    lines = ("max_pool1d(f32[1,1,4], 2)", "pad(f32[1,1,4], (1,1))", "pad(f32[1,1,4], (1,1), mode='circular')")
    assert [check(line, backend).status for line in lines] == ["pass", "pass", "fallback"]
    script, names = backend.script(parse_case(lines[1]).last), {"torch": torch}
    exec(script.setup, names)
    assert eval(script.function, names)(torch.ones(1, 1, 4)).tolist() == [[[0, 1, 1, 1, 1, 0]]]
