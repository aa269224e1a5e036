"""What holds for every built-in operator. A new one is tested here by being declared."""

import ast
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opconform
from opconform.backends.functions import KernelsFile
from opconform.backends.registry import open_backend
from opconform.cases.model import Case, Grad
from opconform.custom.verify import sample_calls, verify_results
from opconform.declaration import features
from opconform.declaration.calls import replace_call
from opconform.declaration.registry import BUILT_IN
from opconform.engine import kernel_run, referees
from opconform.engine.check import check_case
from opconform.engine.judge import Judge
from opconform.engine.referee import Referee, host_tensors, operands_of
from opconform.engine.settings import CheckSettings
from opconform.errors import CaseError
from opconform.faults.backend import VariantBackend
from opconform.faults.library import alternatives, correct_kernel, faults
from opconform.intercept import describe_call, recognise
from opconform.language import parse_case
from opconform.numerics.allowances import Allowances
from opconform.numerics.evaluation import Operands
from opconform.operators.invoke import invoke, real_arguments, torch_function
from opconform.operators.registry import get_reference
from opconform.tensors.values import TORCH_DTYPES
from opconform.triage.repro import scripts, try_script

every_operator = pytest.mark.parametrize("op", BUILT_IN)
SETTINGS = CheckSettings()


@cache
def samples(op):
    return [call for call in sample_calls(BUILT_IN[op]) if 0 not in call.output_shape]


def operands(call):
    return operands_of(call, host_tensors(call, 0, 0))


def with_derivatives(call, second=None):
    """As far as the call has any."""
    for grad in (Grad(second=second), Grad()):
        with suppress(CaseError):
            return replace_call(call, grad=grad)
    return call


def several(returned):
    return returned if isinstance(returned, tuple) else (returned,)


@every_operator
def test_the_declared_results_are_torchs(op):
    verify_results(get_reference(op))
    for call in samples(op):
        results = several(invoke(torch_function(op, call.args), op, operands(call).args))
        declared = [(TORCH_DTYPES[each.dtype], each.shape) for each in call.results.values() if each.returned]
        assert [(each.dtype, each.shape) for each in results] == declared, call


@every_operator
def test_its_lines_read_back(op):
    for call in samples(op):
        assert parse_case(call.text).last.args == call.args


class Kernels(TorchDispatchMode):
    """Keeps each call of a kernel that is recognised as one of our operators, with its result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        found = recognise(func, args, kwargs, with_extras=True)
        before = found and Operands(found[1]).mapped(torch.clone).args  # the kernel may write them
        result = func(*args, **(kwargs or {}))
        if found:
            self.seen.append((found[0], before, several(result)[0].clone()))
        return result


@every_operator
def test_its_spellings_are_recognised(op):
    for call in samples(op):
        args, function = operands(call).args, torch_function(op, call.args)
        name, given = invoke(lambda *args, function=function, **kwargs: recognise(function, args, kwargs), op, args)
        assert name in (op, BUILT_IN[op].torch_name(call.args).rpartition(".")[2])
        assert name != op or describe_call(name, given).text == describe_call(op, args).text
        with Kernels() as kernels:
            invoke(function, op, args)
        for name, given, result in kernels.seen:
            torch.testing.assert_close(several(correct(name, given))[0], result, rtol=1e-3, atol=1e-3, equal_nan=True)


def correct(op, args):
    return invoke(correct_kernel(op), op, args)


@every_operator
def test_blocks_and_the_whole_give_one_verdict(op, monkeypatch):
    for name, module in sys.modules.items():
        if name.startswith("opconform.operators.") and hasattr(module, "BLOCK"):
            monkeypatch.setattr(module, "BLOCK", 2)
    call = with_derivatives(samples(op)[0])
    tensors = {name: host.values.clone() for name, host in host_tensors(call, 0, 0).items()}
    leaves = kernel_run.tracked(call, tensors)
    results = kernel_run.named_results(
        call, correct(op, real_arguments(call.args, {n: tensors[n] for n in call.tensors})), tensors
    )
    results |= kernel_run.backward(call, results, tensors, leaves).found if leaves else {}
    results = {name: each.detach() for name, each in results.items()}
    whole, in_blocks = (Judge(call, operands(call), SETTINGS, large=large) for large in (False, True))
    blocks = list(get_reference(op).blocks(in_blocks.operands, call.output_shape))
    assert len(blocks) > 1 or BUILT_IN[op].pieces(call) == 1
    assert whole.verdict(results).status == in_blocks.verdict(results).status == "pass"
    for name, right in results.items():
        spoilt = right.contiguous().clone()
        spoilt.view(-1)[-1] = not spoilt.view(-1)[-1] if spoilt.dtype == torch.bool else spoilt.view(-1)[-1] + 1
        first, second = (judge.verdict({**results, name: spoilt}) for judge in (whole, in_blocks))
        assert (first.status, first.tensor) == (second.status, second.tensor) == ("wrong", name)
        assert first.worst.index == second.worst.index


@every_operator
def test_every_axis_can_change_by_itself(op):
    call = samples(op)[0]
    sizes = features.extents(call)
    assert sizes
    for name, size in sizes.items():
        larger = features.changed(call, {name: size + 1})
        assert features.extents(larger) == {**sizes, name: size + 1}
        assert features.changed(larger, {name: size}) == call


@every_operator
def test_a_correct_alternative_passes(op):
    variants = [each for each in alternatives() if op in each.ops]
    assert variants
    for call in (with_derivatives(samples(op)[0], Grad()), samples(op)[-1]):
        statuses = {check_case(Case((call,)), VariantBackend(each), SETTINGS).status for each in variants}
        assert "pass" in statuses
        assert not any(status.fails for status in statuses)


@every_operator
def test_the_library_has_a_fault_for_it_or_its_kin(op):
    assert any(BUILT_IN[name].kin == BUILT_IN[op].kin for fault in faults() for name in fault.ops)


SPOILS_THE_LAST_ELEMENT = """
import os
from opconform.faults.library import correct_kernel

