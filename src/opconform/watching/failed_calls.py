"""From a watched program's failures to findings that can be handed on."""

from __future__ import annotations

import hashlib
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from opconform.cases.model import Call, Case
from opconform.cases.names import variable_name
from opconform.declaration.cost import case_cost
from opconform.engine.runner import Runner
from opconform.engine.settings import CheckSettings
from opconform.language import parse_case
from opconform.results.findings import Finding, worst_first
from opconform.results.folder import REPRO, ResultsFolder
from opconform.results.harm import worst_of
from opconform.results.model import Result
from opconform.triage.clusters import Cluster, Example, Failure
from opconform.triage.examples import OUT_OF_TIME
from opconform.triage.explain import Explanation
from opconform.triage.findings import STARTS_FACTOR, Triage
from opconform.triage.grouping import finding_of, not_explained
from opconform.triage.probe import Deadline, OutOfTime, Probe
from opconform.triage.ways import Kind, Way
from opconform.watching.calls import RealCall
from opconform.watching.requests import FindLookalikes
from opconform.watching.slices import Slicer, data_files, with_files

#: Past so many bytes, the values of a failing call are kept only if it is the first of its operator and symptom.
KEPT_BYTES = 2**31
REAL_VALUES = "the program's own values; generated data of the same range, or of the same mean and spread, passed"
HOLDS_YOUR_DATA = "the script and its .npy files hold your model's data, so look at them before you pass them on"
ONLY_IN_THE_PROGRAM = (
    "the same values pass in a new process, so there is no script: the failure depends on luck, on earlier calls, "
    "or on something that the program sets up, such as a precision flag or a kernel of its own"
)


@dataclass(eq=False)
class _Lead:
    """The failures of one operator in one layer that have one symptom. The first of them stands for all."""

    result: Result
    call: RealCall | None
    #: A failure that stands alone, and that its real values led to.
    example: Result | None = None
    is_unrepeatable: bool = False

    @property
    def group(self) -> Hashable:
        return self.result.precision or (self.result.op, Kind.of(self.result))


def _lead_key(result: Result) -> Hashable:
    return result.module or result.origin, result.op, Kind.of(result)


