"""The process that holds the Python API's worker pools, and supervises them as a run does. No torch.

Starting workers from the caller's process would take over its `multiprocessing` fork server, and would import its main
script again in each worker.
"""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from opconform.api.messages import CheckAnswer, CheckRequest
from opconform.engine.fork_server import shut_down
from opconform.engine.pool import WorkerPool
from opconform.engine.resolve import resolve_backends
from opconform.engine.settings import CheckSettings
from opconform.errors import UsageError

#: Backends that stay open. Each holds a process, and perhaps a device's memory.
OPEN_BACKENDS = 4


def serve(descriptor: int) -> None:
    """Answers the requests that come through a pipe, until it is closed or this process is terminated."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    connection, pools = Connection(descriptor), _OpenPools()
    try:
        with suppress(EOFError):
            while True:
                connection.send(pools.answer(connection.recv()))
    finally:
        pools.close()
        shut_down()


class _OpenPools:
    def __init__(self) -> None:
        #: Each pool and whether its device is simulated. The one that was used last comes last.
        self._pools: dict[tuple[object, ...], tuple[WorkerPool, bool]] = {}

    def answer(self, request: CheckRequest) -> CheckAnswer | UsageError:
        os.chdir(request.folder)
        sys.path[:] = request.path
        pools, key = self._pools, (request.backend, request.settings, request.fingerprints)
        try:
            pools[key] = pools.pop(key) if key in pools else _open_pool(request.backend, request.settings)
            pool, simulated = pools[key]
            if len(pools) > OPEN_BACKENDS:
                self._close_pool(next(iter(pools)))
            return CheckAnswer(list(pool.run(request.tasks)), simulated)
        except UsageError as error:
            if key in pools:
                self._close_pool(key)
            return error

    def _close_pool(self, key: tuple[object, ...]) -> None:
        pool, _ = self._pools.pop(key)
        pool.close()

    def close(self) -> None:
        for key in list(self._pools):
            self._close_pool(key)


def _open_pool(name: str, settings: CheckSettings) -> tuple[WorkerPool, bool]:
    if name == "auto" or name.endswith(":all"):
        devices, _ = resolve_backends(name, settings)
        name = devices[0]
    pool = WorkerPool([name], settings, jobs=1)
    try:
        return pool, pool.start()[0].simulated
    except BaseException:
        pool.close()
        raise
