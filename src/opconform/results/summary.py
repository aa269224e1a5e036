"""A run's counts and coverage, gathered in one pass over its results, and its verdict."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from opconform.results.gate import Support
from opconform.results.layers import Layers
from opconform.results.model import Result, Status
from opconform.results.run_info import RunInfo
from opconform.results.scope import limits_of, not_covered, share_that_ran

#: How many results of each status are kept whole, to be shown.
EXAMPLES = 30
#: How many different reasons are kept for an operator's unchecked cases.
REASONS = 8


@dataclass
class Coverage:
    """What was put to the test for one operator, and what was not."""

    checked: int = 0
    backward: int = 0
    dtypes: set[str] = field(default_factory=set)
    layouts: set[str] = field(default_factory=set)
    modes: set[str] = field(default_factory=set)
    #: Cases that were not checked, by status and reason.
    unchecked: Counter[tuple[Status, str]] = field(default_factory=Counter)


class Summary:
    def __init__(self, results: Iterable[Result] = ()) -> None:
        self.counts: Counter[Status] = Counter()
        #: Failures that an expectations file accounts for.
        self.known_by_status: Counter[Status] = Counter()
        #: Other failures that the baseline shares.
        self.inherited_by_status: Counter[Status] = Counter()
        #: The imprecise results that fail the run, by what `--allow` takes to accept them.
        self.precisions: Counter[str] = Counter()
        #: By operator, the passed cases in which a result's memory format is not torch's.
        self.odd_formats: Counter[str] = Counter()
        #: Each operator and dtype with a failure that fails the run.
        self.failing_cells: set[tuple[str, str]] = set()
        self.cells: dict[tuple[str, str], Counter[Status]] = defaultdict(Counter)
        self.coverage: dict[str, Coverage] = defaultdict(Coverage)
        self.examples: dict[Status, list[Result]] = defaultdict(list)
        self.support = Support()
        #: Of a watched program.
        self.layers = Layers()
        #: `rejects(...)` cases, and those of them that passed.
        self._rejections = self._passed_rejections = 0
        for result in results:
            self.add(result)

    def add(self, result: Result) -> None:
        status, coverage = result.status, self.coverage[result.op]
        self.counts[status] += 1
        self.support.add(result)
        if result.step is not None:
            self.layers.add(result)
        if result.case.startswith("rejects("):
            self._rejections += 1
            self._passed_rejections += status is Status.PASS
        self.cells[result.op, result.dtype][status] += 1
        if result.known is not None:
            self.known_by_status[status] += 1
        elif result.inherited:
            self.inherited_by_status[status] += 1
        elif status is not Status.PASS and len(self.examples[status]) < EXAMPLES:
            self.examples[status].append(result)
        if result.fails_run:
            self.failing_cells.add((result.op, result.dtype))
            self.precisions.update(filter(None, [result.precision]))
        if result.odd_format:
            self.odd_formats[result.op] += 1
        if not status.checked:
            key = (status, result.reason or "")
            coverage.unchecked[
                key if key in coverage.unchecked or len(coverage.unchecked) < REASONS else (status, "")
            ] += 1
            return
        coverage.checked += 1
        coverage.backward += result.tried_backward
        coverage.dtypes.add(result.dtype)
        # Count the formats that really ran, not those that the case asked for.
        coverage.layouts.update(result.formats.values() if result.formats else (result.layout,))
        coverage.modes.update(result.mode.split() if result.mode else ())

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def known(self) -> int:
        return sum(self.known_by_status.values())

    @property
    def inherited(self) -> int:
        return sum(self.inherited_by_status.values())

    @property
    def checked(self) -> int:
        return sum(count for status, count in self.counts.items() if status.checked)

    @property
    def checked_anything(self) -> bool:
        """A backend that refuses the bad calls, and declines all the others, has computed nothing."""
        return self.checked > (self._passed_rejections if self.total > self._rejections else 0)

    @property
    def failures(self) -> int:
        """Those that fail the run."""
        return sum(self.failures_of(status) for status in self.counts if status.fails)

    def failures_of(self, status: Status) -> int:
        return self.counts[status] - self.known_by_status[status] - self.inherited_by_status[status]

    def count_table(self) -> dict[str, int]:
        return {status.value: self.counts[status] for status in Status if self.counts[status]}

    def verdict(self, info: RunInfo) -> tuple[int, str]:
        """The exit status, and a sentence."""
        status, sentence = self._verdict(info)
        return status, sentence + ("" if info.failed_start else share_that_ran(info, self.coverage))

    def _verdict(self, info: RunInfo) -> tuple[int, str]:
        if info.failed_start:
            return 2, "No verdict: the latest run did not start. These results are an earlier run's."
        if invalid := self.counts[Status.INVALID]:
            return 2, f"Bad input: the CPU reference rejects {invalid:,} of the cases."
        if self.failures:
            shared = f" Another {self.inherited:,} fail on the baseline too." * bool(self.inherited)
            failed = f"{self.failures:,} of {self.checked:,} checked cases failed"
            return 1, f"The backend does not conform: {failed}.{shared}"
        if info.program_end:
            return 2, f"No verdict: {info.program_end}. Until then, no call failed of {self.checked:,} checked."
        if info.program and not self.total:
            return 2, "No verdict: the program ran no call that opconform covers, or none that the options select."
        if info.regressions:
            return 1, "The backend has regressed: it does worse than its expectations file records."
        if not self.checked_anything:
            return 2, "Nothing was checked, so there is no verdict."
        if info.missing_shards:
            return 2, f"No verdict: the results lack shard {', '.join(map(str, info.missing_shards))}."
        if info.lacks_results(self.total):
            return 2, f"No verdict: the run is incomplete, with {self.total:,} of {info.planned:,} results."
        limits = limits_of(self.support, self.total - self.checked, self.total) + not_covered(info)
        if self.inherited:
            known = f", and {self.known:,} failed as expected" * bool(self.known)
            shared = f"{self.inherited:,} fail on the baseline too{known}"
            return 0, f"No failure of its own in {self.checked:,} checked cases; {shared}.{limits}"
        if self.known:
            return 0, f"No new failure in {self.checked:,} checked cases; {self.known:,} failed as expected.{limits}"
        return 0, f"The backend conforms on {self.checked:,} checked case{'s' * (self.checked != 1)}.{limits}"
