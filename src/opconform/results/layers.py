"""A watched program's results by layer, in the order in which the layers first ran."""

from __future__ import annotations

from dataclasses import dataclass, field

from opconform.cases.names import is_result
from opconform.results.gate import BACKWARD, FORWARD
from opconform.results.harm import Harm, error_size
from opconform.results.model import Result, Status


def direction_of(result: Result) -> str:
    """A backward case whose output is wrong shows a fault of the forward pass."""
    return BACKWARD if result.backward and not is_result(result.tensor) else FORWARD


@dataclass
class LayerPass:
    """The calls of one layer in one direction."""

    checked: int = 0
    unchecked: int = 0
    #: The passing call that came closest to its bound, and the worst that failed.
    closest: Result | None = None
    failure: Result | None = None

    def add(self, result: Result) -> None:
        self.checked += result.status.checked
        self.unchecked += not result.status.checked
        if result.status.fails:
            self.failure = min(self.failure or result, result, key=_severity)
        elif result.status is Status.PASS:
            self.closest = max(self.closest or result, result, key=lambda each: each.closeness or 0)


def _severity(result: Result) -> tuple[object, ...]:
    return not result.fails_run, result.status is Status.IMPRECISE, Harm.of(result), -error_size(result)


@dataclass
class Layer:
    #: Its path. Calls outside any module go by their line.
    name: str
    is_module: bool
    ops: dict[str, None] = field(default_factory=dict)
    passes: dict[str, LayerPass] = field(default_factory=lambda: {FORWARD: LayerPass(), BACKWARD: LayerPass()})


class Layers(dict[str, Layer]):
    def add(self, result: Result) -> None:
        name = result.module or result.origin or ""
        layer = self.setdefault(name, Layer(name, result.module is not None))
        layer.ops[result.op] = None
        layer.passes[direction_of(result)].add(result)

    def failures(self) -> list[Result]:
        """Each failing layer's worst. Plain faults come before imprecise results, and forward before backward."""
        found = [each.failure for layer in self.values() for each in layer.passes.values()]
        ranked = sorted(
            (each for each in found if each and each.fails_run),
            key=lambda each: (each.status is Status.IMPRECISE, direction_of(each) == BACKWARD),
        )
        firsts: dict[str | None, Result] = {}
        for result in ranked:
            firsts.setdefault(result.module or result.origin, result)
        return list(firsts.values())
