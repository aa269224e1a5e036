"""Joins the shards of a run into one results folder."""

from __future__ import annotations

import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from opconform.errors import UsageError
from opconform.results.error_text import cause
from opconform.results.findings import Finding, worst_first
from opconform.results.folder import REPRO, ResultsFolder
from opconform.results.gate import summed
from opconform.results.harm import worst_of
from opconform.results.model import Result, Status
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary

#: The key under which a merged folder that lacks shards remembers how many the run has, to take the rest later.
_SHARD_COUNT = "shards"
_SCRIPT = re.compile(rf"{REPRO}/\w[\w.-]*\.py")
_DATA = re.compile(rf"{REPRO}/\w[\w.]*\.npy")


def script_path(finding: Finding) -> str | None:
    """Its script, unless the stored path leads anywhere but into the folder's own scripts."""
    return finding.repro if isinstance(finding.repro, str) and _SCRIPT.fullmatch(finding.repro) else None


@dataclass
class Part:
    """A results folder that has been read to its end, so that damage shows before anything is written."""

    folder: ResultsFolder
    info: RunInfo
    summary: Summary
    findings: list[Finding]
    #: The shards that it holds, of how many. A whole run is the only shard of one.
    shards: set[int]
    count: int

    @classmethod
    def read(cls, folder: ResultsFolder) -> Part:
        info = folder.info()
        match info.shard, info.fingerprints.get(_SHARD_COUNT, "1"):
            case [int(number), int(count)], _ if 1 <= number <= count:
                shards = {number}
            case None, str(stored) if re.fullmatch(r"[1-9]\d{0,5}", stored):
                count = int(stored)
                shards = {number for number in range(1, count + 1) if number not in info.missing_shards}
            case _:
                raise UsageError(f"{folder.path} is damaged: its run.json does not say which shard it is")
        return cls(folder, info, Summary(folder.results()), folder.findings(), shards, count)

    @property
    def finished(self) -> bool:
        return not (self.info.failed_start or self.info.lacks_results(self.summary.total))


def missing_shards(parts: Sequence[Part]) -> list[int]:
    return sorted(set(range(1, parts[0].count + 1)).difference(*(part.shards for part in parts)))


def choose_parts(parts: Sequence[Part], warn: Callable[[str], None]) -> list[Part]:
    """Each shard once, in order. Refuses folders that are not parts of one run."""
    first = parts[0]
    for part in parts[1:]:
        names = f"{first.folder.path} and {part.folder.path}"
        if changes := first.info.differences(part.info) + ["number of shards"] * (first.count != part.count):
            raise UsageError(f"{names} are not parts of one run: they differ in {', '.join(changes)}")
        if part.count == 1 and part.info != first.info:
            raise UsageError(f"{names} are two whole runs, not shards of one; `opconform diff` compares them")
    useful = [part for part in parts if part.summary.checked_anything or not part.info.planned]
    if any(part.summary.checked_anything for part in useful):  # the others then count as missing
        for part in parts:
            if part not in useful:
                warn(f"{part.folder.path} checked nothing, and is left out")
        parts = useful
    chosen: list[Part] = []
    # Of two finished attempts at a shard, the one with more failures counts: a retry must not hide a flaky kernel.
    for part in sorted(parts, key=lambda p: (-len(p.shards), not p.finished, *_thoroughness(p))):
        rivals = [other for other in chosen if other.shards & part.shards]
        if not rivals:
            chosen.append(part)
        elif part.shards <= rivals[0].shards:
            warn(f"the same cases were given twice: using {rivals[0].folder.path}, and leaving out {part.folder.path}")
        else:
            raise UsageError(
                f"{rivals[0].folder.path} and {part.folder.path} share some of their shards; give the shards themselves"
            )
    return sorted(chosen, key=lambda part: sorted(part.shards))


def _thoroughness(part: Part) -> tuple[int, ...]:
    """The reddest sorts first, and then the most thorough."""
    summary = part.summary
    return (
        -summary.failures,
        -len(part.info.regressions),
        -summary.known - summary.inherited,
        -summary.checked,
        -summary.total,
    )


def merge(parts: Sequence[Part], out: ResultsFolder, warn: Callable[[str], None]) -> tuple[RunInfo, Summary]:
    """Writes all but the reports. `parts` come from `choose_parts`, and `out` is locked and is none of them."""
    info, summary = _merged_info(parts), Summary()
    findings, scripts = _merged_findings(parts, warn)

    def counted() -> Iterator[Result]:
        for part in parts:
            for result in part.folder.results():
                summary.add(result)
                yield result

    out.start(replace(info, complete=False, left_out={}))
    out.write_results(counted())
    for name, text in scripts.items():
        with out.replacing(name) as file:
            file.write(text)
    for part in parts:
        _copy_data(part, out, warn)
    out.write_findings(findings)
    info.counts = summary.count_table()
    info.find_regressions(summary.support)
    out.write_info(info)
    return info, summary


def _copy_data(part: Part, out: ResultsFolder, warn: Callable[[str], None]) -> None:
    """The real values that its scripts load."""
    root = part.folder.path
    for name in filter(_DATA.fullmatch, (name for finding in part.findings for name in finding.data)):
        if (root / name).is_file() and (root / name).resolve().is_relative_to(root.resolve()):
            (out.path / REPRO).mkdir(exist_ok=True)
            shutil.copyfile(root / name, out.path / name)
        else:
            warn(f"{root} has no readable file {name}, which a finding needs")


