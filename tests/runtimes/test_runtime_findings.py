"""The expectations files, the docs page and the confirming scripts name the same findings."""

import re
from pathlib import Path

import pytest

from opconform.expectations.file import Expectations
from opconform.language.toml import read_toml

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("backend", "heading", "script"),
    [
        ("onnxruntime", "ONNX Runtime", "findings.py"),
        ("openvino", "OpenVINO", "findings.py"),
        ("inductor", "Inductor", "confirm_inductor.py"),
        ("mlx", "MLX", "confirm_mlx.py"),
    ],
)
def test_every_expectation_is_a_documented_finding_with_a_script(backend, heading, script):
    path = ROOT / "expectations" / f"{backend}.toml"
    Expectations(path)
    expected = {name for entry in read_toml(path)["expect"] for name in entry["reason"].partition(" (")[0].split(", ")}
    section = (ROOT / "docs/runtimes.md").read_text(encoding="utf-8").split(f"\n### {heading} ")[1].split("\n#")[0]
    assert expected == set(re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE))
    source = (ROOT / "docs/findings/runtimes" / script).read_text(encoding="utf-8")
    assert all(f'"{name}"' in source for name in expected)
