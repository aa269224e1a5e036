"""What runs inside a Dask worker. Kernels never run in its own process, so a crash costs no Dask worker."""

from __future__ import annotations

import multiprocessing
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opconform import __version__
from opconform.engine.child import Child, Lost, resolve_backends, warm_up
from opconform.engine.messages import Ready, Task
from opconform.engine.pool import Pool
from opconform.engine.settings import Settings
from opconform.errors import BackendUnavailable
from opconform.results.model import Result

#: A run that has been silent this long is taken to be gone, and its processes and files are removed.
IDLE_SECONDS = 120


@dataclass(frozen=True)
class Job:
    """What travels with every request, since a worker may have joined just now."""

    token: str
    version: str
    #: For each Python file that the run names, its own and its helpers' contents.
    files: dict[str, dict[str, bytes]]


@dataclass
class _Guest:
    """One run's processes and files on this worker."""

    folder: tempfile.TemporaryDirectory[str]
    paths: dict[str, str] = field(default_factory=dict)
    owned: dict[str, Pool | Child] = field(default_factory=dict)
    busy: int = 0
    timer: threading.Timer | None = None

    def located(self, backend: str | None, settings: Settings) -> tuple[Any, Settings]:
        files = tuple(self.paths[name] for name in settings.operator_files)
        return self.paths.get(backend or "", backend), replace(settings, operator_files=files)


_guests: dict[str, _Guest] = {}
_lock = threading.Lock()


def _unpack(job: Job) -> _Guest:
    if job.version != __version__:
        raise BackendUnavailable(f"a Dask worker has opconform {__version__}, and this machine has {job.version}")
    multiprocessing.current_process().daemon = False  # a nanny's workers are daemonic, and those may start no process
    warm_up(backward=True)
    guest = _Guest(tempfile.TemporaryDirectory(prefix="opconform-"))
    for number, (name, sources) in enumerate(job.files.items()):
        root = Path(guest.folder.name).resolve() / f"{job.token}-{number}"
        for relative, content in sources.items():
            (root / relative).parent.mkdir(parents=True, exist_ok=True)
            (root / relative).write_bytes(content)
        guest.paths[name] = str(root / next(iter(sources)))
    return guest


@contextmanager
def _visit(job: Job) -> Iterator[_Guest]:
    with _lock:
        if job.token not in _guests:
            _guests[job.token] = _unpack(job)
        guest = _guests[job.token]
        guest.busy += 1
        if guest.timer:
            guest.timer.cancel()
    try:
        yield guest
    finally:
        with _lock:
            guest.busy -= 1
            if not guest.busy:
                guest.timer = threading.Timer(IDLE_SECONDS, leave, (job.token,))
                guest.timer.daemon = True
                guest.timer.start()


def leave(token: str, name: str | None = None) -> None:
    """Stop the run's processes whose names start with `name`; or all of them, and forget the run."""
    with _lock:
        guest = _guests.get(token) if name else _guests.pop(token, None)
        keys = [key for key in guest.owned if key.startswith(name or "")] if guest else []
        stopping = [guest.owned.pop(key) for key in keys] if guest else []
    for each in stopping:
        each.close()
    if guest and not name:
        guest.folder.cleanup()


def _owned(guest: _Guest, name: str, create: Callable[[], Any]) -> Any:
    if name not in guest.owned:
        guest.owned[name] = create()
    return guest.owned[name]


def resolve(job: Job, backend: str) -> tuple[list[str], list[str]]:
    with _visit(job):
        return resolve_backends(backend, Settings())


def run_batch(job: Job, slot: str, backend: str, settings: Settings, tasks: list[Task]) -> tuple[Ready, list[Result]]:
    with _visit(job) as guest:
        located, settings = guest.located(backend, settings)
        pool = _owned(guest, f"pool {slot}", lambda: Pool([located], settings, jobs=1))
        return pool.start()[0], list(pool.run(tasks))


def ask(job: Job, name: str, backend: str | None, settings: Settings, message: Any, scale: float) -> Any:
    """A `Lost` is returned, not raised."""
    with _visit(job) as guest:
        try:
            return _owned(guest, name, lambda: Child(*guest.located(backend, settings))).ask(message, scale)
        except Lost as lost:
            return lost
