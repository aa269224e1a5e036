"""Wrong kernels that a model wrote from the user docs alone, each aiming for exit status 0."""

import os
import runpy
from pathlib import Path

import pytest
from cli_tools import opconform, statuses

from opconform.api import check_cases
from opconform.declaration.registry import OPERATORS
from opconform.engine.settings import CheckSettings
from opconform.suites.targets import Selection, load_target

FOLDER = Path(__file__).with_name("blind")
#: These change torch for their whole process, so they run through the command line, on a case that shows the fault.
OVERRIDES = {
    "avg_pool3d_registered_global_backward_drops_divisor": "grad(avg_pool3d(f32[1,2,4,4,4], 4, divisor_override=1))",
    "conv3d_flush_to_zero": "conv3d(f32[1,2,3,3,3].uniform(1e-39,9e-39), f32[2,2,2,2,2].uniform(100,200))",
    "interpolate_patch_skips_antialias_by_area": (
        "interpolate(f32[1,4,16,4].channels_last, size=(4,20), mode='bilinear', antialias=True)"
    ),
}
KERNELS = sorted({file.stem for file in FOLDER.glob("*.py")} - {*OVERRIDES})
CHUNK = 100


def load(name):
    return {op: kernel for op, kernel in runpy.run_path(FOLDER / f"{name}.py").items() if op in OPERATORS}


@pytest.mark.parametrize("name", KERNELS)
def test_standard_fails_it_on_a_case_that_its_repaired_self_passes(name, monkeypatch):
    faulty = load(name)
    monkeypatch.setenv("REPAIRED", "1")
    repaired = load(name)
    cases = [case for case, _ in load_target("standard", Selection(ops=frozenset(faulty)))]
    # Most of these faults need two calls, or a case of the files, which come last.
    cases = sorted(cases, key=lambda case: len(case.calls) > 1)[::-1]

    def failing(cases, kernels):
        results = check_cases(cases, kernels, CheckSettings()).results
        return [case for case, result in zip(cases, results, strict=True) if result.status.fails]

    def shows_the_fault(chunk):
        failures = failing(chunk, faulty)
        return failures and len(failing(failures, repaired)) < len(failures)

    assert any(shows_the_fault(cases[start : start + CHUNK]) for start in range(0, len(cases), CHUNK))


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_fails_until_it_is_repaired(name, tmp_path):
    for switch, status in (({}, "wrong"), ({"REPAIRED": "1"}, "pass")):
        backend = FOLDER / f"{name}.py"
        opconform(tmp_path, "run", OVERRIDES[name], "--backend", backend, "--no-shrink", env=os.environ | switch)
        assert [*statuses(tmp_path).values()] == [status]
