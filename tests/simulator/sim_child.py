"""Runs a test in a process of its own, since the simulator cannot be uninstalled."""

import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import cache, wraps
from importlib import import_module
from tempfile import TemporaryFile

import pytest


def in_child(test):
    @wraps(test)
    def run(**arguments):
        status, output = _parent_with_torch().submit(_fork, test.__module__, test.__name__, arguments).result()
        assert status == 0, output

    return pytest.mark.sim(run)


def stderr_so_far():
    return os.pread(2, 1 << 20, 0).decode()


@cache
def _parent_with_torch():
    """Imports torch once and computes nothing, so it is safe to fork."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _fork(module, name, arguments):
    test = getattr(import_module(module), name).__wrapped__
    with TemporaryFile() as log:
        if not (pid := os.fork()):
            os.dup2(log.fileno(), 2)
            try:
                test(**arguments)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)
        status = os.waitpid(pid, 0)[1]
        log.seek(0)
        return status, log.read().decode(errors="replace")
