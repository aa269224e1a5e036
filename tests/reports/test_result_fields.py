"""A result states its facts as fields. For one that an earlier version stored, they are derived as it is loaded."""

import json

import pytest
import torch
import torch.nn.functional as F
from cli_tools import opconform as command
from cli_tools import results, write_kernels

import opconform
from opconform.results.folder import ResultsFolder
from opconform.results.model import Result, Status

PAD = "pad(f32[2,3], (1,1))"
ON_RUN = ", on run 2 of the same call: it depends on luck or on earlier runs"
ALONE = "\nThe last case does not fail alone: the crash depends on luck, or on this worker's earlier cases"
TF32 = "output: 3 of 4 elements are wrong; explained by TF32 or HF32 arithmetic (--allow tf32)"

STORED = [
    ("imprecise", f"call 1 of 2: {TF32}", {"message": TF32, "precision": "tf32"}),
    ("wrong", f"the kernel changed its input{ON_RUN}", {"message": "the kernel changed its input"}),
    ("error", f"call 2 of 2: KeyError: 1\nmore{ON_RUN}", {"message": "KeyError: 1\nmore", "exception": "KeyError"}),
    ("error", "NameError\nThat is a bug in the kernel, and no refusal of the call", {"exception": "NameError"}),
    ("error", "the result could not be judged: TypeError: no", {"exception": "TypeError"}),
    ("error", "ValueError: try (--allow tf32); its last output:\nnone", {"exception": "ValueError"}),
    ("crash", "killed by SIGABRT; its last output:\nfree(): invalid", {"message": "killed by SIGABRT"}),
    ("crash", f"killed by SIGSEGV{ALONE}", {"message": "killed by SIGSEGV", "is_stray_crash": True}),
    ("timeout", "no answer after 3 s; its last output:\nwaiting", {"message": "no answer after 3 s"}),
    ("unsupported", "no backward pass: the output is right, but autograd does not track it", {"lacks_backward": True}),
    ("unsupported", "k.py has no function pad", {}),
]


@pytest.mark.parametrize(("status", "reason", "fields"), STORED)
def test_what_a_release_stored_as_english_is_loaded_as_fields(tmp_path, status, reason, fields):
    old = {"case": PAD, "status": status, "reason": reason}
    finding = {"case": PAD, "result": old, "worst_result": old, "cases": 1, "summary": ""}
    (tmp_path / "results.jsonl").write_text(json.dumps(old))
    (tmp_path / "findings.json").write_text(json.dumps([finding]))
    folder, expected = ResultsFolder(tmp_path), Result(Status(status), reason, case=PAD, **fields)
    assert list(folder.results()) == [expected]
    assert [(each.result, each.worst_result) for each in folder.findings()] == [(expected, expected)]
    folder.write_results([expected])
    assert list(folder.results()) == [expected]


def test_stored_fields_stand_whatever_the_reason_says(tmp_path):
    stated = [
        Result(Status.IMPRECISE, "in other words (--allow this)", case=PAD, precision="tf32"),
        Result(Status.ERROR, "Second: it raised", case=PAD, message="it raised", exception="KeyError"),
        Result(Status.CRASH, "it died", case=PAD, is_stray_crash=True),
    ]
    folder = ResultsFolder(tmp_path)
    folder.write_results(stated)
    assert list(folder.results()) == stated


def test_an_error_has_its_type_and_its_own_words():
    calls = []

    def pad(x, p):
        calls.append(x)
        if len(calls) == 2:
            raise KeyError("tile")
        return F.pad(x, p)

    outcome = opconform.check(f"repeat({PAD}, 2)", pad)
    assert (outcome.exception, outcome.message, outcome.attempt) == ("KeyError", "KeyError: 'tile'", 2)
    assert "on run 2" in outcome.reason


def test_an_imprecise_result_names_its_precision():
    outcome = opconform.check("avg_pool2d(f32[2,4,16,16], 3)", lambda x, k: F.avg_pool2d(x, k).to(torch.half).float())
    assert (outcome.status, outcome.precision) == (Status.IMPRECISE, "half-compute")


def test_a_missing_backward_pass_is_told_from_a_missing_kernel():
    def nothing(x, p):
        raise NotImplementedError("not even a backward pass")

    assert opconform.check(f"grad({PAD})", lambda x, p: F.pad(x.detach(), p)).lacks_backward
    assert not opconform.check(f"grad({PAD})", nothing).lacks_backward


def test_a_crash_has_its_message_apart_from_the_last_output(tmp_path):
    kernels = write_kernels(tmp_path, "def pad(x, p):\n    print('farewell', flush=True)\n    os.abort()")
    command(tmp_path, "run", PAD, "--backend", kernels, "--no-shrink")
    (crash,) = results(tmp_path)
    assert "SIGABRT" in crash["message"] and "farewell" not in crash["message"] and "farewell" in crash["reason"]
