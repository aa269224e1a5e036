"""What runs inside a Dask worker. Kernels never run in its own process, so a crash costs no Dask worker."""

from __future__ import annotations

import multiprocessing
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opconform.engine.child import Lost, resolve_backends, warm_up
from opconform.engine.cutoff import Cutoff
from opconform.engine.messages import Ready, Task
from opconform.engine.pool import Pool
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable
from opconform.results.model import Result, Status
from opconform.version import __version__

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
    pools: dict[str, Pool] = field(default_factory=dict)
    busy: int = 0
    timer: threading.Timer | None = None

    def located(self, backend: str, settings: CheckSettings) -> tuple[str, CheckSettings]:
        files = tuple(self.paths[name] for name in settings.operator_files)
        return self.paths.get(backend, backend), replace(settings, operator_files=files)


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


def leave(token: str, forget: bool = True) -> None:
    """Stop the run's processes. `forget` also removes its files."""
    with _lock:
        guest = _guests.pop(token, None) if forget else _guests.get(token)
        stopping = [guest.pools.pop(slot) for slot in list(guest.pools)] if guest else []
    for each in stopping:
        each.close()
    if guest and forget:
        guest.folder.cleanup()


def resolve(job: Job, backend: str) -> tuple[list[str], list[str]]:
    with _visit(job):
        return resolve_backends(backend, CheckSettings())


def _pool(guest: _Guest, slot: str, backend: str, settings: CheckSettings) -> Pool:
    located, settings = guest.located(backend, settings)
    if slot not in guest.pools:
        guest.pools[slot] = Pool([located], settings, jobs=1)
    return guest.pools[slot]


def run_batch(
    job: Job, slot: str, backend: str, settings: CheckSettings, tasks: list[Task], seconds: float | None = None
) -> tuple[Ready, list[Result], list[Task]]:
    """The device, the results, and the tasks that are left: after a crash or a hang, the client decides on those."""
    with _visit(job) as guest:
        pool, cutoff, results = _pool(guest, slot, backend, settings), Cutoff(seconds, failures=1), []
        ready = pool.start()[0]
        for result in pool.run(tasks, cutoff):
            results.append(result)
            if result.status in (Status.CRASH, Status.TIMEOUT) and not result.is_stray_crash:
                cutoff.count_failure()
        done = {result.case for result in results}
        return ready, results, [task for task in tasks if task.case().id not in done] if cutoff.is_over() else []


def use_worker(job: Job, slot: str, backend: str, settings: CheckSettings, method: str, args: Any) -> tuple[Any, float]:
    """The answer of one of `Worker`'s methods, and its `start_seconds`. A `Lost` is returned, not raised."""
    with _visit(job) as guest:
        [worker] = _pool(guest, slot, backend, settings).workers()
        try:
            return getattr(worker, method)(*args), worker.start_seconds
        except Lost as lost:
            return lost, worker.start_seconds
