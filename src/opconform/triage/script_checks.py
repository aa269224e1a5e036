"""The statements with which a repro script sees its fault."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opconform.cases.model import GRADIENT, Call
from opconform.engine.referee import operands_of
from opconform.numerics.compare import Mismatch, same_values
from opconform.numerics.lazy import lazy
from opconform.ops.base import INDICES, OUTPUT
from opconform.ops.invoke import invoke, torch_function, torch_source
from opconform.ops.registry import OPS
from opconform.results.model import Result, Symptom, result_label
from opconform.tensors.buffers import HostTensor
from opconform.triage.script_calls import invocation_source
from opconform.triage.script_inputs import SPELLED_OUT, Inputs, source_of, tensor_source


@dataclass
class Check:
    """Of the call that failed, whose tensors are `hosts`."""

    guards_contiguous: bool
    call: Call
    hosts: dict[str, HostTensor]
    inputs: Inputs
    result: Result
    mismatch: Mismatch | None

    def result_name(self) -> str:
        name = self.result.tensor or OUTPUT
        return name if name in (OUTPUT, INDICES) else f"grad_{name}"

    def preparation(self) -> list[str]:
        """The statements that need no backend."""
        if self.result.symptom is Symptom.OVERWRITTEN:
            return ["kept = []"]
        return self._comparison[0] if self.result.worst else []

    def statements(self, call: Call, last: bool) -> tuple[list[str], list[str]]:
        """The statements before one call of the case, and those after each run of it."""
        symptom, name, got = self.result.symptom, self.result.tensor or OUTPUT, self.result_name()

        def unless(condition: str, message: str) -> list[str]:
            return [f"if not ({condition}):", f"    sys.exit({message})"]

        if symptom is Symptom.OVERWRITTEN:
            if name not in (OUTPUT, *call.differentiated) and not (name == INDICES and call.args.get("return_indices")):
                return [], []
            changed = "not torch.equal(old.cpu().nan_to_num(), copy.cpu().nan_to_num())"
            check = [
                "for old, copy in kept:",
                f"    if old.data_ptr() == {got}.data_ptr() or {changed}:",
                "        sys.exit('it overwrote an earlier result')",
            ]
            return [], [*(check if last else ()), f"kept.append(({got}, {got}.detach().clone()))"]
        if not last:
            return [], []
        if symptom is None:
            return [], ["output.cpu()  # waits for the device"] * (self.inputs.device != "cpu")
        if symptom is Symptom.TYPE:
            if self.call.args.get("return_indices"):
                return [], unless("isinstance(got, (tuple, list)) and len(got) == 2", "'expected a pair'")
            dense = "isinstance(got, torch.Tensor) and got.layout == torch.strided and not got.is_meta"
            return [], unless(dense, "'expected a dense tensor'")
        if symptom is Symptom.ALIASED:
            inside = "0 <= output.data_ptr() - storage.data_ptr() < storage.nbytes()"
            return [f"storage = {name}.untyped_storage()"], [f"if {inside}:", "    sys.exit('the output is a view')"]
        if symptom is Symptom.MUTATION:
            host = self.hosts[name]
            whole = (
                f"{name}.detach().as_strided(({len(host.buffer)},), (1,), 0)"
                if self.guards_contiguous
                else f"{name}.detach()"
            )
            bits = "buffer.cpu().contiguous().view(torch.uint8)"
            same = f"torch.equal({bits}, before) and {name}.stride() == strides"
            return [f"buffer, strides = {whole}, {name}.stride()", f"before = {bits}.clone()"], unless(
                same, repr(f"the kernel changed its {name}, or wrote outside it")
            )
        if symptom in (Symptom.DTYPE, Symptom.SHAPE):
            like = self.hosts[name if name in self.hosts else next(iter(self.hosts))].values
            dtype = torch.int64 if name == INDICES else like.dtype
            shape = (
                tuple(like.shape)
                if name in self.hosts
                else self.call.output_shape or tuple(self._reference()[name].shape)
            )
            message = f'f"got {{{got}.dtype}} {{list({got}.shape)}}, expected {dtype} {list(shape)}"'
            return [], unless(f"{got}.dtype == {dtype} and {got}.shape == {source_of(shape)}", message)
        _, condition, expected = self._comparison
        shown = "" if expected == "{expected}" else str(list(self.result.worst.index) if self.result.worst else "")
        message = f'f"{result_label(name)}{shown}: got {{got{shown}}}, expected {expected}"'
        check = [f"got = {got}.detach().cpu()", *unless(condition, message.replace("got[]", "got"))]
        if self._misses_a_subnormal():
            check.insert(0, "torch.set_flush_denormal(False)  # or the comparison itself would take it for zero")
        return [], check

    def _misses_a_subnormal(self) -> bool:
        worst, dtype = self.result.worst, next(iter(self.hosts.values())).values.dtype
        return worst is not None and dtype.is_floating_point and 0 < abs(worst.expected) < torch.finfo(dtype).tiny

    def _reference(self) -> dict[str, Tensor]:
        expectations = OPS[self.call.op].expect(operands_of(self.call, self.hosts))
        return {name: each.exact for name, each in expectations.items()}

    @lazy
    def _comparison(self) -> tuple[list[str], str, str]:
        """The whole result against one tolerance where that shows the fault, and else its worst element alone."""
        mismatch, worst, name = self.mismatch, self.result.worst, self.result.tensor or OUTPUT
        assert worst is not None
        exact = None if mismatch is None else self._reference()[name]
        before = None if exact is None else self._expected(name, exact)
        if mismatch is not None and exact is not None and before is not None:
            dtype, error = mismatch.got.dtype, (mismatch.got.double() - exact.double()).abs()
            if mismatch.statistic:
                return before, f"(got - expected).abs().mean() <= {mismatch.bound.mean():.3g}", "{expected}"
            if not mismatch.bound.any():
                return before, f"((got == expected.to({dtype})) | (got.isnan() & expected.isnan())).all()", "{expected}"
            if dtype.is_floating_point and exact.to(dtype).isfinite().all():
                info = torch.finfo(dtype)
                tolerance = float(
                    f"{1.01 * (mismatch.bound + info.eps / 2 * exact.abs().clamp(min=info.tiny)).max():.3g}"
                )
                if math.isfinite(tolerance) and not (error <= tolerance).all():
                    return before, f"(got - expected).abs().max() <= {tolerance}", "{expected}"
        element = f"got[{', '.join(map(str, worst.index)) or '()'}]"
        if isinstance(worst.expected, float) and not math.isfinite(worst.expected):
            if worst.bound == 0 and OPS[self.call.op].moves_data(self.call.args) and math.isinf(worst.expected):
                return [], f"{element} == {source_of(worst.expected)}", str(worst.expected)
            return [], f"not {element}.isfinite()", str(worst.expected)
        low, high = (
            self._rounded(worst.expected + sign * worst.bound if worst.bound else worst.expected, name)
            for sign in (-1, 1)
        )
        spreads = exact is not None and bool(exact[worst.index].isnan() | exact[worst.index].isinf())
        condition = (
            f"{source_of(low)} <= {element}.item() <= {source_of(high)}" + f" or not {element}.isfinite()" * spreads
        )
        return [], condition, f"{worst.expected} (the float64 result), within {worst.bound:.3g}"

    def _rounded(self, number: float, name: str) -> float:
        dtype = self.hosts[name if name in self.hosts else next(iter(self.hosts))].values.dtype
        if name == INDICES or not dtype.is_floating_point:
            return round(number)
        return torch.tensor(number, dtype=torch.float64).to(dtype).item()

    def _expected(self, name: str, exact: Tensor) -> list[str] | None:
        """Statements that set `expected`: by torch in float64 where plain torch gives the reference's answer."""
        call, function = self.call, torch_source(self.call)
        # Autograd counts the devices at its first pass, and would not know one that is registered later.
        may_run = name in (OUTPUT, INDICES) or self.inputs.device.startswith(("cpu", "cuda"))
        if function is not None and may_run and self._plain_torch_gives(name, exact):
            dense = {
                each: self.inputs.dense(spec, f"{each}_values", widen=spec.is_float)
                for each, spec in call.all_tensors.items()
            }
            pick = "" if not call.args.get("return_indices") else f"[{int(name == INDICES)}]"
            if name in (OUTPUT, INDICES):
                return [f"expected = {invocation_source(function, call, dense)}{pick}"]
            reference = invocation_source(function, call, {**dense, name: "exact"}) + pick
            return [
                f"exact = {dense[name]}.clone().requires_grad_()",
                f"(expected,) = torch.autograd.grad({reference}, exact, {dense[GRADIENT]})",
            ]
        return [f"expected = {tensor_source(exact)}"] if exact.numel() <= SPELLED_OUT else None

    def _plain_torch_gives(self, name: str, exact: Tensor) -> bool:
        values = {
            each: host.values.double() if host.spec.is_float else host.values for each, host in self.hosts.items()
        }
        values = {each: tensor.clone(memory_format=torch.contiguous_format) for each, tensor in values.items()}
        try:
            if name in values:
                values[name].requires_grad_()
            result = invoke(torch_function(self.call.op), self.call.op, {**self.call.args, **values})
            result = result[name == INDICES] if isinstance(result, tuple) else result
            result = torch.autograd.grad(result, values[name], values[GRADIENT])[0] if name in values else result
        except RuntimeError:
            return False
        return result.dtype == exact.dtype and bool(same_values(result, exact).all())
