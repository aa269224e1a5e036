"""Odd indices hide nothing, and an error goes by its cause."""

import io

from cli_tools import results, stored
from device_tools import run_on

from opconform.errors import describe_error
from opconform.language import parse_case
from opconform.reports.junit import write_junit
from opconform.results.error_text import cause, is_like, telling_pattern
from opconform.results.model import Result, Status
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary

INT32 = """
def pool(function):
    def kernel(x, size, return_indices=False):
        y, indices = function(x, size, return_indices=True)
        if y.requires_grad and x.shape[0] > 4:
            y.register_hook(lambda gradient: 2 * gradient)
        return (y, indices.int() if x.dim() > 2 else torch.zeros(7, dtype=torch.int8)) if return_indices else y
    return kernel

max_pool1d, adaptive_max_pool2d = pool(F.max_pool1d), pool(F.adaptive_max_pool2d)
"""
QUEUED = (
    "RuntimeError: The Inner error is reported as above. The process exits for this inner error, and the current "
    "working operator name is Conv2D.\nSince the operator is called asynchronously, {advice}\n"
    "Note: ASCEND_LAUNCH_BLOCKING=1 {advice}\n[ERROR] 2026-01-0{n}-10:00:00 (PID:{n}, Device:0, RankID:-1) "
    "ERR00100 PTA call acl api failed.\nEZ1001: [PID: {n}] 2026-01-0{n}-10:00:00.1.2 {reason}\n"
    "    TraceBack (most recent call last):"
)


def queued(reason, n=1):
    return QUEUED.format(advice="some long advice " * 20, reason=reason, n=n)


def test_odd_indices_are_one_finding_and_hide_no_wrong_gradient(tmp_path):
    lines = (
        "grad(max_pool1d(f32[n,2,6], 2, return_indices=True)) for n in (2, 3, 6, 7)",
        "grad(max_pool1d(f32[n,6], 2, return_indices=True)) for n in (2, 6)",
        "adaptive_max_pool2d(f32[2,2,6,6], 2, return_indices=True)",
    )
    run_on(tmp_path, INT32, *lines)
    assert [each["tensor"] for each in results(tmp_path)].count("input") == 3
    findings = stored(tmp_path, "findings.json")
    assert [each["cases"] for each in findings if each["result"]["tensor"] == "indices"] == [4]
    assert sum(each["cases"] for each in findings if each["result"]["tensor"] == "input") == 3


def test_int32_indices_that_point_elsewhere_are_wrong_values(tmp_path):
    source = """
    def max_pool1d(x, k, return_indices):
        y, indices = F.max_pool1d(x, k, return_indices=True)
        return y, indices.int() + 9
    """
    run_on(tmp_path, source, "max_pool1d(f32[1,6], 2, return_indices=True)", "--no-shrink")
    assert [(each["symptom"], each["tensor"]) for each in results(tmp_path)] == [("values", "indices")]


def test_queued_errors_are_told_apart_by_their_last_lines():
    stride, again, groups = queued("stride 64 is too large"), queued("stride 99 is too large", 2), queued("bad groups")
    assert cause(stride) == cause(again) != cause(groups)
    pattern = telling_pattern(stride, 300)
    assert is_like(pattern, again) and not is_like(pattern, groups)
    assert "stride 64 is too large" in Result(Status.ERROR, stride).synopsis[:200]


def test_a_very_long_error_keeps_its_end():
    assert describe_error(RuntimeError("log " * 1000 + "the cause")).endswith("the cause")


def test_junit_stays_within_gitlabs_limit():
    case = parse_case("grad(conv2d(f16[2,16,14,14].channels_last, f16[8,16,3,3], f16[8], stride=2, padding=1))")
    failed = [Result.of(case, Status.ERROR, "RuntimeError: " + "long words " * 10 + "-" * 1900)] * 45_000
    file, summary = io.StringIO(), Summary(failed)
    write_junit(file, RunInfo("npu", complete=True), summary, failed)
    assert file.getvalue().count("<error ") == 45_000
    assert len(file.getvalue()) < 30_000_000
