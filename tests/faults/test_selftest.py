from dataclasses import replace

import pytest
from cli_tools import opconform

from opconform.engine.check import check_case
from opconform.engine.messages import Task
from opconform.engine.settings import CheckSettings
from opconform.faults import trials
from opconform.faults.backend import VariantBackend
from opconform.faults.library import alternatives, faults
from opconform.language import parse_case
from opconform.operators.invocation import Invocation


@pytest.mark.parametrize("fault", faults(), ids=lambda fault: fault.name)
def test_fault_is_wrong_on_its_witness_until_it_is_fixed(fault):
    case, fixed = parse_case(fault.witness), replace(fault, implementation=Invocation.correct)
    assert check_case(case, VariantBackend(fault), CheckSettings()).status in ("wrong", "imprecise")
    assert check_case(case, VariantBackend(fixed), CheckSettings()).status == "pass"


def test_standard_catches_the_whole_library(tmp_path):
    done = opconform(tmp_path, "selftest")
    assert f"Caught {len(faults())} of {len(faults())} simulated faults" in done.stdout, done.stdout[-3000:]
    assert done.returncode == 0


def test_weak_cases_miss(tmp_path):
    done = opconform(tmp_path, "selftest", "pad(f32[2,3].values(1), (1,1))", "--op", "pad")
    assert done.returncode == 1
    assert done.stdout.count("MISSED") > 5


def test_alternatives_pass_smoke(tmp_path):
    done = opconform(tmp_path, "selftest", "smoke", "--alternatives")
    assert done.returncode == 0, done.stdout
    assert f"of {len(alternatives())} correct kernels" in done.stdout


def test_an_exception_is_no_catch(monkeypatch):
    fault = faults()[0]
    payloads = [Task.of(parse_case(fault.witness)).payload]
    assert trials.first_catch(CheckSettings(), fault.name, payloads) is not None
    monkeypatch.setattr(
        trials, "_backend", lambda name: VariantBackend(replace(fault, implementation=lambda call: 1 / 0))
    )
    assert trials.first_catch(CheckSettings(), fault.name, payloads) is None


@pytest.mark.parametrize(
    "line",
    [
        "grad(lerp(f32[1,2,39].channels_last.uniform(1,1.0000005), f32[2,2,39].channels_last.uniform(1,1.0000005), "
        "f32[39].uniform(-0.5,1.5)), channels_last.uniform(-0.2,1))",
        "grad(batch_norm(f64[44,11,1,5].strides(60,5,5,1).normal(1000,0.5), f64[11].normal(1000,0.5), "
        "f64[11].strided.uniform(0.5,2), f64[11].strided, f64[11], momentum=1, eps=0.5), expanded)",
    ],
)
def test_a_gradient_may_be_the_difference_of_two_sums(line):
    case = parse_case(line)
    kernels = [each for each in alternatives() if case.last.op in each.ops]
    statuses = {check_case(case, VariantBackend(each), CheckSettings(seed=22)).status for each in kernels}
    assert statuses in ({"pass"}, {"undecided"})  # the first one's weight gradient is all rounding
