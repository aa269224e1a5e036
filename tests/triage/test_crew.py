"""Idle workers help with one fault's experiments, and the findings stay the same."""

import time
from collections import Counter

import pytest
from cli_tools import opconform, stored, write_kernels

from opconform.errors import BackendUnavailable
from opconform.language import parse_case
from opconform.results.model import Result, Status
from opconform.triage import crew
from opconform.triage.probe import Deadline, OutOfTime, Probe

KERNELS = """
def pad(x, p):
    time.sleep({seconds})
    with open("calls", "a") as log:
        print(os.getpid(), list(x.shape), file=log)
    return F.pad(x, p) + (x.shape[-1] > 16) + 2 * (x.dtype == torch.float16)
"""
CASES = "pad(T[2, n], (1,1)) for T in (f32, f16) for n in range(12, 24)"
SMALL = [parse_case(f"relu(f32[{size}])") for size in range(1, 21)]


def test_findings_are_those_of_one_worker(tmp_path):
    found = []
    for jobs, seconds in ((1, 0), (4, 0.04)):
        (tmp_path / "calls").write_text("")
        options = ("--backend", write_kernels(tmp_path, KERNELS.format(seconds=seconds)), "--repeat", 1)
        assert opconform(tmp_path, "run", CASES, *options, "--jobs", jobs, "--shrink-time", "5m").returncode == 1
        findings = stored(tmp_path, "findings.json")
        found.append([(each["case"], each["needs"], each["irrelevant"], sorted(each["members"])) for each in findings])
    assert found[0] == found[1]
    assert len(found[0]) == 2
    experiments = Counter(line.split()[0] for line in (tmp_path / "calls").read_text().splitlines()[24:])
    assert sum(count > 5 for count in experiments.values()) >= 4


class Worker:
    def __init__(self, start=0.0, refuses=False):
        self.start_seconds, self._start, self._refuses, self.ran = 0.0, start, refuses, []

    def check(self, task, timeout, fresh):
        if self._refuses:
            raise BackendUnavailable("no room")
        time.sleep(0.01 + (start := self._start * (not self.ran)))
        self.start_seconds += start
        self.ran.append(task.case())
        return Result.of(task.case(), Status.PASS)


@pytest.fixture(autouse=True)
def share_any_work(monkeypatch):
    monkeypatch.setattr(crew, "WORTH_SHARING_SECONDS", 0)


def lead_of(*workers):
    team = crew.Crew(workers, Deadline(time.monotonic() + 600, 600), 60)
    [lead] = team.engage(bool, 1)
    lead.run(parse_case("relu(f16[1])"))
    return team, lead


def test_a_helper_that_is_refused_leaves_its_share_to_the_others():
    team, lead = lead_of(Worker(), Worker(refuses=True), helper := Worker())
    assert [each.case for each in lead.map(Probe.run, SMALL, len(SMALL))] == [case.id for case in SMALL]
    assert [each.worker for each in team.members] == [lead.worker, helper]
    assert helper.ran


def test_no_worker_is_started_for_less_work_than_a_start():
    _, lead = lead_of(Worker(start=1), helper := Worker(start=1))
    assert len(list(lead.map(Probe.run, SMALL[:3], 3))) == 3
    assert helper.ran == []


def test_the_end_of_the_time_stops_the_whole_team():
    team, lead = lead_of(Worker(), Worker())
    answers = lead.map(Probe.run, SMALL, len(SMALL))
    next(answers)
    lead.deadline.cancelled = True
    with pytest.raises(OutOfTime):
        list(answers)
    assert len(team.engage(bool, 2)) == 1
