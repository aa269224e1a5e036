"""Cuts a failing call's real values down to the smallest slice that still fails. No torch."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opconform.cases.model import Call, Case, Fill, with_tensors
from opconform.declaration.calls import replace_call
from opconform.declaration.features import BACKWARD, LAYOUT, extents, optional_tensors
from opconform.declaration.registry import get_operator
from opconform.errors import CaseError
from opconform.results.model import Result
from opconform.triage.probe import Probe
from opconform.triage.shrink import vary
from opconform.triage.ways import Way
from opconform.watching.calls import without_data

MAX_ROUNDS = 3


def data_files(call: Call) -> dict[str, Path]:
    specs = call.all_tensors.items()
    return {name: Path(spec.fill.args[0]) for name, spec in specs if spec.fill and spec.fill.kind == "data"}


def with_files(call: Call, files: Mapping[str, Path]) -> Call:
    fills = {name: Fill("data", (str(path),)) for name, path in files.items()}
    tensors = {name: replace(spec, fill=fills[name]) for name, spec in call.tensors.items() if name in fills}
    incoming = next((fills[name] for name in call.incoming.values() if name in fills), None)
    return replace_call(call, with_tensors(call.args, tensors), grad=call.grad and replace(call.grad, fill=incoming))


class Slicer:
    """`call` is always the smallest so far, also after `OutOfTime`. Its new files are in `scratch`."""

    def __init__(self, probe: Probe, call: Call, result: Result, scratch: Path) -> None:
        self._probe, self._way, self._scratch = probe, Way(result), scratch
        self.call, self.result = call, result
        self._folder: Path | None = None

    def run(self) -> None:
        self._take({BACKWARD: False})
        for _ in range(MAX_ROUNDS):
            before = extents(self.call)
            for name in sorted(before, key=lambda name: -before[name]):
                self._trim(name)
            for name in optional_tensors(self.call):
                self._take({name: None})
            for name in self.call.all_tensors:
                self._take({name + LAYOUT: "contiguous"})
            if extents(self.call) == before:
                return

    def _trim(self, name: str) -> None:
        """Takes ever smaller pieces off either end of one axis."""
        piece = extents(self.call).get(name, 0)
        while (size := extents(self.call).get(name, 0)) > 1 and (piece := min(piece, size // 2)):
            if not any(self._take({name: size - piece}, keeps_end=end) for end in (False, True)):
                piece //= 2

    def _take(self, changes: dict[str, Any], *, keeps_end: bool = False) -> bool:
        plain = Case((without_data(self.call),))
        smaller = vary(plain, changes)
        if smaller is None or smaller == plain:
            return False
        folder, is_kept = Path(tempfile.mkdtemp(dir=self._scratch)), False
        try:
            call = self._cut(smaller.last, folder, keeps_end=keeps_end)
            if is_kept := self._way.is_kept(result := self._probe.run(Case((call,)))):
                self.call, self.result = call, result
        except CaseError:
            pass
        finally:
            spent, self._folder = (self._folder, folder) if is_kept else (folder, self._folder)
            if spent:
                shutil.rmtree(spent)
        return is_kept

    def _cut(self, smaller: Call, folder: Path, *, keeps_end: bool) -> Call:
        """`smaller` with the values from the start or the end of each axis of the current call."""
        files, shapes = {}, {name: spec.shape for name, spec in smaller.all_tensors.items()}
        for name, path in data_files(self.call).items():
            if name not in shapes:
                continue
            values = np.load(path, mmap_mode="r")
            if len(shapes[name]) != values.ndim or any(new > old for new, old in zip(shapes[name], values.shape)):
                raise CaseError(f"{name} would grow")
            starts = [old - new if keeps_end else 0 for new, old in zip(shapes[name], values.shape)]
            values = values[tuple(slice(start, start + size) for start, size in zip(starts, shapes[name]))]
            domain = get_operator(smaller.op).plain_fill(name, smaller.args) if name in smaller.tensors else None
            if domain and domain.kind == "ints" and values.dtype.kind == "i":  # indices must stay within their axis
                values = np.where(values > domain.args[1], values % np.int64(domain.args[1] + 1), values)
            files[name] = folder / f"{name}.npy"
            np.save(files[name], np.array(values, order="C"), allow_pickle=False)
        return with_files(smaller, files)
