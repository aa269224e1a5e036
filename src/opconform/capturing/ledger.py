"""The distinct calls of a program. Values never make two calls distinct: they only widen its ranges."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from opconform.capturing.values import Range, save_tensor
from opconform.cases.model import Arguments, Call, Fill, Grad, tensors_among, with_tensors
from opconform.cases.names import OUT
from opconform.declaration.calls import make_call, replace_call
from opconform.declaration.registry import get_operator
from opconform.intercept.observer import ObservedCall, Observer
from opconform.intercept.places import Place
from opconform.intercept.tensors import describe_tensor
from opconform.operators.invoke import spelled_arguments
from opconform.reports.text import plural

#: How many modules a comment names.
PLACES_NAMED = 2

Fills = Mapping[str, Fill | None]


class Line(NamedTuple):
    case: str
    comment: str
    #: False for a call that raised each time, which is written as a comment.
    runs: bool = True
    #: The places that the comment has no room for.
    more_places: tuple[str, ...] = ()


@dataclass
class _Backward:
    count: int = 0
    gradient: Range = field(default_factory=Range)
    places: dict[str, None] = field(default_factory=dict)
    saved: list[Call] = field(default_factory=list)


@dataclass
class _DistinctCall:
    call: Call
    count: int = 0
    raised: int = 0
    error: str = ""
    ranges: defaultdict[str, Range] = field(default_factory=lambda: defaultdict(Range))
    places: dict[str, None] = field(default_factory=dict)
    backward: dict[Grad, _Backward] = field(default_factory=dict)
    saved: list[Call] = field(default_factory=list)
    #: Calls saved so far, by the tensors that wanted gradients: an inference call must not use up training's share.
    saves: Counter[tuple[str, ...]] = field(default_factory=Counter)

    def filled(self, fills: Fills | None = None, grad: Grad | None = None) -> Call:
        tensors = self.call.tensors
        fills = fills or {
            name: get_operator(self.call.op).recorded_fill(name, self.ranges[name].fill(spec.dtype), self.call.args)
            for name, spec in tensors.items()
        }
        filled = {name: replace(spec, fill=fills.get(name)) for name, spec in tensors.items()}
        return replace_call(self.call, with_tensors(self.call.args, filled), grad=grad)

    def with_gradient(self, grad: Grad) -> Call:
        dtype = next(each.dtype for each in self.call.results.values() if each.differentiable)
        return self.filled(grad=replace(grad, fill=self.backward[grad].gradient.fill(dtype)))


@dataclass
class RecordedCall(ObservedCall):
    """One call, as its backward pass needs to know it. It holds no tensor."""

    ledger: Ledger
    entry: _DistinctCall
    place: str
    saved: Fills | None

    def raised(self, error: str) -> None:
        self.ledger.add_error(self, error)

    def backward(self, gradient: Tensor, wrt: tuple[str, ...]) -> None:
        self.ledger.add_backward(self, gradient, wrt)


class Ledger(Observer):
    """The observer of a capture.

    `on_new` hears of each line when it first appears. `folder` gets the tensors of `save` calls of each line.
    """

    def __init__(self, on_new: Callable[[str], None] = lambda line: None, folder: Path = Path(), save: int = 0) -> None:
        self._on_new, self._folder, self._save = on_new, folder, save
        self._entries: dict[str, _DistinctCall] = {}
        self._lock = threading.RLock()

    def forward(self, op: str, args: Arguments, place: Place, wrt: tuple[str, ...]) -> RecordedCall:
        label = place.layer.label if place.layer else place.line
        tensors = tensors_among(args, Tensor)
        call = make_call(op, spelled_arguments(args, {name: describe_tensor(each) for name, each in tensors.items()}))
        if OUT in call.written:
            del tensors[OUT]  # its values mean nothing
        with self._lock:
            entry = self._entries.get(call.text) or _DistinctCall(call)
            was_finite = _is_finite(entry)
            for name, tensor in tensors.items():
                entry.ranges[name].add(tensor)
            self._entries[call.text] = entry
            entry.count += 1
            entry.places[label] = None
            saved = None
            if self._save and (entry.saves[wrt] < self._save or (was_finite and not _is_finite(entry))):
                entry.saves[wrt] += 1
                saved = {name: save_tensor(tensor, self._folder) for name, tensor in tensors.items()}
                entry.saved.append(entry.filled(saved))
            if saved or entry.count == 1:
                self._on_new(entry.filled(saved).text)
        return RecordedCall(self, entry, label, saved)

    def add_error(self, recorded: RecordedCall, error: str) -> None:
        with self._lock:
            recorded.entry.raised += 1
            recorded.entry.error = error

    def add_backward(self, recorded: RecordedCall, gradient: Tensor, wrt: tuple[str, ...]) -> None:
        entry, spec = recorded.entry, describe_tensor(gradient)
        grad = Grad(spec.layout, None, spec.strides, wrt)
        with self._lock:
            backward = entry.backward.setdefault(grad, _Backward())
            backward.count += 1
            backward.places[recorded.place] = None
            backward.gradient.add(gradient)
            if recorded.saved and len(backward.saved) <= self._save:
                backward.saved.append(
                    entry.filled(recorded.saved, replace(grad, fill=save_tensor(gradient, self._folder)))
                )
                self._on_new(backward.saved[-1].text)
            elif backward.count == 1:
                self._on_new(entry.with_gradient(grad).text)

    def operators(self) -> set[str]:
        with self._lock:
            return {entry.call.op for entry in self._entries.values()}

    def lines(self) -> list[Line]:
        """In the order of first use. A backward line has its forward line too, for backends that have no backward."""
        with self._lock:
            return list({line.case: line for entry in self._entries.values() for line in _lines(entry)}.values())


def _is_finite(entry: _DistinctCall) -> bool:
    return not any(each.non_finite for each in entry.ranges.values())


def _lines(entry: _DistinctCall) -> Iterator[Line]:
    if entry.raised == entry.count:
        yield Line(entry.filled().text, f"{_comment(entry.count, entry.places)}; raised {entry.error}", runs=False)
        return
    comment = _comment(entry.count - entry.raised, entry.places)
    if non_finite := [name for name, each in entry.ranges.items() if each.non_finite]:
        comment += f"; NaN or infinity in {', '.join(non_finite)}"
    for call in entry.saved or [entry.filled()]:
        yield Line(call.text, comment, more_places=tuple(entry.places)[PLACES_NAMED:])
    for grad, backward in entry.backward.items():
        places = {place: None for place in entry.places if place in backward.places}  # as the layers ran
        comment = _comment(backward.count, places)
        if backward.gradient.non_finite:
            comment += "; NaN or infinity in the gradient"
        for call in backward.saved or [entry.with_gradient(grad)]:
            yield Line(call.text, comment, more_places=tuple(places)[PLACES_NAMED:])


def _comment(count: int, places: Mapping[str, None]) -> str:
    more = f" and {len(places) - PLACES_NAMED} more" if len(places) > PLACES_NAMED else ""
    return f"{plural(count, 'call')}: {', '.join(list(places)[:PLACES_NAMED])}{more}"