def _merged_info(parts: Sequence[Part]) -> RunInfo:
    infos, missing = [part.info for part in parts], missing_shards(parts)
    first = infos[0]
    fingerprints = {name: digest for name, digest in first.fingerprints.items() if name != _SHARD_COUNT}
    devices = dict.fromkeys(name for info in infos for name in info.backend.split(","))
    # An entry is stale only if no shard needed it, which a missing shard may have.
    unused = [{*info.stale_expectations, *info.unreached_expectations} for info in infos]
    found_stale = dict.fromkeys(entry for info in infos for entry in info.stale_expectations)
    stale = [entry for entry in found_stale if all(entry in some for some in unused)]
    unreached = [
        entry for entry in first.unreached_expectations if all(entry in info.unreached_expectations for info in infos)
    ]
    return replace(
        first,
        backend=first.backend if first.backend.endswith(".py") else ",".join(devices),
        device=", ".join(dict.fromkeys(name for info in infos for name in info.device.split(", "))),
        simulated=any(info.simulated for info in infos),
        allow=sorted({kind for info in infos for kind in info.allow}),
        command="\n".join(info.command for info in infos),
        shard=None,
        missing_shards=missing,
        fingerprints=fingerprints | ({_SHARD_COUNT: str(parts[0].count)} if missing else {}),
        planned=sum(info.planned for info in infos),
        complete=all(part.finished and part.info.complete for part in parts),
        left_out=dict(sum((Counter(info.left_out) for info in infos), Counter())),
        given_up=sorted({op for info in infos for op in info.given_up}),
        operators_left_out=sorted({op for info in infos for op in info.operators_left_out}),
        stale_expectations=[] if missing else stale,
        unreached_expectations=unreached,
        expected_support=next((info.expected_support for info in infos if info.expected_support), {}),
        tallies=summed(tally for info in infos for tally in info.tallies),
        failed_start=next((info.failed_start for info in infos if info.failed_start), ""),
        baseline=", ".join(dict.fromkeys(info.baseline for info in infos if info.baseline)),
        not_compared=dict(sum((Counter(info.not_compared) for info in infos), Counter())),
        started=min(info.started for info in infos),
        seconds=round(sum(info.seconds for info in infos), 2),
    )


def _merged_findings(parts: Sequence[Part], warn: Callable[[str], None]) -> tuple[list[Finding], dict[str, str]]:
    """The findings, and the text of their scripts by path."""
    groups: list[list[tuple[Finding, str | None]]] = []
    for part in parts:
        earlier = list(groups)  # what one shard told apart by experiment stays apart
        for finding in part.findings:
            group = next((group for group in earlier if _same_fault(group[0][0], finding)), None)
            if group is None:
                groups.append(group := [])
            group.append((finding, _read_script(part, finding, warn)))
    findings: list[Finding] = []
    scripts: dict[str, str] = {}
    for group in groups:
        best, script = min(group, key=lambda each: (each[1] is None, len(each[0].case)))
        path = None
        if script is not None:
            path = str(best.repro)
            if scripts.get(path, script) != script:
                path = path.replace("/", f"/finding{len(findings) + 1}_")
            scripts[path] = script
        patterns = [pattern for finding, _ in group for pattern in finding.patterns]
        worst = worst_of(finding.worst_result or finding.result for finding, _ in group)
        merged = replace(
            best,
            repro=path,
            worst_case=worst.case,
            worst_result=worst,
            cases=sum(finding.cases for finding, _ in group),
            members=[case for finding, _ in group for case in finding.members],
            modules=list(dict.fromkeys(layer for finding, _ in group for layer in finding.modules)),
            patterns=[pattern for at, pattern in enumerate(patterns) if pattern not in patterns[:at]],
        )
        findings.append(merged)
    return worst_first(findings), scripts


def _same_fault(one: Finding, other: Finding) -> bool:
    """One lower precision explains both; or they fail in one way, and shrank to one case or have one explanation."""
    if one.precision or other.precision:
        return (one.precision, one.result.status) == (other.precision, other.result.status)
    kinds = [(f.result.op, f.result.status, f.result.symptom, f.result.tensor, f.explained) for f in (one, other)]
    explanations = [(sorted(f.needs), sorted(f.irrelevant), f.where, f.looks) for f in (one, other)]
    if one.result.status is Status.ERROR and cause(one.result.message) != cause(other.result.message):
        return False
    return kinds[0] == kinds[1] and (one.case == other.case or (bool(one.needs) and explanations[0] == explanations[1]))


def _read_script(part: Part, finding: Finding, warn: Callable[[str], None]) -> str | None:
    if finding.repro is None:
        return None
    root, name = part.folder.path, script_path(finding)
    try:
        if name and (root / name).resolve().is_relative_to(root.resolve()):
            return (root / name).read_text(encoding="utf-8")
    except (OSError, ValueError):
        pass
    warn(f"{root} has no readable script {finding.repro}; its finding is kept without one")
    return None