class FailedCalls:
    """Keeps the real values of failing calls until the program has ended, and then experiments with them."""

    def __init__(self, folder: ResultsFolder, settings: CheckSettings, scratch: Path) -> None:
        self._folder, self._settings, self._scratch = folder, settings, scratch
        self._leads: dict[Hashable, _Lead] = {}
        self._bytes = 0
        #: For the leads that have no example, by their group and whether they failed again.
        self._others: dict[Hashable, Finding] = {}
        #: Failures on generated data, and for each group one that needs real values.
        self._generated: dict[str, Result] = {}
        self._real: dict[Hashable, Example] = {}

    def add(self, call: RealCall, result: Result) -> None:
        """`result` is as it was stored."""
        if _lead_key(result) not in self._leads:
            lead, size = _Lead(result, call), case_cost(call.case).tensor_bytes
            if self._bytes + size > KEPT_BYTES and any(each.group == lead.group for each in self._leads.values()):
                lead.call, size = None, 0
            self._leads[_lead_key(result)], self._bytes = lead, self._bytes + size

    @property
    def backend(self) -> str:
        """The device of the first failure."""
        return next(lead.call.began.backend for lead in self._leads.values() if lead.call)

    def findings(self, runner: Runner, seconds: float, tick: Callable[[], None]) -> list[Finding]:
        """Worst first. Half of the time is for finding cases that stand alone, and the rest for shrinking those."""
        deadline = Deadline(time.monotonic() + seconds / 2, STARTS_FACTOR * seconds)
        probe = Probe(runner.workers()[0], deadline, self._settings.timeout)
        try:
            for lead in self._in_turns():
                self._follow(lead, probe)
                tick()
        except OutOfTime:
            pass
        triage = Triage(self._folder, runner, self._settings, seconds / 2 + max(probe.seconds_left(), 0))
        real = [Cluster.of(each, [Failure(each.result, each.case)]) for each in self._real.values()]
        findings = triage.run(lambda done, total: tick(), list(self._generated.values()), real)
        for finding in findings:
            files = data_files(parse_case(finding.case).last)
            finding.data = [f"{REPRO}/{path.name}" for path in files.values()]
        owners = {case: finding for finding in findings for case in finding.members}
        return self._with_members({key: self._finding_of(lead, owners) for key, lead in self._leads.items()})

    def _in_turns(self) -> list[_Lead]:
        """One of each operator and symptom, then a second of each, and so on."""
        seen: Counter[Hashable] = Counter()
        turns = {}
        for lead in self._leads.values():
            turns[lead], seen[lead.group] = seen[lead.group], seen[lead.group] + 1
        return sorted(turns, key=lambda lead: (turns[lead], bool(lead.result.precision)))

    def _follow(self, lead: _Lead, probe: Probe) -> None:
        peer = next((each for each in self._leads.values() if each.group == lead.group and each.example), None)
        if lead.result.precision and peer:  # the judge has tested that this precision explains it
            lead.example = peer.example
            return
        if lead.call is None:
            return
        probe.begin(self._settings.timeout)
        call = lead.call.began.call
        if not Way(lead.result).persists(again := probe.run(lead.call.case)):
            lead.is_unrepeatable = True
        elif example := self._on_generated_data(probe, call, again):
            lead.example = example
        elif lead.group in self._real:
            lead.example = self._real[lead.group].result
        else:
            self._slice(lead, probe, Slicer(probe, call, again, self._scratch))

    def _on_generated_data(self, probe: Probe, call: Call, result: Result) -> Result | None:
        for case in probe.ask(FindLookalikes(call), Case((call,)), result) or ():
            if Way(result).is_kept(twin := probe.run(case)):
                return self._generated.setdefault(twin.case, twin)
        return None

    def _slice(self, lead: _Lead, probe: Probe, slicer: Slicer) -> None:
        """A slice often has a narrower range than the whole, and generated data may then show the fault after all."""
        notes = [HOLDS_YOUR_DATA]
        try:
            slicer.run()
            lead.example = self._on_generated_data(probe, slicer.call, slicer.result)
        except OutOfTime:
            notes.append(OUT_OF_TIME)
        if lead.example is None:
            case = Case((self._kept(slicer.call),))
            lead.example = slicer.result.about(case)
            self._real[lead.group] = Example(case, lead.example, Explanation(needs=[REAL_VALUES]), notes)

    def _kept(self, call: Call) -> Call:
        """The call with its files beside the scripts."""
        files, folder = data_files(call), (self._folder.path / REPRO).absolute()
        digest = hashlib.blake2b(call.text.encode(errors="replace"), digest_size=4).hexdigest()
        kept = {name: folder / f"{call.op}_{digest}.{variable_name(name)}.npy" for name in files}
        folder.mkdir(exist_ok=True)
        for name, path in files.items():
            shutil.copyfile(path, kept[name])
        return with_files(call, kept)

    def _finding_of(self, lead: _Lead, owners: Mapping[str, Finding]) -> Finding:
        """`owners` has the finding of each example."""
        if lead.example and lead.example.case in owners:
            return owners[lead.example.case]
        if (key := (lead.group, lead.is_unrepeatable)) not in self._others:
            [cluster] = not_explained([Failure(lead.result, parse_case(lead.result.case))])
            if lead.is_unrepeatable:
                cluster.example.notes, cluster.precision = [ONLY_IN_THE_PROGRAM], lead.result.precision
            self._others[key] = finding_of(cluster, explained=lead.is_unrepeatable)
        return self._others[key]

    def _with_members(self, findings: Mapping[Hashable, Finding]) -> list[Finding]:
        """`findings` has one for each lead. So far their members are examples, which give way to the real calls."""
        members: dict[int, list[Result]] = defaultdict(list)
        first_runs: dict[str | None, int] = {}
        for result in self._folder.results():
            first_runs.setdefault(result.module, len(first_runs))
            if result.fails_run:
                members[id(findings[_lead_key(result)])].append(result)
        distinct = {id(finding): finding for finding in findings.values()}
        return worst_first(_about(finding, members[key], first_runs) for key, finding in distinct.items())


def _about(finding: Finding, members: list[Result], first_runs: dict[str | None, int]) -> Finding:
    worst = worst_of(members)
    return replace(
        finding,
        cases=len(members),
        members=list(dict.fromkeys(each.case for each in members)),
        modules=sorted({each.module for each in members if each.module}, key=first_runs.__getitem__),
        worst_case=worst.case,
        worst_result=worst,
        patterns=[],
    )
