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

from opconform.engine.cutoff import Cutoff
from opconform.engine.fork_server import warm_up
from opconform.engine.messages import Ready, RequestFailed, Task
from opconform.engine.pool import WorkerPool
from opconform.engine.process import ProcessLost
from opconform.engine.resolve import resolve_backends
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable
from opconform.results.model import Result, Status
from opconform.version import __version__

#: A run that has been silent this long is taken to be gone, and its processes and files are removed.
IDLE_SECONDS = 120


@dataclass(frozen=True)
class ClusterJob:
    """What travels with every request, since a worker may have joined just now."""

    token: str
    version: str
    #: For each Python file that the run names, its own and its helpers' contents.
    files: dict[str, dict[str, bytes]]


@dataclass
class _HostedRun:
    """One run's processes and files on this worker."""

    folder: tempfile.TemporaryDirectory[str]
    paths: dict[str, str] = field(default_factory=dict)
    pools: dict[str, WorkerPool] = field(default_factory=dict)
    busy: int = 0
    timer: threading.Timer | None = None

    def located(self, backend: str, settings: CheckSettings) -> tuple[str, CheckSettings]:
        files = tuple(self.paths[name] for name in settings.operator_files)
        return self.paths.get(backend, backend), replace(settings, operator_files=files)


_hosted_runs: dict[str, _HostedRun] = {}
_lock = threading.Lock()


def _unpack(job: ClusterJob) -> _HostedRun:
    if job.version != __version__:
        raise BackendUnavailable(f"a Dask worker has opconform {__version__}, and this machine has {job.version}")
    multiprocessing.current_process().daemon = False  # a nanny's workers are daemonic, and those may start no process
    warm_up(backward=True)
    hosted = _HostedRun(tempfile.TemporaryDirectory(prefix="opconform-"))
    for number, (name, sources) in enumerate(job.files.items()):
        root = Path(hosted.folder.name).resolve() / f"{job.token}-{number}"
        for relative, content in sources.items():
            (root / relative).parent.mkdir(parents=True, exist_ok=True)
            (root / relative).write_bytes(content)
        hosted.paths[name] = str(root / next(iter(sources)))
    return hosted


@contextmanager
def _hosting(job: ClusterJob) -> Iterator[_HostedRun]:
    with _lock:
        if job.token not in _hosted_runs:
            _hosted_runs[job.token] = _unpack(job)
        hosted = _hosted_runs[job.token]
        hosted.busy += 1
        if hosted.timer:
            hosted.timer.cancel()
    try:
        yield hosted
    finally:
        with _lock:
            hosted.busy -= 1
            if not hosted.busy:
                hosted.timer = threading.Timer(IDLE_SECONDS, stop_run, (job.token,))
                hosted.timer.daemon = True
                hosted.timer.start()


def stop_run(token: str, forget: bool = True) -> None:
    """Stop the run's processes. `forget` also removes its files."""
    with _lock:
        hosted = _hosted_runs.pop(token, None) if forget else _hosted_runs.get(token)
        stopping = [hosted.pools.pop(slot) for slot in list(hosted.pools)] if hosted else []
    for each in stopping:
        each.close()
    if hosted and forget:
        hosted.folder.cleanup()


def resolve(job: ClusterJob, backend: str) -> tuple[list[str], list[str]]:
    with _hosting(job):
        return resolve_backends(backend, CheckSettings())


def _pool(hosted: _HostedRun, slot: str, backend: str, settings: CheckSettings) -> WorkerPool:
    located, settings = hosted.located(backend, settings)
    if slot not in hosted.pools:
        hosted.pools[slot] = WorkerPool([located], settings, jobs=1)
    return hosted.pools[slot]


def run_batch(
    job: ClusterJob, slot: str, backend: str, settings: CheckSettings, tasks: list[Task], seconds: float | None = None
) -> tuple[Ready, list[Result], list[Task]]:
    """The device, the results, and the tasks that are left: after a crash or a hang, the client decides on those."""
    with _hosting(job) as hosted:
        pool, cutoff, results = _pool(hosted, slot, backend, settings), Cutoff(seconds, failures=1), []
        ready = pool.start()[0]
        for result in pool.run(tasks, cutoff):
            results.append(result)
            if result.status in (Status.CRASH, Status.TIMEOUT) and not result.is_stray_crash:
                cutoff.count_failure()
        done = {result.case for result in results}
        return ready, results, [task for task in tasks if task.case().id not in done] if cutoff.is_over() else []


def use_worker(
    job: ClusterJob, slot: str, backend: str, settings: CheckSettings, method: str, args: Any
) -> tuple[Any, float]:
    """Calls a method of `ExperimentWorker`. Returns its answer or its exception, and the worker's `start_seconds`."""
    with _hosting(job) as hosted:
        [worker] = _pool(hosted, slot, backend, settings).workers()
        try:
            return getattr(worker, method)(*args), worker.start_seconds
        except (ProcessLost, RequestFailed) as error:
            return error, worker.start_seconds
