import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "triton_group_norm.py"
LINES = [
    "grad(group_norm(T[2,6,5,3].channels_last, 3, T[6], T[6])) for T in (f32, f16, bf16)",
    "grad(group_norm(f32[1,2,2500].normal(1000,1), 1))",
    "rejects(group_norm(f32[2,6,5], 4))",
]


@pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
def test_the_triton_kernels_conform(tmp_path):
    command = [sys.executable, "-m", "opconform", "run", *LINES, "--backend", EXAMPLE, "--jobs", "1", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [result["status"] for result in results] == ["pass"] * 5
