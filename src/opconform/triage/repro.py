"""Writes stand-alone scripts that exit with 1 while a fault is there, and with 0 once it is fixed. Runs in a worker."""

from __future__ import annotations

import math
import runpy
import sys
import tempfile
import textwrap

import torch
from torch import Tensor

from opconform.backends.base import Backend
from opconform.backends.torch_device import load_extensions
from opconform.cases.model import GRADIENT, Call, Case
from opconform.engine.check import CaseCheck, host_tensors, operands_of
from opconform.engine.dirt import DIRT, M_PERTURB
from opconform.engine.settings import Settings
from opconform.numerics.compare import Mismatch, same_values
from opconform.ops.base import INDICES, OUTPUT
from opconform.ops.invoke import invoke, split_arguments, torch_function
from opconform.ops.registry import OPS
from opconform.reports.text import describe_failure
from opconform.results.model import Result, Status, Symptom, result_label
from opconform.tensors.values import tensor_seed
from opconform.triage.looks import is_dirt
from opconform.triage.script_inputs import SPELLED_OUT, Inputs, source_of, tensor_source

_SURVIVED = 42
_IN_A_CHILD = f"""if "--child" not in sys.argv:  # the fault kills the process, so it runs in another
    sys.exit(int(subprocess.run([sys.executable, __file__, "--child"]).returncode != {_SURVIVED}))"""


def scripts(backend: Backend, settings: Settings, case: Case, result: Result) -> list[str]:
    """The shortest first. The next has poison after every tensor, and dirties fresh memory."""
    mismatch = None
    if result.worst is not None:
        check = CaseCheck(case, backend, settings)
        again = check.run()
        if again.worst is not None and again.call == result.call:
            result, mismatch = again, check.verdict.mismatch
    by_luck = mismatch is not None and is_dirt(mismatch.got[mismatch.wrong])
    return [_Script(backend, settings, case, result, mismatch, harsh).source() for harsh in (False, True)[by_luck:]]


def try_script(_: None, settings: Settings, source: str) -> str:
    """Run a script as Python would, in a process that has only imported torch."""
    load_extensions()
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".py", encoding="utf-8") as file:
            file.write(source)
            file.flush()
            sys.argv = [file.name]
            runpy.run_path(file.name, run_name="__main__")
    except SystemExit as stop:
        return "failed" if stop.code == 1 or isinstance(stop.code, str) else "passed"
    except Exception as error:
        return f"raised {type(error).__name__}"
    return "passed"


class _Name(str):
    """Source, among values."""

    def __repr__(self) -> str:
        return str(self)


def _torch_source(call: Call) -> str | None:
    op = f"conv{len(call.tensors['weight'].shape) - 2}d" if call.op == "npu_convolution" else call.op
    if op == "constant_pad_nd":
        return "torch.constant_pad_nd"
    return f"F.{op}" if torch_function(op) is getattr(torch.nn.functional, op, None) else None


