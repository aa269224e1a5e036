"""The statements with which a repro script sees its fault."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opconform.cases.model import Call
from opconform.cases.names import GRADIENT, OUT, OUTPUT, is_result, result_label, variable_name
from opconform.declaration.calls import replace_call
from opconform.engine.forms import Form, forms_of
from opconform.engine.memory_format import torch_format, torchs_formats
from opconform.engine.referee import operands_of
from opconform.lazy import lazy
from opconform.numerics.compare import Mismatch, same_values
from opconform.numerics.precision import FP8
from opconform.operators.invoke import invoke, real_arguments, torch_function, torch_source
from opconform.operators.registry import get_reference
from opconform.results.model import Result, Symptom
from opconform.tensors.buffers import HostTensor
from opconform.triage.script_calls import invocation_source, result_variable, returned_variables
from opconform.triage.script_inputs import SPELLED_OUT, Inputs, source_of, tensor_source


def _unless(condition: str, message: str) -> list[str]:
    return [f"if not ({condition}):", f"    sys.exit({message})"]


@dataclass
class Check:
    """Of the call that failed, whose tensors are `hosts`."""

    guards_contiguous: bool
    call: Call
    hosts: dict[str, HostTensor]
    inputs: Inputs
    result: Result
    mismatch: Mismatch | None

    @property
    def _name(self) -> str:
        return self.result.tensor or OUTPUT

    @lazy
    def _form(self) -> Form:
        shapes = {name: each.shape for name, each in self.call.results.items() if each.shape is not None}
        shapes = shapes or {name: tuple(each.shape) for name, each in self._reference().items()}
        return forms_of(self.call, shapes)[self._name]

    def preparation(self) -> list[str]:
        """The statements that need no backend."""
        if self.result.symptom is Symptom.OVERWRITTEN:
            return ["kept = []"]
        return self._comparison[0] if self.result.worst else []

    def statements(self, call: Call, last: bool) -> tuple[list[str], list[str]]:
        """The statements before one call of the case, and those after each run of it."""
        symptom, name = self.result.symptom, self._name
        got, argument = result_variable(name), variable_name(name)
        if symptom is Symptom.OVERWRITTEN:
            return [], self._overwritten(call, last)
        if not last:
            return [], []
        if symptom is None:
            return [], [] if self.inputs.device == "cpu" else ["output.cpu()  # waits for the device"]
        if symptom is Symptom.TYPE:
            count = len(returned_variables(call))
            parts = "got" if count > 1 else "[got]"
            dense = "isinstance(each, torch.Tensor) and each.layout == torch.strided and not each.is_meta"
            counted = f"isinstance(got, (tuple, list)) and len(got) == {count} and " if count > 1 else ""
            wanted = f"{count} dense tensors" if count > 1 else "a dense tensor"
            return [], _unless(f"{counted}all({dense} for each in {parts})", f"'expected {wanted}'")
        if symptom is Symptom.ALIASED:
            results = [result_variable(each) for each, spec in call.results.items() if spec.written_to != name]
            inside = " or ".join(f"0 <= {each}.data_ptr() - storage.data_ptr() < storage.nbytes()" for each in results)
            return [f"storage = {argument}.untyped_storage()"], [
                f"if {inside}:",
                "    sys.exit('the output is a view')",
            ]
        if symptom is Symptom.DESTINATION:
            same = f"output.data_ptr() == {argument}.data_ptr() and output.stride() == {argument}.stride()"
            return [], _unless(same, repr(f"the result is not in {name}"))
        if symptom is Symptom.MUTATION:
            return self._mutation()
        if symptom is Symptom.FORMAT:
            wanted = torchs_formats(call, get_reference(call.op), operands_of(call, self.hosts))[name][0]
            source = torch_format(wanted, len(self._form.shape))
            message = f'f"{result_label(name)}: strides {{{got}.stride()}}, expected {wanted}"'
            return [], _unless(f"{got}.is_contiguous(memory_format={source})", message)
        if symptom in (Symptom.DTYPE, Symptom.SHAPE):
            dtype, shape, _ = self._form
            message = f'f"got {{{got}.dtype}} {{list({got}.shape)}}, expected {dtype} {list(shape)}"'
            return [], _unless(f"{got}.dtype == {dtype} and {got}.shape == {source_of(shape)}", message)
        _, condition, expected = self._comparison
        shown = "" if expected == "{expected}" else str(list(self.result.worst.index) if self.result.worst else "")
        message = f'f"{result_label(name)}{shown}: got {{got{shown}}}, expected {expected}"'
        widened = ".float()" if self._form.dtype in FP8 else ""
        check = [f"got = {got}.detach().cpu(){widened}", *_unless(condition, message.replace("got[]", "got"))]
        if self._misses_a_subnormal():
            check.insert(0, "torch.set_flush_denormal(False)  # or the comparison itself would take it for zero")
        return [], check

    def _overwritten(self, call: Call, last: bool) -> list[str]:
        if self._name not in (*call.results, *call.derivatives):
            return []
        got = result_variable(self._name)
        changed = "not torch.equal(old.cpu().double().nan_to_num(), copy.cpu().double().nan_to_num())"
        check = [
            "for old, copy in kept:",
            f"    if old.data_ptr() == {got}.data_ptr() or {changed}:",
            "        sys.exit('it overwrote an earlier result')",
        ]
        return [*(check if last else ()), f"kept.append(({got}, {got}.detach().clone()))"]

    def _mutation(self) -> tuple[list[str], list[str]]:
        name, tensor = self._name, variable_name(self._name)
        whole = f"{tensor}.detach()"
        if self.guards_contiguous:
            whole += f".as_strided(({len(self.hosts[name].buffer)},), (1,), 0)"
        bits = "buffer.cpu().contiguous().view(torch.uint8)"
        before = [f"buffer, strides = {whole}, {tensor}.stride()", f"before = {bits}.clone()"]
        same = f"torch.equal({bits}, before) and {tensor}.stride() == strides"
        if name not in self.call.written:
            return before, _unless(same, repr(f"the kernel changed its {name}, or wrote outside it"))
        restore = f"{tensor}.detach().copy_(earlier_values)  # only the gaps must stay as they were"
        check = _unless(same, repr(f"the kernel wrote outside its {name}, or changed its strides"))
        return [*before, f"earlier_values = {tensor}.detach().clone()"], [restore, *check]

    def _misses_a_subnormal(self) -> bool:
        worst, dtype = self.result.worst, self._form.dtype
        return worst is not None and dtype.is_floating_point and 0 < abs(worst.expected) < torch.finfo(dtype).tiny

    def _reference(self) -> dict[str, Tensor]:
        expectations = get_reference(self.call.op).expect(operands_of(self.call, self.hosts))
        return {name: each.exact for name, each in expectations.items()}

    @lazy
    def _comparison(self) -> tuple[list[str], str, str]:
        """The whole result against one tolerance where that shows the fault, and else its worst element alone."""
        mismatch, worst, name = self.mismatch, self.result.worst, self._name
        assert worst is not None
        exact = None if mismatch is None else self._reference()[name]
        before = None if exact is None else self._expected(name, exact)
        if mismatch is not None and exact is not None and before is not None:
            dtype, error = mismatch.got.dtype, (mismatch.got.double() - exact.double()).abs()
            if mismatch.statistic:
                return before, f"(got - expected).abs().mean() <= {mismatch.bound.mean():.3g}", "{expected}"
            if not mismatch.bound.any():
                target = f"expected.to({self._form.dtype}){'.float()' if self._form.dtype in FP8 else ''}"
                return before, f"((got == {target}) | (got.isnan() & expected.isnan())).all()", "{expected}"
            if dtype.is_floating_point and exact.to(dtype).isfinite().all():
                info = torch.finfo(dtype)
                tolerance = float(
                    f"{1.01 * (mismatch.bound + info.eps / 2 * exact.abs().clamp(min=info.tiny)).max():.3g}"
                )
                if math.isfinite(tolerance) and not (error <= tolerance).all():
                    return before, f"(got - expected).abs().max() <= {tolerance}", "{expected}"
        element = f"got[{', '.join(map(str, worst.index)) or '()'}]"
        # Any NaN or infinity may stand for another, unless taking one for another is the fault.
        any_will_do = math.isfinite(worst.got)
        if not math.isfinite(worst.expected):
            is_copied = worst.bound == 0 and get_reference(self.call.op).moves_data(self.call.args)
            if math.isinf(worst.expected) and (is_copied or not any_will_do):
                return [], f"{element} == {source_of(worst.expected)}", str(worst.expected)
            return [], f"not {element}.isfinite()" if any_will_do else f"{element}.isnan()", str(worst.expected)
        low, high = (
            self._rounded(worst.expected + sign * worst.bound if worst.bound else worst.expected) for sign in (-1, 1)
        )
        spreads = any_will_do and exact is not None and not exact[worst.index].isfinite()
        condition = (
            f"{source_of(low)} <= {element}.item() <= {source_of(high)}" + f" or not {element}.isfinite()" * spreads
        )
        return [], condition, f"{worst.expected} (the float64 result), within {worst.bound:.3g}"

    def _rounded(self, number: float) -> float:
        dtype = self._form.dtype
        if not dtype.is_floating_point:
            return round(number)
        return torch.tensor(number, dtype=torch.float64).to(dtype).item()

    def _expected(self, name: str, exact: Tensor) -> list[str] | None:
        """Statements that set `expected`: by torch in float64 where plain torch gives the reference's answer."""
        call = replace_call(self.call, {OUT: None}) if OUT in self.call.written else self.call
        function = torch_source(call)
        # Autograd counts the devices at its first pass, and would not know one that is registered later.
        may_run = is_result(name) or self.inputs.device.startswith(("cpu", "cuda"))
        is_simple = is_result(name) or (name in call.differentiated and list(call.incoming) == [OUTPUT])
        if function is None or call.written or not (may_run and is_simple and self._plain_torch_gives(call, exact)):
            return [f"expected = {tensor_source(exact)}"] if exact.numel() <= SPELLED_OUT else None
        dense = {
            each: self.inputs.dense(spec, f"{variable_name(each)}_values", widen=spec.is_float)
            for each, spec in call.all_tensors.items()
        }
        pick = f"[{self._position(call)}]" if len(call.results) > 1 else ""
        if is_result(name):
            return [f"expected = {invocation_source(function, call, dense)}{pick}"]
        reference = invocation_source(function, call, {**dense, name: "exact"}) + pick
        return [
            f"exact = {dense[name]}.clone().requires_grad_()",
            f"(expected,) = torch.autograd.grad({reference}, exact, {dense[GRADIENT]})",
        ]

    def _position(self, call: Call) -> int:
        """Among the results, of the one that is wrong or that a wrong gradient comes from."""
        return list(call.results).index(self._name) if is_result(self._name) else 0

    def _plain_torch_gives(self, call: Call, exact: Tensor) -> bool:
        values = {
            each: host.values.double() if host.spec.is_float else host.values for each, host in self.hosts.items()
        }
        values = {each: tensor.clone(memory_format=torch.contiguous_format) for each, tensor in values.items()}
        leaf = None if is_result(self._name) else values[self._name].requires_grad_()
        try:
            arguments = real_arguments(call.args, {each: values[each] for each in call.tensors})
            result = invoke(torch_function(call.op, call.args), call.op, arguments)
            result = result[self._position(call)] if len(call.results) > 1 else result
            result = result if leaf is None else torch.autograd.grad(result, leaf, values[GRADIENT])[0]
        except RuntimeError:
            return False
        return result.dtype == exact.dtype and bool(same_values(result, exact).all())
