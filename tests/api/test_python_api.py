import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import opconform
from opconform.errors import BackendUnavailable, CaseError
from opconform.reports.text import failure_note

PAD = "pad(f32[2,3], (1,1))"
GRID = "pad(T[2,3], (1,1)) for T in (f32, f16, bf16)"


def wrong_in_f16(input, pad):
    return F.pad(input, pad) + (input.dtype == torch.float16)


def without_f16(input, pad):
    if input.dtype == torch.float16:
        raise NotImplementedError("no halves")
    return F.pad(input, pad)


@pytest.mark.parametrize("backend", [F.pad, {"pad": F.pad}, F, "cpu", torch.device("cpu")])
def test_each_kind_of_backend_passes(backend):
    outcome = opconform.assert_conforms(PAD, backend)
    assert outcome and outcome.status == "pass" and outcome.to_json()["case"] == PAD


def test_a_grid_gives_its_worst_result_and_the_terminals_message():
    outcome = opconform.check(GRID, wrong_in_f16)
    assert not outcome and outcome.status == "wrong" and outcome.dtype == "f16"
    assert [result.status for result in outcome.results] == ["pass", "wrong", "pass"]
    with pytest.raises(AssertionError) as raised:
        opconform.assert_conforms(GRID, wrong_in_f16)
    assert failure_note(outcome) in str(raised.value) and "2 of 3 cases passed" in str(raised.value)


def test_what_checked_nothing_is_no_pass():
    assert not opconform.check(GRID, without_f16)
    with pytest.raises(AssertionError, match="no halves"):
        opconform.assert_conforms(GRID, without_f16)
    opconform.assert_conforms(GRID, without_f16, tolerate=["unsupported"])
    with pytest.raises(AssertionError, match="UNSUPPORTED"):
        opconform.assert_conforms(GRID, {}, tolerate=["unsupported"])
    with pytest.raises(CaseError, match="the CPU rejects"):
        opconform.assert_conforms("pad(f32[1,2,4], (4,0), mode='reflect')", F.pad)


@pytest.mark.parametrize(
    ("line", "options"),
    [("# nothing", {}), ("pad(", {}), (3, {}), (PAD, {"check": "rtl"}), (PAD, {"tolerate": ["wrong"]})],
)
def test_bad_input_is_a_usage_error(line, options):
    with pytest.raises(opconform.UsageError):
        opconform.assert_conforms(line, F.pad, **options)


def test_an_unknown_backend_is_named():
    with pytest.raises(BackendUnavailable, match="did you mean cuda"):
        opconform.check(PAD, "cdua")


def test_the_callers_modes_and_random_state_neither_matter_nor_change():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        outcome = opconform.check("grad(conv2d(f32[1,2,5,5], f32[3,2,3,3]))", F.conv2d)
        assert torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()
    assert outcome, str(outcome)
    assert torch.equal(state, torch.get_rng_state())


def test_a_kernels_file_opens_once_survives_a_crash_and_is_read_again_when_edited(tmp_path):
    kernels, opened = tmp_path / "kernels.py", tmp_path / "opened"
    start = f"import os, torch.nn.functional as F\nopen({str(opened)!r}, 'a').write('x')\n"
    kernels.write_text(start + "pad = F.pad\ndef pixel_shuffle(x, n): os.abort()\n")
    assert opconform.check(PAD, kernels) and opconform.check(GRID, kernels)
    assert opened.read_text() == "x"
    assert opconform.check("pixel_shuffle(f32[1,4,2,2], 2)", kernels).status == "crash"
    assert opconform.check(PAD, kernels)
    kernels.write_text(start + "def pad(x, p): return -F.pad(x, p)\n")
    assert opconform.check(PAD, kernels).status == "wrong"


@pytest.mark.sim
def test_sim_leaves_an_unguarded_script_without_torch_or_the_stand_in(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys, opconform\nprint(opconform.check({PAD!r}, 'sim'))\n"
        "assert not {'torch', 'torch_npu'} & set(sys.modules)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout.count("PASS") == 1 and "simulated" in done.stdout