class _Script:
    def __init__(
        self, backend: Backend, settings: Settings, case: Case, result: Result, mismatch: Mismatch | None, harsh: bool
    ) -> None:
        self.backend, self.settings, self.case = backend, settings, case
        self.result, self.mismatch, self.harsh = result, mismatch, harsh
        self.calls = result.calls_run(case)
        self.call = self.calls[-1]
        self.hosts = host_tensors(self.call, settings.seed, len(self.calls) - 1)
        guarded = backend.guards_contiguous and (harsh or result.symptom is Symptom.MUTATION)
        self.inputs = Inputs(backend.device, backend.script(self.call).format_cast, guarded=guarded)
        self.imports = {"sys"}

    def source(self) -> str:
        body = [block for position in range(len(self.calls)) for block in self._call(position)]
        start = []
        if self.result.status is Status.CRASH:
            self.imports.add("subprocess")
            start.append(_IN_A_CHILD)
            body.append(f"sys.exit({_SURVIVED})")
        if self.result.status is Status.TIMEOUT:
            self.imports.add("faulthandler")
            seconds = math.ceil(max(self.settings.timeout, 3))
            body.insert(0, f"faulthandler.dump_traceback_later({seconds}, exit=True)  # exits with 1 if the call hangs")
        if self.harsh:
            self.imports.add("ctypes")
            body.insert(
                0,
                f"ctypes.CDLL(None).mallopt({M_PERTURB}, {DIRT[0] ^ 0xFF:#x})  # glibc: dirty fresh memory",
            )
        setups = dict.fromkeys(self.backend.script(call).setup.replace("\nimport sys\n", "\n") for call in self.calls)
        notes = [self.case.id, *describe_failure(self.result).split("\n")[:6], "Exits with 1 while the fault is there."]
        header = "\n".join(f"#{' ' * bool(line)}{line}" for line in "\n".join(notes).splitlines())
        imports = "\n".join(f"import {name}" for name in sorted(self.imports))
        torch_imports = "import torch\nimport torch.nn.functional as F"
        # The first two lines of a file can declare its encoding, so no text of a kernel's goes there.
        blocks = ["# A fault, cut down to one small case:\n#\n" + header, imports, *start, torch_imports, *setups]
        return "\n\n".join(block.strip() for block in (*blocks, *self.inputs.helpers.values(), *body) if block) + "\n"

    def _invocation(self, function: str, call: Call, tensors: dict[str, str], *, own: bool) -> str:
        arguments = {**call.args, **{name: _Name(tensors[name]) for name in call.tensors}}
        try:
            kernel = self.backend.kernel(call) if own else None
        except NotImplementedError:
            kernel = None
        positional, keywords = split_arguments(call.op, arguments, kernel)
        parts = [*map(source_of, positional), *(f"{name}={source_of(value)}" for name, value in keywords.items())]
        return f"{function}({', '.join(parts)})"

    def _call(self, position: int) -> list[str]:
        call, last = self.calls[position], position == len(self.calls) - 1
        hosts = self.hosts if last else host_tensors(call, self.settings.seed, position)
        earlier = self.calls[position - 1].all_tensors if position else {}
        lines = []
        for name, host in hosts.items():
            seed = tensor_seed(self.settings.seed, position, name, host.spec)
            lines.append(f"{name}_values = {self.inputs.values(host, seed)}")
            placed = self.inputs.placed(host, f"{name}_values")
            if earlier.get(name) == host.spec and 0 not in host.geometry.strides:
                placed = f"{name}.detach().copy_({name}_values)"  # new data in the same buffer
            lines.append(f"{name} = {placed}{'.requires_grad_()' * (name in call.differentiated)}")
        function = self.backend.script(call).function or _torch_source(call) or call.op
        names = "output, indices" if call.args.get("return_indices") else "output"
        invocation = self._invocation(function, call, {name: name for name in call.tensors}, own=True)
        run = [f"{names} = {invocation}"]
        if call.grad and not (
            last and self.result.tensor in (OUTPUT, INDICES) and self.result.symptom is not Symptom.OVERWRITTEN
        ):
            run.append(_backward(call.differentiated))
        if call.rejects:
            return ["\n".join(lines), self._rejection(invocation, last)]
        if not last:
            kept = self._result_name() if self.result.symptom is Symptom.OVERWRITTEN and position == 0 else None
            return ["\n".join(lines + run + [f"first, first_copy = {kept}, {kept}.clone()"] * bool(kept))]
        before, check = self._check(invocation)
        if self.result.symptom is Symptom.TYPE:
            run = []
        steps = "\n".join([*run, *check])
        runs = max(call.repeat, self.settings.repeat if self.result.attempt or not self.result.symptom else 1)
        return [
            "\n".join(lines),
            "\n".join(before),
            f"for _ in range({runs}):\n{textwrap.indent(steps, '    ')}" if runs > 1 else steps,
        ]

    def _rejection(self, invocation: str, last: bool) -> str:
        blame = "\nelse:\n    sys.exit('the call should have raised')" if last and self.result.symptom else ""
        return f"try:\n    {invocation}\nexcept Exception:\n    pass{blame}"

    def _result_name(self) -> str:
        name = self.result.tensor or OUTPUT
        return name if name in (OUTPUT, INDICES) else f"grad_{name}"

    def _check(self, invocation: str) -> tuple[list[str], list[str]]:
        """The statements before the call, and those after it."""
        symptom, name, got = self.result.symptom, self.result.tensor or OUTPUT, self._result_name()

        def unless(condition: str, message: str) -> list[str]:
            return [f"if not ({condition}):", f"    sys.exit({message})"]

        if symptom is None:
            return [], ["output.cpu()  # waits for the device"] * (self.backend.device.type != "cpu")
        if symptom is Symptom.TYPE:
            if self.call.args.get("return_indices"):
                return [], [
                    f"got = {invocation}",
                    *unless("isinstance(got, (tuple, list)) and len(got) == 2", "'expected a pair'"),
                ]
            dense = "isinstance(got, torch.Tensor) and got.layout == torch.strided and not got.is_meta"
            return [], [f"got = {invocation}", *unless(dense, "'expected a dense tensor'")]
        if symptom is Symptom.OVERWRITTEN:
            return [], unless(
                "torch.equal(first.cpu().nan_to_num(), first_copy.cpu().nan_to_num())", "'the first result changed'"
            )
        if symptom is Symptom.MUTATION:
            host = self.hosts[name]
            whole = (
                f"{name}.detach().as_strided(({len(host.buffer)},), (1,), 0)"
                if self.backend.guards_contiguous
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
        before, condition, expected = self._comparison(name)
        shown = "" if expected == "{expected}" else str(list(self.result.worst.index) if self.result.worst else "")
        message = f'f"{result_label(name)}{shown}: got {{got{shown}}}, expected {expected}"'
        return before, [f"got = {got}.detach().cpu()", *unless(condition, message.replace("got[]", "got"))]

    def _reference(self) -> dict[str, Tensor]:
        expectations = OPS[self.call.op].expect(operands_of(self.call, self.hosts))
        return {name: each.exact for name, each in expectations.items()}

    def _comparison(self, name: str) -> tuple[list[str], str, str]:
        """The whole result against one tolerance where that shows the fault, and else its worst element alone."""
        mismatch, worst = self.mismatch, self.result.worst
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
        call, function = self.call, _torch_source(self.call)
        if function is not None and self._plain_torch_gives(name, exact):
            dense = {
                each: self.inputs.dense(spec, f"{each}_values", widen=spec.is_float)
                for each, spec in call.all_tensors.items()
            }
            pick = "" if not call.args.get("return_indices") else f"[{int(name == INDICES)}]"
            if name in (OUTPUT, INDICES):
                return [f"expected = {self._invocation(function, call, dense, own=False)}{pick}"]
            reference = self._invocation(function, call, {**dense, name: "exact"}, own=False) + pick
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


def _backward(wrt: tuple[str, ...]) -> str:
    targets = ", ".join(f"grad_{name}" for name in wrt)
    return f"[{targets}] = torch.autograd.grad(output, [{', '.join(wrt)}], {GRADIENT}, materialize_grads=True)"
