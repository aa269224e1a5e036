"""A worker's referees: one for the built-in operators, and one that may import the user's own."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from opconform.backends.functions import import_file
from opconform.backends.names import kernels_path
from opconform.backends.sources import registers_operators
from opconform.cases.model import Call
from opconform.declaration.registry import is_built_in
from opconform.engine.referee import Prepared, Referee
from opconform.engine.referee_process import RefereeProcess
from opconform.engine.settings import CheckSettings
from opconform.engine.tampering import Changes, fingerprint
from opconform.lazy import lazy
from opconform.numerics.evaluation import Tensors
from opconform.results.model import Result, Status

#: These load no code but torch's and ours, and so cannot touch a reference in their own process.
_NOTHING_FOREIGN = ("cpu", "sim")
_started: dict[bool, Referee] = {}


def start_referees(settings: CheckSettings, backend: str) -> None:
    """Call it before the process imports anything of the user's."""
    kernels = kernels_path(backend)
    stays_pristine = backend in _NOTHING_FOREIGN and not settings.operator_files
    _started[True] = Referee() if stays_pristine else RefereeProcess.fork()
    files = settings.operator_paths() + ([kernels] if kernels and registers_operators(kernels) else [])
    if files:
        _started[False] = RefereeProcess.fork(partial(_ImportingReferee, files))


def referee_for(op: str) -> Referee:
    """Of this worker."""
    return _started[is_built_in(op)]


class _ImportingReferee(Referee):
    """The files that hold the user's references may hold or load the backend too, and so may change torch."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files

    @lazy
    def _changes(self) -> Changes:
        pristine = fingerprint()
        for file in self._files:
            import_file(file)
        return Changes(pristine)

    def prepare(self, call: Call, position: int, settings: CheckSettings, large: bool) -> Prepared:
        self._doubt = self._changes.doubt(call, position, settings)
        return super().prepare(call, position, settings, large)

    def verdict(self, results: Tensors) -> Result:
        verdict = super().verdict(results)
        return Result(Status.UNDECIDED, self._doubt) if self._doubt and verdict.status is Status.PASS else verdict
