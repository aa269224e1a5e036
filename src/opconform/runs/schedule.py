"""Takes a plan's cases through a runner, within the user's limits, and counts what was left out. No torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from opconform.engine.cutoff import Cutoff, Losses
from opconform.engine.runner import Runner
from opconform.results.model import Result, Status
from opconform.results.run_info import GAVE_UP, RunInfo
from opconform.runs.plan import Plan


@dataclass(frozen=True)
class Limits:
    failures: int | None = None
    seconds: float | None = None
    elements: int | None = None


class Schedule:
    def __init__(self, plan: Plan, limits: Limits, is_inherited: Callable[[Result], bool]) -> None:
        self._plan, self._limits, self._is_inherited = plan, limits, is_inherited
        self._operators = set(plan.count_by_operator())
        self._too_large = 0 if limits.elements is None else plan.drop_larger(limits.elements)
        self._cutoff = Cutoff()
        self._given_up: set[str] = set()

    def results(
        self, runner: Runner, finished: Callable[[], Iterable[str]], spared: Collection[str] = ()
    ) -> Iterator[Result]:
        """The caller marks each result and adds its case to `finished`, before it asks for the next.

        The `spared` operators are not given up.
        """
        plan, cutoff = self._plan, Cutoff(self._limits.seconds, self._limits.failures)
        self._cutoff, losses = cutoff, Losses(plan.count_by_operator(), spared)
        for result in runner.run(plan.tasks(interleaved=self._limits.seconds is not None), cutoff):
            yield result
            self._count(result, losses)
            if losses.should_wait(result.op):
                cutoff.held_back.add(result.op)
        if cutoff.held_back:
            plan.drop(finished())
            waited, cutoff.held_back = cutoff.held_back, set()
            for result in runner.run(plan.scattered_tasks(waited), cutoff):
                yield result
                self._count(result, losses)
                if losses.is_hopeless(result.op):
                    cutoff.held_back.add(result.op)
                    self._given_up.add(result.op)

    def _count(self, result: Result, losses: Losses) -> None:
        is_lost = result.status in (Status.CRASH, Status.TIMEOUT) and not result.is_stray_crash
        matters = result.fails_run and (is_lost or self._limits.failures is not None)
        is_own = matters and not self._is_inherited(result)
        losses.count(result, lost=is_lost and is_own)
        if is_own:
            self._cutoff.count_failure()

    def conclude(self, info: RunInfo, finished: Callable[[], Iterable[str]], reached: Collection[str]) -> None:
        """Adds to `info` what was left out. `reached` are the operators that have a result."""
        limits, cutoff = self._limits, self._cutoff
        left_out = {f"--max-elements {limits.elements}": self._too_large}
        if self._given_up or cutoff.is_over():
            self._plan.drop(finished())
            left = self._plan.count_by_operator()
            info.given_up = sorted(op for op in self._given_up if left[op])
            left_out[GAVE_UP] = sum(left.pop(op) for op in info.given_up)
            limit = f"--max-failures {limits.failures}" if cutoff.is_stopped else f"--time {limits.seconds or 0:g}s"
            left_out[limit] = left.total()
        info.left_out = {reason: count for reason, count in left_out.items() if count}
        info.operators_left_out = sorted(self._operators.difference(reached)) if info.left_out else []
        info.complete = not info.left_out