def {op}(*args, **kwargs):
    result = correct_kernel("{op}")(*args, **kwargs)
    if os.environ["FAULT"] == "1":
        output = result[0] if isinstance(result, tuple) else result
        last = (-1,) * output.dim()
        output[last] = not output[last] if str(output.dtype) == "torch.bool" else output[last] + 1
    return result
"""


@every_operator
def test_a_fault_is_caught_and_its_script_shows_it(op, tmp_path, monkeypatch):
    monkeypatch.setitem(referees._started, True, Referee())
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "kernels.py").write_text(SPOILS_THE_LAST_ELEMENT.format(op=op))
    backend, case = KernelsFile(path, lambda name: open_backend(name, Allowances())), Case((samples(op)[0],))
    monkeypatch.setenv("FAULT", "1")
    result = check_case(case, backend, SETTINGS)
    assert result.status == "wrong"
    source = scripts(backend, SETTINGS, case, result, 10)[0]
    assert try_script(backend, SETTINGS, source) == "failed"
    monkeypatch.setenv("FAULT", "0")
    assert try_script(backend, SETTINGS, source) == "passed"


#: They model a vendor's own operators, or follow torch's functions through a formula, a test or a pasted line.
EXEMPT = (
    *("simulator/", "backends/npu.py", "backends/ascend.py"),
    *("numerics/estimate.py", "numerics/formulas.py", "numerics/activation.py"),
    *("compat/strict/", "intercept/uncovered.py", "language/pasted.py"),
)
#: Names of operators that the core uses in another sense.
HOMONYMS = {"all", "any", "where", "mean", "linear"}


def test_code_outside_the_families_names_no_operator():
    root, named = Path(opconform.__file__).parent, []
    parameters = {name for operator in BUILT_IN.values() for name in operator.params if "_" in name}
    words = (set(BUILT_IN) | parameters) - HOMONYMS - {operator.family for operator in BUILT_IN.values()}
    for path in root.rglob("*.py"):
        place = path.relative_to(root)
        if (place.parts[0] == "operators" and len(place.parts) > 2) or place.as_posix().startswith(EXEMPT):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant) and node.value in words:
                named.append(f"{place}:{node.lineno}: {node.value}")
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[1:2] == ["operators"]:
                named += [f"{place}:{node.lineno}: {node.module}"] if node.module.count(".") > 2 else []
    assert named == []
