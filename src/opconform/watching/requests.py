"""What the supervisor of a watched program asks of a worker, apart from checking cases."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opconform.cases.model import Call, Case, TensorSpec
from opconform.engine.messages import WorkerRequest
from opconform.engine.settings import CheckSettings
from opconform.results.model import Result

if TYPE_CHECKING:
    from opconform.backends.base import Backend


@dataclass(frozen=True)
class JudgeResults(WorkerRequest[Result]):
    """Asks for the verdict on what the program itself got from a call."""

    call: Call
    results: dict[str, TensorSpec]

    def run(self, backend: Backend | None, settings: CheckSettings) -> Result:
        from opconform.watching.real_values import judge_results

        return judge_results(self.call, self.results, settings)


@dataclass(frozen=True)
class FindLookalikes(WorkerRequest[list[Case]]):
    """Asks for ordinary cases whose generated data resembles a call's real values."""

    call: Call

    def run(self, backend: Backend | None, settings: CheckSettings) -> list[Case]:
        from opconform.watching.real_values import lookalikes

        return lookalikes(self.call)
