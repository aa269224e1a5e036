"""Kernels files, operators and a backend that were written for the release get the verdicts that it gave them."""

import runpy
from collections import Counter

import pytest
from released_tools import read_json, unpack_project, verdict

import opconform
from opconform.declaration.registry import OPERATORS
from opconform.suites.targets import Selection, load_target

VERDICTS = read_json("verdicts.json.xz")


def backend_of(name, folder):
    module = runpy.run_path(str(unpack_project(folder) / f"{name}.py"))
    return module["MyChip"]() if "MyChip" in module else {op: module[op] for op in OPERATORS if op in module}


@pytest.mark.parametrize("name", VERDICTS)
def test_its_cases_get_the_same_verdicts(name, tmp_path):
    backend = backend_of(name, tmp_path)
    assert {line: verdict(opconform.check(line, backend)) for line in VERDICTS[name]} == VERDICTS[name]


def new_forms(call):
    """What the release could not ask of a kernel."""
    layouts = " ".join(each.layout for each in call.all_tensors.values())
    forms = {
        "second derivative": call.is_second_order,
        "out": "out" in call.tensors,
        "mixed dtypes": len({each.dtype for each in call.tensors.values()}) > 1 and not call.rejects,
        "layout": "permuted" in layouts or ".offset" in layouts,
    }
    return [form for form, has in forms.items() if has]


def test_correct_kernels_stay_green_on_the_new_forms_of_call_in_standard(tmp_path):
    kernels, seen = backend_of("correct_kernels", tmp_path), Counter()
    for case, _ in load_target("standard", Selection.parse(list(kernels), [])):
        kinds = [(case.last.op, form) for form in new_forms(case.last)]
        if any(seen[kind] < 6 for kind in kinds):
            seen.update(kinds)
            outcome = opconform.check(case, kernels)
            assert not outcome.status.fails and outcome.status != "invalid", str(outcome)
    assert {form for _, form in seen} == {"second derivative", "out", "mixed dtypes", "layout"}


def test_an_undeclared_operator_works_in_place_if_its_reference_does():
    """The other side of `not_in_place.py`."""
    opconform.register_operator("abs_", lambda x: x.abs_(), opconform.Exact())
    assert opconform.check("abs_(f32[3])", lambda x: x.abs_())
    assert opconform.check("abs_(f32[3])", lambda x: x.abs()).symptom == "destination"
