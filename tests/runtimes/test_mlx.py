import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cli_tools import opconform, stored

from opconform import check
from opconform.backends.registry import open_backend
from opconform.errors import BackendUnavailable
from opconform.language import parse_case
from opconform.operators.invoke import invoke

pytest.importorskip("mlx.core")
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("grad(conv2d(f32[2,4,6,5].channels_last, f32[6,2,3,2], f32[6], stride=(2,1), padding=1, groups=2))", "pass"),
        ("grad(conv_transpose1d(f32[2,5].strided, f32[2,3,4], stride=3, output_padding=2, dilation=2))", "pass"),
        ("grad(max_pool3d(f32[1,2,5,4,6], (2,3,2), 1, padding=1))", "pass"),
        ("grad(avg_pool2d(f64[3,7,6].transposed, 3, 2, padding=1))", "pass"),
        ("pad(i64[2,3,4], (1,2,0,1), value=9007199254740993)", "pass"),
        ("grad(group_norm(f32[2,6,3,2], 3, bias=f32[6]))", "pass"),
        ("grad(interpolate(f32[1,2,4,6], (8,3), mode='bilinear'))", "pass"),
        ("grad(layer_norm(f32[2,3,4].permuted(2,0,1).offset, (3,4), f32[3,4], f32[3,4]))", "pass"),
        ("grad(layer_norm(f32[2,5], (5,), bias=f32[5]))", "pass"),
        ("pad(bool[2,3], (1,2), value=1)", "pass"),
        ("layer_norm(f16[2,5], (5,), f32[5])", "unsupported"),
        ("pad(f8e4m3[2,3], (1,2))", "unsupported"),
        ("avg_pool2d(f32[1,1,4,4], 2, out=f32[1,1,2,2])", "unsupported"),
        ("grad(grad(avg_pool2d(f32[1,1,4,4], 2)))", "unsupported"),
        ("max_pool2d(f32[1,1,4,4], 2, ceil_mode=True)", "unsupported"),
        ("conv1d(f64[1,1,4], f64[1,1,1], dilation=2)", "unsupported"),
        ("pixel_shuffle(f32[1,4,2,2], 2)", "unsupported"),
    ],
)
def test_the_bridge_adds_no_fault_of_its_own(line, status):
    assert check(line, open_backend("mlx")).status == status


@pytest.mark.parametrize(
    "line",
    [
        "conv1d(f32[1,2,5], f32[3,2,2], f32[3])",
        "avg_pool2d(f32[1,2,4,4], 2)",
        "pad(f32[2,3], (1,2))",
        "group_norm(f32[2,4,3], 2)",
        "layer_norm(f32[2,4,3], (4,3), f32[4,3])",
        "interpolate(f32[1,1,2,2], 4)",
    ],
)
def test_the_script_holds_every_function_that_it_needs(line):
    call, backend, names = parse_case(line).last, open_backend("mlx"), {"torch": torch}
    arguments = {**call.args, **{name: torch.randn(tensor.shape) for name, tensor in call.tensors.items()}}
    script = backend.script(call)
    exec(script.setup, names)
    assert torch.equal(invoke(eval(script.function, names), call.op, arguments), backend.run(call, arguments))


def test_an_unknown_device_is_named():
    with pytest.raises(BackendUnavailable, match="no device 'tpu'"):
        open_backend("mlx:tpu")


def test_a_finding_has_a_script_that_needs_only_torch_and_mlx(tmp_path):
    line = "max_pool2d(i16[1,2,3].ints(-9,-1), 2, padding=1)"
    if opconform(tmp_path, "run", line, "--backend", "mlx").returncode == 0:
        pytest.skip("this MLX pads integers rightly")
    script = tmp_path / "opconform-results" / stored(tmp_path, "findings.json")[0]["repro"]
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (done.returncode, "expected" in done.stderr) == (1, True), done.stderr
    assert "opconform" not in script.read_text()


def test_the_manuals_kernels_file_works(tmp_path):
    manual = (ROOT / "docs/backends.md").read_text(encoding="utf-8")
    (tmp_path / "kernels.py").write_text(re.search(r"```python\n(import mlx.*?)```", manual, re.DOTALL)[1])
    line = "grad(conv1d(f32[2,4,9].strided, f32[6,2,3], stride=2, groups=2))"
    assert opconform(tmp_path, "run", line, "--backend", "kernels.py").returncode == 0
