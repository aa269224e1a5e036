"""Writes stand-alone scripts that exit with 1 while a fault is there, and with 0 once it is fixed. Runs in a worker."""

from __future__ import annotations

import math
import runpy
import sys
import tempfile
import textwrap

from opconform.backends.base import Backend
from opconform.backends.torch_device import load_extensions
from opconform.cases.model import GRADIENT, Call, Case
from opconform.engine.check import CaseCheck, host_tensors
from opconform.engine.dirt import DIRT, M_PERTURB
from opconform.engine.settings import Settings
from opconform.numerics.compare import Mismatch
from opconform.ops.base import INDICES, OUTPUT
from opconform.ops.invoke import Kernel
from opconform.reports.text import describe_failure
from opconform.results.model import Result, Status, Symptom
from opconform.tensors.values import tensor_seed
from opconform.triage.looks import is_dirt
from opconform.triage.script_calls import invocation_source, torch_source
from opconform.triage.script_checks import Check
from opconform.triage.script_inputs import Inputs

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


class _Script:
    def __init__(
        self, backend: Backend, settings: Settings, case: Case, result: Result, mismatch: Mismatch | None, harsh: bool
    ) -> None:
        self.backend, self.settings, self.case = backend, settings, case
        self.result, self.harsh = result, harsh
        self.calls = result.calls_run(case)
        self.call = self.calls[-1]
        self.hosts = host_tensors(self.call, settings.seed, len(self.calls) - 1)
        guarded = backend.guards_contiguous and (harsh or result.symptom is Symptom.MUTATION)
        self.inputs = Inputs(backend.device, backend.script(self.call).format_cast, guarded=guarded)
        self.check = Check(backend, self.call, self.hosts, self.inputs, result, mismatch)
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

    def _kernel(self, call: Call) -> Kernel | None:
        try:
            return self.backend.kernel(call)
        except NotImplementedError:
            return None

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
        function = self.backend.script(call).function or torch_source(call) or call.op
        names = "output, indices" if call.args.get("return_indices") else "output"
        invocation = invocation_source(function, call, {name: name for name in call.tensors}, self._kernel(call))
        run = [f"{names} = {invocation}"]
        if call.grad and not (
            last and self.result.tensor in (OUTPUT, INDICES) and self.result.symptom is not Symptom.OVERWRITTEN
        ):
            run.append(_backward(call.differentiated))
        if call.rejects:
            return ["\n".join(lines), self._rejection(invocation, last)]
        if not last:
            kept = self.check.result_name() if self.result.symptom is Symptom.OVERWRITTEN and position == 0 else None
            return ["\n".join(lines + run + [f"first, first_copy = {kept}, {kept}.clone()"] * bool(kept))]
        before, check = self.check.statements(invocation)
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


def _backward(wrt: tuple[str, ...]) -> str:
    targets = ", ".join(f"grad_{name}" for name in wrt)
    return f"[{targets}] = torch.autograd.grad(output, [{', '.join(wrt)}], {GRADIENT}, materialize_grads=True)"
