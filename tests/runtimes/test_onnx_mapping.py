"""The mapping, run by ONNX's reference implementation and judged against torch: no runtime takes part."""

from pathlib import Path

import numpy as np
import pytest
import torch

onnx = pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator  # noqa: E402

from opconform.api import check  # noqa: E402
from opconform.language import parse_case, read_cases  # noqa: E402
from opconform.operators import onnx_mapping  # noqa: E402
from opconform.operators.onnx_graph import Graph  # noqa: E402
from opconform.results.model import Status  # noqa: E402
from opconform.runtimes.onnx_backend import OnnxBackend  # noqa: E402

BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


def to_array(tensor):
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def to_tensor(array):
    array = np.array(array)
    return torch.tensor(array.view(np.int16)).view(torch.bfloat16) if array.dtype == BFLOAT16 else torch.tensor(array)


class Reference(OnnxBackend):
    def load(self, call, model):
        model = onnx.load_from_string(model)
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        evaluator = ReferenceEvaluator(model)
        return lambda feeds: list(map(to_tensor, evaluator.run(None, {k: to_array(x) for k, x in feeds.items()})))


CASES = [case for path in sorted(Path(__file__).parent.glob("mapping_cases*.txt")) for case, _ in read_cases(path)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_model_means_what_torch_means(case):
    result = check(case, Reference())
    assert result.status is Status.PASS, result.reason


def test_onnx_counts_the_overhang_of_a_padded_ceil_mode_window():
    result = check("avg_pool1d(f64[1,1,6].values(6), 3, stride=2, padding=1, ceil_mode=True)", Reference())
    assert (result.worst.got, result.worst.expected) == (2, 3)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("avg_pool2d(f32[1,1,4,4], 2, divisor_override=3)", "divisor_override"),
        ("avg_pool2d(i64[1,1,4,4], 2)", "AveragePool does not take int64"),
        ("adaptive_avg_pool1d(f32[1,1,5], 3)", "not evenly spaced"),
        ("adaptive_max_pool1d(f32[1,1,2], 4)", "not evenly spaced"),
        ("group_norm(f64[2,2,3], 1)", "epsilon in float32"),
        ("group_norm(f16[2,2,3], 1, f32[2], f32[2])", "one dtype"),
        ("layer_norm(f64[2,3], (3,))", "epsilon in float32"),
        ("layer_norm(f16[2,3], (3,), f32[3], f32[3])", "one dtype"),
        ("rejects(layer_norm(f32[2,3], (4,)))", "no ONNX form"),
        ("pad(f8e4m3[2,3], (1,1))", "cannot hand f8e4m3"),
        ("avg_pool2d(f32[1,1,4,4], 2, out=f32[1,1,2,2])", "writes none of its inputs"),
        ("interpolate(f64[1,1,7], scale_factor=1.37, mode='linear')", "changes a float64 result"),
        ("interpolate(f32[1,1,10,7], scale_factor=0.7)", "changes this output's size"),
        ("interpolate(f32[1,1,4,4], 2, mode='bilinear', antialias=True, align_corners=True)", "align_corners"),
        ("rejects(pad(f32[1,2,4], (4,0), mode='circle'))", "no mode"),
        ("rejects(max_pool2d(f32[1,1,4,4], 2, padding=2))", "need not reject"),
        ("rejects(group_norm(f32[4], 2))", "no ONNX form"),
    ],
)
def test_what_onnx_cannot_say_is_unsupported(line, reason):
    result = check(line, Reference())
    assert result.status is Status.UNSUPPORTED
    assert reason in result.reason


def test_an_operator_without_a_mapping_is_unsupported(monkeypatch):
    onnx_mapping.get_mapping("pixel_shuffle")  # loads them all
    monkeypatch.delitem(onnx_mapping._MAPPINGS, "pixel_shuffle")
    result = check("pixel_shuffle(f32[1,4,1,7], 2)", Reference())
    assert (result.status, result.reason) == (Status.UNSUPPORTED, "pixel_shuffle has no ONNX mapping")


def test_each_input_and_result_keeps_its_own_dtype():
    graph = Graph(parse_case("group_norm(f16[2,2,3], 1, f32[2])").last)
    values, indices = graph.typed_node(["f16", "i64"], "TopK", "input", graph.constant("k", [1]))
    model = onnx.parser.parse_model(graph.text([values, indices, graph.node("Neg", "weight")]))
    kinds = [each.type.tensor_type.elem_type for each in (*model.graph.input, *model.graph.output)]
    assert list(map(onnx.TensorProto.DataType.Name, kinds)) == ["FLOAT16", "FLOAT", "FLOAT16", "INT64", "FLOAT"]


class Lenient(OnnxBackend):
    def load(self, call, model):
        return lambda feeds: [feeds["input"]]


def test_accepting_what_onnx_forbids_too_is_wrong():
    line = "rejects(conv2d(f32[1,1,3,3], f16[1,1,1,1]))"
    assert check(line, Lenient()).status is Status.WRONG
    assert check(line, Reference()).status is Status.PASS


def test_a_model_is_loaded_once_for_both_runs_and_again_for_other_weights(monkeypatch):
    backend, loads, load = Reference(), [], Reference.load
    monkeypatch.setattr(Reference, "load", lambda *args: loads.append(1) or load(*args))
    for seed in (1, 2):
        assert check("conv1d(f32[1,2,4], f32[2,2,3])", backend, seed=seed).status is Status.PASS
        assert len(loads) == seed
