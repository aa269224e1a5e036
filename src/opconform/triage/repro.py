"""Writes stand-alone scripts that exit with 1 while a fault is there, and with 0 once it is fixed. Runs in a worker."""

from __future__ import annotations

import math
import runpy
import signal
import sys
import tempfile
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from opconform.backends.base import Backend, Script
from opconform.backends.functions import import_file
from opconform.backends.torch_device import load_extensions
from opconform.cases.model import Call, Case
from opconform.cases.names import is_result, is_second, variable_name
from opconform.engine.check import check_case
from opconform.engine.dirt import DIRT, M_PERTURB, clean
from opconform.engine.referee import Referee, host_tensors
from opconform.engine.referees import referee_for
from opconform.engine.settings import CheckSettings
from opconform.numerics.compare import Mismatch
from opconform.operators.invoke import torch_source
from opconform.reports.text import describe_failure
from opconform.results.model import Result, Status, Symptom
from opconform.tensors.values import tensor_seed
from opconform.triage.looks import is_dirt
from opconform.triage.script_calls import (
    backward_source,
    invocation_source,
    leaf_variable,
    result_variable,
    returned_variables,
)
from opconform.triage.script_checks import Check
from opconform.triage.script_inputs import Inputs

_SURVIVED = 42
_IN_A_CHILD = f"""if "--child" not in sys.argv:  # the fault kills the process, so it runs in another
    sys.exit(int(subprocess.run([sys.executable, __file__, "--child"]).returncode != {_SURVIVED}))"""


class _Access(NamedTuple):
    """How a script reaches the backend. It is text, since the script is written where the backend is not loaded."""

    device: str
    guards_contiguous: bool
    #: For each call that ran.
    scripts: list[Script]
    invocations: list[str]


def scripts(backend: Backend, settings: CheckSettings, case: Case, result: Result, timeout: float) -> list[str]:
    """The shortest first. The next has poison after every tensor, and dirties fresh memory."""
    settings, failed_again = replace(settings, timeout=timeout), False
    if result.worst is not None:
        again = check_case(case, backend, settings, referee_for)
        if failed_again := again.worst is not None and again.call == result.call:
            result = again
    calls = result.calls_run(case)
    invocations = [_invocation(backend, call) for call in calls]
    access = _Access(str(backend.device), backend.guards_contiguous, list(map(backend.script, calls)), invocations)
    return referee_for(calls[-1].op).run(f"{__name__}:write_scripts", access, settings, case, result, failed_again)


def _invocation(backend: Backend, call: Call) -> str:
    try:
        kernel = backend.kernel(call)
    except NotImplementedError:
        kernel = None
    function = backend.script(call).function or torch_source(call) or call.op
    return invocation_source(function, call, {name: variable_name(name) for name in call.tensors}, kernel)


def write_scripts(
    referee: Referee, access: _Access, settings: CheckSettings, case: Case, result: Result, just_failed: bool
) -> list[str]:
    mismatch = referee.mismatch if just_failed else None
    needs_dirt = mismatch is not None and is_dirt(mismatch.got[mismatch.wrong])
    variants = (True,) if needs_dirt else (False, True)
    return [_Script(access, settings, case, result, mismatch, harsh).source() for harsh in variants]


def try_script(backend: Backend | None, settings: CheckSettings, source: str, seconds: int = 0) -> str:
    """Run a script as Python would, and die after any `seconds`. A kernels file that is loaded is not run again."""
    load_extensions()
    signal.alarm(seconds)
    run_path = runpy.run_path
    loader = run_path if backend is None else lambda path: vars(import_file(Path(path)))
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".py", encoding="utf-8") as file:
            file.write(source)
            file.flush()
            sys.argv = [file.name]
            with mock.patch.object(runpy, "run_path", loader):
                run_path(file.name, run_name="__main__")
    except SystemExit as stop:
        return "failed" if stop.code == 1 or isinstance(stop.code, str) else "passed"
    except Exception as error:
        return f"raised {type(error).__name__}"
    finally:
        clean()
    return "passed"


