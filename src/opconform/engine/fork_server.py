"""The process that imports torch once, and from which the workers are forked."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker
from typing import Any

import psutil

# Apple's frameworks do not survive a fork.
CONTEXT: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")


def warm_up(*modules: str, backward: bool = False) -> None:
    """Start importing torch and `modules` for the workers, in the background. `backward` adds autograd's needs."""
    if CONTEXT.get_start_method() != "forkserver":
        return
    CONTEXT.set_forkserver_preload(["opconform.engine.preload", "opconform.engine.worker", *modules])
    resource_tracker.ensure_running()
    # A safe path keeps a `torch` folder in the working directory from being taken for the package.
    wanted = {"PYTHONSAFEPATH": "1", "OPCONFORM_PRELOAD_BACKWARD": "1" if backward else ""}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Ctrl-C is the supervisor's to handle
    os.environ.update(added)
    try:
        forkserver.ensure_running()
    finally:
        for name in added:
            del os.environ[name]
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def shut_down() -> None:
    """For the end of a program: stop the fork server, which would linger while it unloads torch."""
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            if any("from multiprocessing." in word for word in process.cmdline()):
                for each in (*process.children(recursive=True), process):
                    each.kill()
