"""What was run, on what: `run.json`."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from opconform.results.gate import Support, Tally, regressions
from opconform.results.metrics import Standards
from opconform.version import __version__

#: Of the whole results folder. Raise it, with a step in `migration.py`, when older readers would misread a file.
FORMAT_VERSION = 1
TOOL = "opconform"
#: The reason in `left_out` for the cases of operators that were given up.
GAVE_UP = "given up"

_Pair = Annotated[list[int], Meta(min_length=2, max_length=2)]
#: An operator, a direction and a dtype.
_CellName = Annotated[str, Meta(pattern=r"^\S+ \S+ \S+$")]


@dataclass
class RunInfo:
    backend: str
    device: str = ""
    simulated: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    switches: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    check: str = "bounds"
    allow: list[str] = field(default_factory=list)
    command: str = ""
    #: What `opconform run CASE` needs to judge a case in the same way.
    rerun_options: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    #: This run's number from 1, and how many there are.
    shard: _Pair | None = None
    #: Of a merged folder: the shards that it lacks.
    missing_shards: list[int] = field(default_factory=list)
    #: Digests of what a resumed run or another shard must share with this one.
    fingerprints: dict[str, str] = field(default_factory=dict)
    #: How many cases the run set out to check, and whether it got to the end.
    planned: int = 0
    complete: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    #: The entries of the expectations file that no longer match a failure.
    stale_expectations: list[str] = field(default_factory=list)
    started: str = ""
    seconds: float = 0.0
    opconform: str = __version__
    #: The entries that no checked case was about.
    unreached_expectations: list[str] = field(default_factory=list)
    #: What the expectations file says was checked, and its entries' counts beside this run's.
    expected_support: dict[_CellName, _Pair] = field(default_factory=dict)
    tallies: list[Tally] = field(default_factory=list)
    #: What those two show to have become worse. Any fails the run.
    regressions: list[str] = field(default_factory=list)
    #: Why a later run in this folder did not start. These results are then no verdict on the backend as it is now.
    failed_start: str = ""
    #: What `--baseline` was, and how many failures could not be compared with it, by the reason.
    baseline: str = ""
    not_compared: dict[str, int] = field(default_factory=dict)
    #: The cases that were left out on purpose, counted by the option that did it, or under `GAVE_UP`.
    left_out: dict[str, int] = field(default_factory=dict)
    #: The operators of which nearly every case hung or crashed, and those of which no case ran.
    given_up: list[str] = field(default_factory=list)
    operators_left_out: list[str] = field(default_factory=list)
    #: The operators that the programs behind captured case files, or a watched one, ran and no case covers.
    uncovered: list[str] = field(default_factory=list)
    #: For `watch`: the script or module, how it failed if it did, and what escaped beside the uncovered operators.
    program: str = ""
    program_end: str = ""
    not_judged: list[str] = field(default_factory=list)
    #: With `--metrics`: the thresholds by which `metrics.csv` judges.
    standards: Standards | None = None

    def lacks_results(self, total: int) -> bool:
        """Whether a folder with `total` results lacks any that the run did not leave out on purpose."""
        return not (self.complete or self.left_out) or total + sum(self.left_out.values()) < self.planned

    def find_regressions(self, support: Support) -> None:
        self.regressions = regressions(Support.from_json(self.expected_support), support, self.tallies)

    def differences(self, other: RunInfo) -> list[str]:
        """What keeps the two runs from being parts of one. Which devices of a kind did the work is no matter."""
        ours, theirs = self._identity(), other._identity()
        changed = [name for name in ours if ours[name] != theirs[name]]
        return [name for name in changed if name != "way of judging" or "seed" not in changed]

    def _identity(self) -> dict[str, Any]:
        kinds = {re.sub(r":\d+$", "", name) for name in self.backend.split(",")}
        return {
            "backend": "kernels" if self.backend.endswith(".py") else kinds,
            "kernels file": self.fingerprints.get("kernels"),
            "seed": self.seed,
            "suite or list of cases": self.fingerprints.get("cases"),
            "way of judging": self.rerun_options,
            "choice of --metrics or --standards": self.standards,
            "library version": {name: each for name, each in self.versions.items() if name not in ("python", "numpy")},
        }

    def to_json(self) -> dict[str, Any]:
        return {"tool": TOOL, "format_version": FORMAT_VERSION, **asdict(self)}
