import subprocess
import sys

import pytest
from cli_tools import opconform, stored, write_kernels

from opconform.language import parse_case
from opconform.triage.shrink import elements

POOLS = (
    "grad(avg_pool2d(T[2,c,9,8].L, 3, s, p)) for T in (f32, f64) for c in (3, 21, 40) "
    "for L in (contiguous, channels_last) for s in (1, 2) for p in (0, 1)"
)
FEW = "avg_pool2d(f32[2,c,9,8], 3, s) for c in (3, 21) for s in (1, 2)"
HEAD = """memory = {}
def avg_pool2d(x, k, stride=None, padding=0):
    y = F.avg_pool2d(x.contiguous(), k, stride, padding)
"""
FIXED = HEAD + "    return y"


def find(folder, body, target=POOLS, *options):
    kernels = write_kernels(folder, f"{HEAD}    {body}\n    return y")
    done = opconform(folder, "run", target, "--backend", kernels, "--shrink-time", "5m", *options)
    assert done.returncode == 1, done.stdout + done.stderr
    findings = stored(folder, "findings.json")
    assert sum(each["cases"] for each in findings) == sum(
        count for status, count in stored(folder, "run.json")["counts"].items() if status != "pass"
    )
    return findings


def script_exits(folder, finding, fixed=FIXED):
    """With the fault, and once it is fixed."""
    script = folder / "opconform-results" / finding["repro"]
    assert "import opconform" not in script.read_text()
    codes = []
    for _ in range(2):
        codes.append(subprocess.run([sys.executable, script], cwd="/", capture_output=True, check=False).returncode)
        write_kernels(folder, fixed)
    return codes


def test_tail_fault_is_shrunk_explained_and_pictured(tmp_path):
    [finding] = find(tmp_path, "y = y * (torch.arange(x.shape[1]) < 20).view(-1, 1, 1)")
    assert finding["case"] == "avg_pool2d(f32[1,21,1,1], 1)"
    assert finding["needs"] == ["channels 21 or more"]
    assert {"dtype", "input layout", "batch"} <= set(finding["irrelevant"])
    assert "the last index (20) of dimension 1" in finding["where"]
    assert finding["looks"] == "zeros"
    assert finding["picture"]["got"][0][0] == 0 != finding["picture"]["expected"][0][0]
    assert script_exits(tmp_path, finding) == [1, 0]


def test_two_faults_in_one_operator_are_two_findings(tmp_path):
    findings = find(tmp_path, "y = y * (1.5 if padding else 1) + (0 if x.is_contiguous() else 1)")
    needs = sorted(" ".join(each["needs"]) for each in findings)
    assert len(needs) == 2
    assert needs[0].startswith("input layout channels_last")
    assert needs[1].startswith("padding=")


@pytest.mark.parametrize(
    ("body", "target", "status", "need"),
    [
        ("if y.requires_grad and padding: y.register_hook(lambda g: g * 2)", POOLS, "wrong", "the backward pass"),
        ("if x.shape[1] > 4: os.abort()", FEW, "crash", "channels 5 or more"),
        ("if x.shape[1] > 4: os._exit(0)", FEW, "crash", "channels 5 or more"),
        ("if x.shape[1] > 4: time.sleep(999)", FEW, "timeout", "channels 5 or more"),
        ('if x.shape[1] > 4: raise KeyError(\'\\n"""\\nprint(1)\')', FEW, "error", "channels 5 or more"),
        ("if x.shape[1] > 4: y = y[:, :4]", FEW, "wrong", "channels 5 or more"),
        ("if x.shape[1] > 4: x.zero_()", FEW, "wrong", "channels 5 or more"),
        ("if x.shape[1] > 4: y = torch.empty_like(y)", FEW, "wrong", "channels 5 or more"),
        (
            "y = F.avg_pool2d(x, k, memory.setdefault(x.shape, stride), padding)",
            FEW,
            "wrong",
            "an earlier call that differs in stride",
        ),
        ("memory[len(memory)] = 0; y = y + (len(memory) % 7 == 0)", FEW, "wrong", "many runs"),
    ],
    ids=["backward", "abort", "exit", "hang", "raise", "shape", "mutation", "unwritten", "stale cache", "race"],
)
def test_each_kind_of_failure_shrinks_to_a_script(tmp_path, body, target, status, need):
    [finding] = find(tmp_path, body, target, "--timeout", 2)
    assert finding["result"]["status"] == status
    assert any(need in each for each in finding["needs"]), finding
    assert all(elements(call) <= 32 for call in parse_case(finding["case"]).calls)
    assert script_exits(tmp_path, finding) == [1, 0]


@pytest.mark.parametrize(
    "mistake", ["y.isinf(), torch.nan", "y.isnan(), torch.inf", "y.isinf(), -y"], ids=["NaN", "infinity", "sign"]
)
def test_a_script_tells_one_special_value_from_another(tmp_path, mistake):
    # It needs a finite value too: a result without one is compared exactly, as a whole.
    body = f"y = x.exp()\n    return torch.where(((y > 0) & y.isfinite()).any() & {mistake}, y)"
    kernels = write_kernels(tmp_path, f"def exp(x):\n    {body}")
    opconform(tmp_path, "run", "exp(f32[64].special())", "--backend", kernels)
    [finding] = stored(tmp_path, "findings.json")
    assert script_exits(tmp_path, finding, "def exp(x):\n    return x.exp()") == [1, 0]


def test_failures_are_still_grouped_when_there_is_no_time(tmp_path):
    [finding] = find(tmp_path, "y = y + 1", FEW, "--shrink-time", "0s")
    assert "ran out" in finding["notes"][0]
    assert finding["summary"].startswith("not explained") and not finding["explained"]


def test_from_a_red_run_to_a_green_gate(tmp_path):
    find(tmp_path, "y = y + (x.shape[1] > 20)")
    assert "Added 1 pattern" in opconform(tmp_path, "expect").stdout
    assert "Nothing to add" in opconform(tmp_path, "expect").stdout
    gate = ("run", POOLS, "--backend", "kernels.py", "--expect", "expectations.toml", "--no-shrink")
    assert opconform(tmp_path, *gate, "--seed", 3).returncode == 0
    write_kernels(tmp_path, HEAD + "    return y + (x.shape[1] > 20 or padding)")
    assert opconform(tmp_path, *gate).returncode == 1
    write_kernels(tmp_path, FIXED)
    fixed = opconform(tmp_path, *gate)
    assert fixed.returncode == 0
    assert "no longer matches a failure: expectations.toml:3" in fixed.stdout
    elsewhere = opconform(tmp_path, "run", "avg_pool2d(f32[1,2,4,4], 2)", *gate[2:])
    assert "did not reach 1 expectation" in elsewhere.stdout and "Stale" not in elsewhere.stdout
