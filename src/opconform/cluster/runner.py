"""The client's side: deals batches to the cluster's workers, and deals a lost worker's again."""

from __future__ import annotations

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, NamedTuple

from opconform.backends.names import kernels_path, split_backends
from opconform.backends.sources import local_sources
from opconform.cases.model import Case
from opconform.cluster import remote
from opconform.cluster.dealer import Dealer, DealtBatch
from opconform.engine.cutoff import Cutoff
from opconform.engine.messages import Answer, Ready, RequestFailed, Task, WorkerRequest
from opconform.engine.process import ProcessLost
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable, UsageError, describe_error
from opconform.results.model import Result
from opconform.version import __version__

CONNECT_SECONDS = 10
#: How long to wait for a fitting worker: at the start, and after the last one was lost.
WORKER_SECONDS = 30
POLL_SECONDS, RECOUNT_SECONDS = 0.01, 1.0
#: A worker has these devices only if its resources say so.
ACCELERATORS = ("npu", "cuda", "xpu", "mps")


class Slot(NamedTuple):
    """A place for one batch at a time."""

    address: str
    host: str
    backend: str
    number: int

    @property
    def name(self) -> str:
        return f"{self.address} {self.backend} {self.number}"  # one process may hold several Dask workers


class DaskWorkerLost(BackendUnavailable):
    """A Dask worker has left the cluster."""


def slots_for(backend: str, workers: dict[str, Any]) -> list[Slot]:
    """A resource such as `npu:0` is a device, and its amount the number of processes to run on it.

    Where no worker declares the backend and it needs no device, each thread of each worker is a slot.
    """
    names = split_backends(backend)
    kinds = {name.removesuffix(":all") for name in names if not re.search(r":\d+$", name)}
    slots = [
        Slot(address, worker["host"], resource.lower(), number)
        for address, worker in sorted(workers.items())
        for resource, amount in sorted(worker.get("resources", {}).items())
        if resource.lower() in names or re.sub(r":\d+$", "", resource.lower()) in kinds
        for number in range(max(int(amount), 1))
    ]
    if slots or names[0].partition(":")[0] in ACCELERATORS:
        return slots
    return [
        Slot(address, worker["host"], names[number % len(names)], number)
        for address, worker in sorted(workers.items())
        for number in range(worker["nthreads"])
    ]


