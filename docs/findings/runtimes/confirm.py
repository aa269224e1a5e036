"""Confirms the findings of docs/runtimes.md on the runtime alone: opconform takes no part.

    python docs/findings/runtimes/confirm.py onnxruntime|openvino [FINDING ...]

For each it prints the answers of torch in float64, of ONNX's reference implementation and of the runtime.
It exits with 1 while the runtime differs from torch on any of them.
"""

# ruff: noqa: E402
import multiprocessing
import os
import sys
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
sys.modules["openvino_telemetry"] = None

import numpy as np
import onnx
import torch
from findings import FINDINGS
from onnx.reference import ReferenceEvaluator

BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


def reference(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)[0]


def onnxruntime(model, inputs):
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def openvino(model, inputs):
    import openvino as ov

    core = ov.Core()
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    # OpenVINO passes the bits of bfloat16 as float16.
    arrays = [
        ov.Tensor(x.view(np.float16), list(x.shape), ov.Type.bf16) if x.dtype == BFLOAT16 else x
        for x in inputs.values()
    ]
    result = compiled(arrays)[0]
    return result.view(BFLOAT16) if compiled.output().element_type == ov.Type.bf16 else result


def as_model(finding):
    """The finding's nodes read x, w and b, and write y."""
    arrays = dict(zip("xwb", finding.inputs))
    graph = onnx.parser.parse_graph(f"finding () => () {{ {finding.nodes} }}")
    graph.initializer.extend(onnx.numpy_helper.from_array(arrays.pop(name), name) for name in finding.constants)
    kinds = {name: onnx.helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
    graph.input.extend(onnx.helper.make_tensor_value_info(name, kinds[name], arrays[name].shape) for name in arrays)
    result = onnx.helper.np_dtype_to_tensor_dtype(finding.dtype)
    graph.output.append(onnx.helper.make_tensor_value_info("y", result, None))
    opsets = [onnx.helper.make_opsetid("", finding.opset)]
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets), arrays


def torch_answer(finding):
    """In float64, rounded once to the result's type."""
    dtype = finding.dtype
    exact = finding.torch(*(torch.from_numpy(x if x.dtype == np.int64 else x.astype(float)) for x in finding.inputs))
    return exact.round().numpy().astype(dtype) if dtype == np.uint8 else exact.numpy().astype(dtype)


def answer(run, finding):
    """In a process of its own, since some findings are crashes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(result_or_error, run, *as_model(finding)).result()
        except BrokenProcessPool:
            return "kills its process"


def result_or_error(run, model, inputs):
    try:
        return run(model, inputs)
    except Exception as error:
        return "raises: ..." + " ".join(str(error).split())[-150:]


def agrees(got, expected):
    if isinstance(got, str) or got.shape != expected.shape:
        return False
    if expected.dtype == np.int64:  # float64 would lose its last digits
        return np.array_equal(got, expected)
    tolerance = {"float32": 2e-6, "float64": 1e-12}.get(expected.dtype.name, 0)
    return np.allclose(got.astype(float), expected.astype(float), tolerance, 0, equal_nan=True)


def main(runtime, *names):
    differences = 0
    for finding in FINDINGS:
        if runtime in finding.runtimes and (not names or finding.name in names):
            expected, by_onnx = torch_answer(finding), answer(reference, finding)
            got = answer({"onnxruntime": onnxruntime, "openvino": openvino}[runtime], finding)
            differences += not agrees(got, expected)
            print(f"{finding.name}: {'agrees with torch' if agrees(got, expected) else 'CONFIRMED'}")
            for who, result in (("torch", expected), ("onnx.reference", by_onnx), (runtime, got)):
                print(
                    f"    {who:<15}",
                    result if isinstance(result, str) else f"{result.shape} {result.ravel()[:8].tolist()}",
                )
    return int(differences > 0)


if __name__ == "__main__":
    names = list(dict.fromkeys(finding.name for finding in FINDINGS))
    if sys.argv[1:2] not in (["onnxruntime"], ["openvino"]) or set(sys.argv[2:]) - set(names):
        print(f"{__doc__}\nFindings: {', '.join(names)}", file=sys.stderr)
        sys.exit(2)
    warnings.simplefilter("ignore")
    sys.exit(main(*sys.argv[1:]))
