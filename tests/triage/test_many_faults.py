"""Findings where a backend has several faults at once."""

import pytest
from cli_tools import opconform, results, stored, write_kernels

from opconform.language import parse_case
from opconform.results.error_text import cause

KERNELS = """
def avg_pool2d(x, k, stride=None, padding=0):
    if x.shape[1] == 7 and x.shape[0] > 1:
        os.abort()
    if x.shape[3] > 12:
        raise RuntimeError(f"no tiling for a row of {x.shape[3]} in {x.dtype}")
    y = F.avg_pool2d(x.double().contiguous(), k, stride, padding)
    if x.dtype == torch.float16:
        y = (y * 9).half().double() / 9
    if x.dtype == torch.float32:
        y = y * (1 + 1e-5)
    if x.stride(3) == 2:
        x.zero_()
    return (y * (3 if padding else 1)).to(x.dtype)

def max_pool2d(x, k, stride=None, padding=0):
    if x.shape[3] > 12:
        raise RuntimeError(f"no tiling for a row of {x.shape[3]} in {x.dtype}")
    if padding:
        raise RuntimeError("no tiling for a padded window")
    y = F.max_pool2d(x.contiguous(), k, stride, padding)
    return y.flip(1) if x.shape[1] > 16 else y
"""
CASES = (
    "op(T[2,c,6,w].L, 3, 1, p) for op in (avg_pool2d, max_pool2d) for T in (f32, f16, f64) for c in (3, 5, 20) "
    "for w in (6, 14) for L in (contiguous, strided, transposed) for p in (0, 1)"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    crashes = "avg_pool2d(T[2,7,6,6], 3) for T in (f32, f16)"
    done = opconform(folder, "run", CASES, crashes, "--backend", write_kernels(folder, KERNELS), "--shrink-time", "5m")
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout, stored(folder, "findings.json"), {each["case"]: each for each in results(folder)}


def test_each_fault_has_one_finding_and_the_worst_come_first(run):
    _, findings, by_case = run
    assert [(each["harm"], each["result"]["status"]) for each in findings] == [
        ("crash", "crash"),
        ("memory damage", "wrong"),
        *[("wrong result", "wrong")] * 2,
        *[("exception", "error")] * 2,
        ("precision", "wrong"),
        ("precision", "imprecise"),
    ]
    failed = sorted(case for case, each in by_case.items() if each["status"] != "pass")
    assert sorted(case for each in findings for case in each["members"]) == failed


def test_members_have_their_findings_fault(run):
    _, findings, by_case = run

    def calls(words):
        [finding] = [each for each in findings if words in each["summary"]]
        return [parse_case(case).last for case in finding["members"]]

    assert {call.args["padding"] for call in calls("avg_pool2d: wrong output; needs padding")} == {1}
    assert {call.input.shape[1] for call in calls("max_pool2d: wrong output")} == {20}
    assert {call.op for call in calls("no tiling for a row")} == {"avg_pool2d", "max_pool2d"}
    assert {(call.input.dtype, call.args["padding"]) for call in calls("needs dtype f32")} == {("f32", 0)}
    for finding in findings:
        assert {by_case[case]["status"] for case in finding["members"]} == {finding["result"]["status"]}


def test_the_smallest_case_keeps_the_size_of_the_error_and_the_worst_case_is_named(run):
    output, findings, by_case = run
    for finding in findings:
        errors = [by_case[case].get("error", 0) for case in finding["members"]]
        assert by_case[finding["worst_case"]].get("error", 0) == max(errors)
        assert finding["result"].get("error", 0) >= min(max(errors), 1) / 30
    assert output.index("1. CRASH") < output.index("worst:") < output.index("8. IMPRECISE")
    assert "Start with finding 1: python opconform-results/repro/avg_pool2d_" in output
    assert "are of one kind, intermediate values kept in half precision: --allow half-accumulate accepts" in output


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("RuntimeError: conv2d not built for 'Half' [2, 3]", "RuntimeError: conv3d not built for 'BFloat16' [4]", True),
        ("OSError: cannot open /tmp/ab/k.so", "OSError: cannot open /tmp/cd/k.so", True),
        ("RuntimeError: launch failed, error code 507015", "RuntimeError: launch failed, error code 161002", False),
        ("RuntimeError: it failed\nas it has no tiling", "RuntimeError: it failed\nas memory is corrupt", False),
    ],
)
def test_exceptions_are_told_apart_by_their_cause(one, other, same):
    assert (cause(one) == cause(other)) == same
