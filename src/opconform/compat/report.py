"""What `opconform test` prints, and its JUnit file. No torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from textwrap import indent
from xml.etree.ElementTree import Element, SubElement, tostring

from opconform.compat.model import StrictFinding, TestOutcome
from opconform.reports.text import SIMULATED, plural, printable

MARKS = {"passed": ".", "failed": "F", "skipped": "s"}
JUNIT_START = b"<?xml version='1.0' encoding='utf-8'?>\n<testsuites"


@dataclass
class TestReport:
    simulated: bool
    routed_to: str | None
    strict: bool
    outcomes: list[TestOutcome] = field(default_factory=list)
    interrupted: bool = False

    @property
    def counts(self) -> Counter[str]:
        return Counter(outcome.status for outcome in self.outcomes)

    @property
    def finding_count(self) -> int:
        return sum(len(outcome.findings) for outcome in self.outcomes)

    def why_nothing_was_checked(self) -> str | None:
        if not self.outcomes:
            return "no tests found"
        if not self.counts["passed"]:
            return "every test was skipped, so nothing was checked"
        if self.routed_to and not any(outcome.routed_calls for outcome in self.outcomes):
            return f"no test sent a call to {self.routed_to}, so nothing of it was checked"
        return None

    def _why_no_verdict(self) -> str | None:
        return "it was interrupted" if self.interrupted else self.why_nothing_was_checked()

    def text(self, seconds: float) -> str:
        lines = [""]
        for each in self.outcomes:
            if each.status == "failed":
                lines += [f"FAILED {each.id}", indent(f"{each.details}\n{each.reason}".strip(), "  "), ""]
        if skips := [f"SKIPPED {each.id}: {each.reason}" for each in self.outcomes if each.status == "skipped"]:
            lines += [*skips, ""]
        for each in self.outcomes:
            if each.findings:
                lines += [f"STRICT {each.id}", *(f"  {_finding(finding)}" for finding in each.findings), ""]
        elsewhere = sum(each.status == "passed" and not each.routed_calls for each in self.outcomes)
        if self.routed_to and elsewhere:
            lines.append(f"Of the passed tests, {elsewhere} sent no call to {self.routed_to}.")
        if self.simulated:
            lines.append(SIMULATED)
        if self.interrupted:
            lines.append("Interrupted.")
        totals = ", ".join(f"{self.counts[status]} {status}" for status in MARKS)
        findings = f", {plural(self.finding_count, 'strict finding')}" if self.strict else ""
        return printable("\n".join([*lines, f"{totals}{findings} in {seconds:.1f} s"]))

    def junit(self) -> bytes:
        """A testsuite for each file. A test with a strict finding is a failure."""
        root = Element("testsuites", _totals(self.outcomes))
        for file, group in groupby(self.outcomes, lambda outcome: outcome.file):
            outcomes = list(group)
            suite = SubElement(root, "testsuite", _totals(outcomes), name=printable(file))
            properties = SubElement(suite, "properties")
            if self.simulated:
                SubElement(properties, "property", name="simulated", value=printable(SIMULATED))
            if self.routed_to:
                SubElement(properties, "property", name="backend", value=printable(self.routed_to))
            suite.extend(map(_testcase, outcomes))
        if not self.counts["failed"] and not self.finding_count and (reason := self._why_no_verdict()):
            root.set("errors", "1")
            suite = SubElement(root, "testsuite", name="opconform", tests="1", errors="1")
            SubElement(SubElement(suite, "testcase", name="the run has a verdict"), "error", message=printable(reason))
        return tostring(root, "utf-8", xml_declaration=True)


def _finding(finding: StrictFinding) -> str:
    return f"{finding.place}: {finding.kind}: {finding.message}"


def _tag(outcome: TestOutcome) -> str | None:
    if outcome.status == "failed" or outcome.findings:
        return "failure"
    return "skipped" if outcome.status == "skipped" else None


def _totals(outcomes: list[TestOutcome]) -> dict[str, str]:
    tags = Counter(map(_tag, outcomes))
    counts = {"tests": len(outcomes), "failures": tags["failure"], "errors": 0, "skipped": tags["skipped"]}
    return {**{name: str(count) for name, count in counts.items()}, "time": f"{sum(o.seconds for o in outcomes):.3f}"}


def _testcase(outcome: TestOutcome) -> Element:
    classes = outcome.name.partition("[")[0].split("::")[:-1]  # a parameter may hold "::" too
    owner, name = "::".join([outcome.file, *classes]), outcome.name.split("::", len(classes))[-1] or outcome.file
    case = Element("testcase", classname=printable(owner), name=printable(name), time=f"{outcome.seconds:.3f}")
    if tag := _tag(outcome):
        findings = list(map(_finding, outcome.findings))
        by_strict = bool(findings) and outcome.status != "failed"
        message = findings[0] if by_strict else outcome.reason
        child = SubElement(case, tag, type="strict" if by_strict else outcome.status, message=printable(message))
        child.text = printable("\n".join(filter(None, [outcome.details, outcome.reason, *findings])))
    return case