class ClusterRunner:
    def __init__(self, address: str, backend: str, settings: CheckSettings, warn: Callable[[str], None]) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError('--scheduler needs Dask; install opconform\'s extra: pip install ".[dask]"') from None
        self.settings, self._backend, self._warn = settings, backend, warn
        named = {name: path for name in (backend, *settings.operator_files) if (path := kernels_path(name))}
        self._folders = [str(path.resolve().parent) for path in named.values()]
        self._job = remote.ClusterJob(
            secrets.token_hex(8), __version__, {name: local_sources(path) for name, path in named.items()}
        )
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # its errors reach the user through ours
        try:
            self._client: Any = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot reach the Dask scheduler at {address}: {error}") from None
        self._slots: list[Slot] = []
        self._counted = 0.0
        self.backends: list[str] = []

    def _workers(self) -> dict[str, Any]:
        try:
            return self._client.sync(self._client.scheduler.identity, callback_timeout=WORKER_SECONDS)["workers"]
        except Exception as error:
            raise UsageError(
                f"lost the Dask scheduler ({describe_error(error, 200)}); --resume goes on from here"
            ) from None

    def _current_slots(self, *, wait: bool = False) -> list[Slot]:
        """The slots there are now. With `wait`, at least one."""
        end = time.monotonic() + WORKER_SECONDS
        while time.monotonic() - self._counted > RECOUNT_SECONDS or (wait and not self._slots):
            workers = self._workers()
            self._slots, self._counted = slots_for(self._backend, workers), time.monotonic()
            if wait and not self._slots:
                if time.monotonic() > end or (workers and not self.backends):
                    kind = self._backend.partition(":")[0]
                    advice = f'; start each with --resources "{kind}:0=1"' if kind in ACCELERATORS else ""
                    raise BackendUnavailable(f"the cluster has no worker for backend {self._backend}{advice}")
                time.sleep(RECOUNT_SECONDS / 4)
        return self._slots

    def _submit(self, slot: Slot, function: Callable[..., Any], *args: Any) -> Any:
        return self._client.submit(_apply, _OpaqueCall(function, args), workers=[slot.address], pure=False)

    def _outcome(self, slot: Slot, future: Any) -> Any:
        """`future` itself while it runs. Raises `DaskWorkerLost`."""
        if not future.done():
            if slot in self._current_slots():
                return future
            future.cancel()
            raise DaskWorkerLost(f"lost the Dask worker {slot.address}")
        try:
            return future.result(timeout=CONNECT_SECONDS)
        except UsageError as error:
            raise BackendUnavailable(f"on {slot.address}: {error}") from None
        except (Exception, CancelledError) as error:
            self._counted = 0
            if slot not in self._current_slots() or type(error).__name__ in ("KilledWorker", "TimeoutError"):
                future.cancel()
                raise DaskWorkerLost(f"lost the Dask worker {slot.address}") from None
            raise UsageError(
                f"the Dask worker {slot.address} failed: {describe_error(error)}; it needs opconform {__version__}"
            ) from None

    def _wait(self, slot: Slot, future: Any) -> Any:
        while (outcome := self._outcome(slot, future)) is future:
            time.sleep(POLL_SECONDS / 4)
        return outcome

    def call(self, slot: Slot, function: Callable[..., Any], *args: Any) -> Any:
        return self._wait(slot, self._submit(slot, function, *args))

    def _batch(self, slot: Slot, tasks: list[Task], seconds: float | None = None) -> Any:
        return self._submit(slot, remote.run_batch, self._job, slot.name, slot.backend, self.settings, tasks, seconds)

    def start(self) -> list[Ready]:
        if self._backend == "auto":
            workers = self._workers()
            declared = next((kind for kind in ACCELERATORS if slots_for(kind, workers)), None)
            self._backend = (
                declared or self.call(self._current_slots(wait=True)[0], remote.resolve, self._job, "auto")[0][0]
            )
            self._counted = 0
        devices: list[Ready] = []
        while not devices:
            for slot, future in [(slot, self._batch(slot, [])) for slot in self._current_slots(wait=True)]:
                with suppress(DaskWorkerLost):
                    devices.append(self._wait(slot, future)[0])
        self.backends = sorted({slot.backend for slot in self._slots}) or [self._backend]
        if any(device.versions != devices[0].versions for device in devices):
            self._warn("the cluster's workers have different library versions; run.json records the first one's")
        return devices

    def run(self, tasks: Iterable[Task], cutoff: Cutoff | None = None) -> Iterator[Result]:
        cutoff = cutoff or Cutoff()
        running: dict[Slot, tuple[DealtBatch, Any]] = {}
        for result in self._results(Dealer(tasks, cutoff), running, cutoff):
            yield result
            if cutoff.is_stopped:
                break
        for slot, (_, future) in running.items():  # their workers must be free before they get other work
            with suppress(DaskWorkerLost):
                self._wait(slot, future)

    def _results(self, dealer: Dealer, running: dict[Slot, tuple[DealtBatch, Any]], cutoff: Cutoff) -> Iterator[Result]:
        while running or dealer.next_task():
            slots = self._current_slots(wait=not running)
            for slot in slots:
                if slot in running or not (task := dealer.next_task()):
                    continue
                # Two large cases on one machine could exhaust its memory together.
                here = (each for other, (each, _) in running.items() if other.host == slot.host)
                if not (task.large and any(each.tasks[0].large for each in here)):
                    batch = dealer.deal(len(slots))
                    running[slot] = batch, self._batch(slot, batch.tasks, cutoff.seconds_to_interrupt())
            time.sleep(POLL_SECONDS)
            for slot, (batch, future) in list(running.items()):
                try:
                    outcome = self._outcome(slot, future)
                except DaskWorkerLost as gone:
                    self._warn(f"{gone}; its cases go to the others")
                    del running[slot]
                    yield from dealer.lost(batch)
                    continue
                if outcome is not future:
                    del running[slot]
                    dealer.take_back(batch._replace(tasks=outcome[2]))
                    yield from outcome[1]

    def release(self) -> None:
        self._stop_run(forget=False)

    def _stop_run(self, *, forget: bool) -> None:
        with suppress(Exception):  # a worker that cannot be told cleans up by itself, later
            self._client.run(
                remote.stop_run, self._job.token, forget, on_error="ignore", callback_timeout=CONNECT_SECONDS
            )

    def close(self) -> None:
        self._stop_run(forget=True)
        with suppress(Exception):
            self._client.close(timeout=CONNECT_SECONDS)

    def workers(self) -> list[_RemoteWorker]:
        return [_RemoteWorker(self, slot, self._job) for slot in self._current_slots(wait=True)]

    def localise(self, text: str) -> str:
        def local(found: re.Match[str]) -> str:
            return repr(self._folders[int(found[1])] + found[2])

        return re.sub(rf"'[^'\n]*/{self._job.token}-(\d+)([^'\n]*)'", local, text)


class _OpaqueCall:
    """Hides a call from Dask, which would take its tuples and lists for a task graph."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args


def _apply(call: _OpaqueCall) -> Any:
    return call.function(*call.args)


class _RemoteWorker:
    def __init__(self, runner: ClusterRunner, slot: Slot, job: remote.ClusterJob) -> None:
        self._runner, self._slot, self._job = runner, slot, job
        self.start_seconds = 0.0

    def _use(self, method: str, *args: Any) -> Any:
        request = (self._job, self._slot.name, self._slot.backend, self._runner.settings, method, args)
        answer, self.start_seconds = self._runner.call(self._slot, remote.use_worker, *request)
        if isinstance(answer, (ProcessLost, RequestFailed)):
            raise answer
        return answer

    def check(self, task: Task, timeout: float, fresh: bool) -> Result:
        return self._use("check", task, timeout, fresh)

    def investigate(self, request: WorkerRequest[Answer], failure: tuple[Case, Result], fresh: bool) -> Answer:
        return self._use("investigate", request, failure, fresh)

    def ask_without_backend(self, request: WorkerRequest[Answer]) -> Answer:
        return self._use("ask_without_backend", request)

    def stop(self) -> bool:
        return self._use("stop")
