"""`--metrics`: the figures of Ascend's accuracy standards, which decide none of our verdicts."""

import csv

import pytest
import torch
from cli_tools import opconform, results, write_kernels
from watch_tools import watch

from opconform.engine.measure import combined, error_sums
from opconform.language.toml import read_toml
from opconform.reports.metrics import text_cell
from opconform.results.metrics import SHIPPED_STANDARDS, Standards

STANDARDS = Standards.from_toml(read_toml(SHIPPED_STANDARDS))


def measured(got, exact, dtype=torch.float32):
    sums = error_sums(torch.tensor(got, dtype=dtype), torch.tensor(exact, dtype=torch.float64), STANDARDS)
    return combined([sums], STANDARDS)


def rows(folder):
    with open(folder / "opconform-results" / "metrics.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_figures_follow_their_definitions():
    metrics = measured([1.0, 2.5, -3.0, 8.0], [1.0, 2.0, -4.0, 8.0])
    assert (metrics.max_abs, metrics.matched_share) == (1, 0.5)
    assert (metrics.mere, metrics.mare, metrics.rmse) == pytest.approx((0.125, 0.25, (1.25 / 4) ** 0.5))


def test_blocks_give_the_figures_of_the_whole():
    exact = torch.linspace(-3, 5, 100, dtype=torch.float64)
    got = (exact * 1.003).half()
    blocks = [error_sums(*pair, STANDARDS) for pair in zip(got.split(37), exact.split(37))]
    whole = combined([error_sums(got, exact, STANDARDS)], STANDARDS)
    assert vars(combined(blocks, STANDARDS)) == pytest.approx(vars(whole))


@pytest.mark.parametrize(
    ("got", "exact", "passed"),
    [
        ([1.0] * 200, [1.0] * 200, {"mixed_tolerance", "mere_mare", "ulp"}),
        ([1.005] + [1.0] * 199, [1.0] * 200, {"mixed_tolerance", "ulp"}),
        ([1.5] + [1.0] * 199, [1.0] * 200, {"ulp"}),
        ([1.0001] * 200, [1.0] * 200, {"mixed_tolerance", "mere_mare"}),
        ([float("nan")] + [1.0] * 199, [1.0] * 200, set()),
        ([float("nan"), float("inf")], [float("nan"), 1e300], {"mixed_tolerance", "mere_mare", "ulp"}),
    ],
)
def test_each_standard_has_its_own_verdict(got, exact, passed):
    assert {name for name, passes in STANDARDS.verdicts(measured(got, exact), None).items() if passes} == passed


def test_two_benchmarks_pass_up_to_the_level_of_the_ratio():
    verdicts = STANDARDS.verdicts(measured([1.0014], [1.0]), measured([1.001], [1.0]))
    assert [verdicts[f"two_benchmarks_l{level}"] for level in range(3)] == [True, True, False]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "1.10", "\t=1"])
def test_text_that_a_spreadsheet_would_compute_stays_text(text):
    assert text_cell(text).startswith("'")


def test_a_run_gives_ratios_to_its_baseline_and_keeps_its_own_verdict(tmp_path):
    kernels = write_kernels(tmp_path, "def exp(input):\n    return torch.exp(input) * 1.00002\n")
    options = ["--backend", kernels, "--baseline", "cpu", "--metrics", "--no-shrink"]
    assert opconform(tmp_path, "run", "grad(exp(f32[50]))", *options).returncode == 1
    output, gradient = rows(tmp_path)
    assert (output["tensor"], output["status"], output["mere_mare"]) == ("output", "wrong", "pass")
    assert float(output["mere"]) == pytest.approx(2e-5, rel=0.05)
    assert float(output["mere_ratio"]) == pytest.approx(float(output["mere"]) / float(output["baseline_mere"]))
    assert gradient["tensor"] != "output"


def test_a_watched_layer_fails_stricter_standards_and_the_run_still_passes(tmp_path):
    strict = SHIPPED_STANDARDS.read_text().replace("mere = 0.0001220703125", "mere = 0")
    (tmp_path / "strict.toml").write_text(strict)
    program = """
        model = nn.Sequential()
        model.add_module("=cmd, é", nn.Tanh())
        model(torch.randn(9))
    """
    assert watch(tmp_path, program, "--standards", "strict.toml").returncode == 0
    [row], [result] = rows(tmp_path), results(tmp_path)
    assert (row["module"], row["mere_mare"], row["mixed_tolerance"]) == ("'=cmd, é", "fail", "pass")
    assert (result["module"], result["status"]) == ("=cmd, é", "pass")


def test_a_standards_file_with_a_bad_key_is_named(tmp_path):
    (tmp_path / "bad.toml").write_text(SHIPPED_STANDARDS.read_text().replace("max_abs = 0.1", "max_abs = -1"))
    done = opconform(tmp_path, "run", "exp(f32[5])", "--standards", "bad.toml")
    assert done.returncode == 2
    assert "bad.toml" in done.stderr and "max_abs" in done.stderr