class _Script:
    def __init__(
        self,
        access: _Access,
        settings: CheckSettings,
        case: Case,
        result: Result,
        mismatch: Mismatch | None,
        harsh: bool,
    ) -> None:
        self.access, self.settings, self.case = access, settings, case
        self.result, self.harsh = result, harsh
        self.calls = result.calls_run(case)
        self.hosts = [host_tensors(call, settings.seed, position) for position, call in enumerate(self.calls)]
        guarded = access.guards_contiguous and (harsh or result.symptom is Symptom.MUTATION)
        self.inputs = Inputs(access.device, access.scripts[-1].format_cast, guarded=guarded)
        self.check = Check(access.guards_contiguous, self.calls[-1], self.hosts[-1], self.inputs, result, mismatch)
        self.imports = {"sys"}

    def source(self) -> str:
        # These come before the backend is loaded, since loading it may change torch.
        independent = [*map(self._values, range(len(self.calls))), "\n".join(self.check.preparation())]
        body = [block for position in range(len(self.calls)) for block in self._call(position)]
        start = []
        if self.result.status is Status.CRASH:
            self.imports.add("subprocess")
            start.append(_IN_A_CHILD)
            body.append(f"sys.exit({_SURVIVED})")
        if self.result.status in (Status.TIMEOUT, Status.CRASH):  # a corrupted heap can hang instead of crashing
            self.imports.add("faulthandler")
            seconds = math.ceil(max(self.settings.timeout, 3))
            body.insert(0, f"faulthandler.dump_traceback_later({seconds}, exit=True)  # exits with 1 if the call hangs")
        if self.harsh:
            self.imports.add("ctypes")
            body.insert(
                0,
                f"ctypes.CDLL(None).mallopt({M_PERTURB}, {DIRT[0] ^ 0xFF:#x})  # glibc: dirty fresh memory",
            )
        setups = dict.fromkeys(script.setup.replace("\nimport sys\n", "\n") for script in self.access.scripts)
        notes = [self.case.id, *describe_failure(self.result).split("\n")[:6], "Exits with 1 while the fault is there."]
        header = "\n".join(f"#{' ' * bool(line)}{line}" for line in "\n".join(notes).splitlines())
        imports = "\n".join(f"import {name}" for name in sorted(self.imports))
        torch_imports = "import torch\nimport torch.nn.functional as F"
        # The first two lines of a file can declare its encoding, so no text of a kernel's goes there.
        blocks = ["# A fault, cut down to one small case:\n#\n" + header, imports, *start, torch_imports]
        blocks += [*self.inputs.helpers.values(), *independent, *setups, *body]
        return "\n\n".join(block.strip() for block in blocks if block) + "\n"

    def _values(self, position: int) -> str:
        lines = []
        for name, host in self.hosts[position].items():
            seed = tensor_seed(self.settings.seed, position, name, host.spec)
            lines.append(f"{self._values_name(name, position)} = {self.inputs.values(host, seed)}")
        return "\n".join(lines)

    def _values_name(self, name: str, position: int) -> str:
        return f"{variable_name(name)}_values" + ("" if position == len(self.calls) - 1 else f"_{position + 1}")

    def _placement(self, position: int) -> str:
        call, lines = self.calls[position], []
        earlier = self.calls[position - 1].all_tensors if position and not self.calls[position - 1].written else {}
        for name, host in self.hosts[position].items():
            variable, values = variable_name(name), self._values_name(name, position)
            placed = self.inputs.placed(host, values)
            if earlier.get(name) == host.spec and 0 not in host.geometry.strides and name not in call.written:
                placed = f"{variable}.requires_grad_(False).copy_({values})"  # new data in the same tensor
            if name not in call.differentiated:
                lines.append(f"{variable} = {placed}")
            elif name in call.written:
                leaf = leaf_variable(call, name)
                lines += [f"{variable} = {placed}", f"{leaf} = {variable}.clone().requires_grad_()"]
                lines.append(f"{variable} = {variable}.detach().copy_({leaf})")
            else:
                lines.append(f"{variable} = {placed}.requires_grad_()")
        return "\n".join(lines)

    def _call(self, position: int) -> list[str]:
        call, invocation = self.calls[position], self.access.invocations[position]
        last, symptom = position == len(self.calls) - 1, self.result.symptom
        if call.rejects:
            return [self._placement(position), self._rejection(invocation, last)]
        run = [f"{'got' if last and symptom is Symptom.TYPE else ', '.join(returned_variables(call))} = {invocation}"]
        if not call.grad:
            run = ["with torch.no_grad():", f"    {run[0]}"]
        for target, name in call.written.items():
            if not call.results[name].returned:
                run.append(f"{result_variable(name)} = {variable_name(target)}")
        if call.incoming and (not last or symptom is Symptom.OVERWRITTEN or self._needs_backward()):
            is_of_values = last and symptom not in (None, Symptom.MUTATION, Symptom.OVERWRITTEN)
            needs_second = is_second(self.result.tensor or "") or not is_of_values
            run += backward_source(call, twice=call.is_second_order and needs_second)
        before, check = self.check.statements(call, last)
        once, steps = [self._placement(position), "\n".join(before)], "\n".join([*run, *check])
        runs = max(call.repeat, self.settings.repeat if self.result.attempt or not symptom else 1) if last else 1
        if runs == 1:
            return [*once, steps]
        if call.written:  # each run needs its inputs anew
            once, steps = [], "\n".join(filter(None, [*once, steps]))
        return [*once, f"for _ in range({runs}):\n{textwrap.indent(steps, '    ')}"]

    def _needs_backward(self) -> bool:
        return not is_result(self.result.tensor) and self.result.symptom not in (Symptom.ALIASED, Symptom.DESTINATION)

    def _rejection(self, invocation: str, last: bool) -> str:
        if not last or self.result.status is not Status.ERROR:
            bug = ""
        else:  # it raised, but not to refuse the call
            bug = f"\n    if type(error).__name__ == {self.result.exception!r}:\n        raise"
        handler = f"except Exception as error:{bug}" if bug else "except Exception:\n    pass"
        blame = "\nelse:\n    sys.exit('the call should have raised')" if last and (bug or self.result.symptom) else ""
        return f"try:\n    {invocation}\n{handler}{blame}"
