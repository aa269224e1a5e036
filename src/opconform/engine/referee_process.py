"""A referee in a process that never loads the backend, so that nothing a backend does can reach the reference."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from opconform.cases.model import Call
from opconform.engine.channel import Channel
from opconform.engine.dirt import keep_freed_memory
from opconform.engine.machine import describe_exit
from opconform.engine.memory_format import Formats
from opconform.engine.referee import Prepared, Referee
from opconform.engine.settings import CheckSettings
from opconform.engine.threads import use_threads
from opconform.engine.verdict import Stop
from opconform.errors import UsageError, describe_error
from opconform.numerics.evaluation import Tensors
from opconform.operators.blocks import Region
from opconform.results.model import Result, Status

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; import opconform.engine.preload; "
    "from opconform.engine.referee_process import serve_descriptor; serve_descriptor(int(sys.argv[1]))"
)


class RefereeLost(Exception):
    """Its process died. The message says how."""


class _Fetch(NamedTuple):
    """Asks for one block of a large result."""

    name: str
    block: Region


class RefereeProcess(Referee):
    def __init__(self, end: socket.socket, wait: Callable[[], int | None]) -> None:
        self._channel, self._wait = Channel(end), wait
        self._settings: CheckSettings | None = None
        self._large = False
        self._large_results: Tensors = {}
        #: Whether an exchange broke off, after which its answers would go to the wrong questions.
        self.broken = False

    @classmethod
    def fork(cls, make: Callable[[], Referee] = Referee) -> RefereeProcess:
        """From this process as it is now, which must not yet have loaded a backend or run a backward pass."""
        ours, theirs = socket.socketpair()
        if (pid := os.fork()) == 0:
            ours.close()
            _serve(theirs, make)
        theirs.close()
        return cls(ours, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    @classmethod
    def spawn(cls) -> RefereeProcess:
        """From a new interpreter, for a process that may have loaded anything."""
        ours, theirs = socket.socketpair()
        path = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *path]
        quiet = subprocess.DEVNULL
        with theirs:
            process = subprocess.Popen(
                command, stdin=quiet, stdout=quiet, pass_fds=[theirs.fileno()], start_new_session=True
            )
        return cls(ours, process.wait)

    def close(self) -> None:
        """The process ends once it finds the channel closed."""
        self._channel.close()
        if not self.broken:
            self._wait()

    def _ask(self, method: str, *args: Any, tensors: Tensors | None = None) -> tuple[Any, Tensors]:
        self.broken = True
        try:
            self._channel.send((method, args), tensors)
            answer, returned = self._channel.receive()
            while type(answer) is _Fetch:
                self._channel.send(None, {answer.name: self._large_results[answer.name][answer.block]})
                answer, returned = self._channel.receive()
        except (EOFError, ConnectionError):
            self._channel.close()
            raise RefereeLost(describe_exit(self._wait())) from None
        finally:
            self._large_results = {}
        self.broken = False
        if isinstance(answer, Exception):
            raise answer
        return answer, returned

    def prepare(self, call: Call, position: int, settings: CheckSettings, large: bool) -> Prepared:
        news, self._settings, self._large = None if settings is self._settings else settings, settings, large
        answer, buffers = self._ask("prepare", call, position, news, large)
        return Prepared(buffers, *answer)

    def release(self) -> None:
        if self._large and not self.broken:  # a small call's tensors are not worth a message
            self._large = False
            self._ask("release")

    def verdict(self, results: Tensors) -> Result:
        if self._large:
            self._large_results = results
            answer, _ = self._ask("verdict", {name: (each.dtype, each.shape) for name, each in results.items()})
        else:
            answer, _ = self._ask("verdict", tensors=results)
        return answer if isinstance(answer, Result) else Result(Status.PASS, closeness=answer)

    def check_cpu_accepts(self) -> None:
        self._ask("check_cpu_accepts")

    def returns_a_view(self) -> bool:
        return self._ask("returns_a_view")[0]

    def memory_formats(self) -> Formats:
        return self._ask("memory_formats")[0]

    def run(self, function: str, *args: Any, tensors: Tensors | None = None) -> Any:
        return self._ask("run", function, *args, tensors=tensors)[0]


class _LargeResult:
    """As much of a tensor as a judge needs to take it block by block. A whole copy would double its memory."""

    def __init__(self, fetch: Callable[[_Fetch], Tensor], name: str, dtype: torch.dtype, shape: torch.Size) -> None:
        self._fetch, self._name, self.dtype, self.shape = fetch, name, dtype, torch.Size(shape)

    def numel(self) -> int:
        return self.shape.numel()

    def __getitem__(self, block: Region) -> Tensor:
        return self._fetch(_Fetch(self._name, block))


class _Server:
    """The other end of `RefereeProcess`."""

    def __init__(self, channel: Channel, referee: Referee) -> None:
        self._channel, self._referee, self._fetching = channel, referee, threading.Lock()
        self._settings = CheckSettings()
        referee.allocate_large = channel.shared_buffer

    def answer_one(self) -> None:
        (method, args), tensors = self._channel.receive()
        returned = None
        try:
            if method == "prepare":
                answer, returned = self._prepare(*args)
            elif method == "verdict":
                answer = self._verdict(tensors, *args)
            elif method == "run":
                answer = self._referee.run(*args, tensors=tensors)
            else:
                answer = getattr(self._referee, method)()
        except (Stop, UsageError) as error:
            answer = error
        except Exception as error:
            traceback.print_exc()
            answer = RuntimeError(describe_error(error))
        self._channel.send(answer, returned)

    def _prepare(self, call: Call, position: int, settings: CheckSettings | None, large: bool) -> tuple[Any, Tensors]:
        self._settings = settings or self._settings
        use_threads(large)
        buffers, *rest = self._referee.prepare(call, position, self._settings, large)
        return rest, buffers

    def _verdict(self, results: Tensors, large_forms: dict[str, Any] | None = None) -> Result | float | None:
        """A pass without metrics goes by its closeness alone."""
        if large_forms:
            results = cast(
                Tensors, {name: _LargeResult(self._fetch, name, *form) for name, form in large_forms.items()}
            )
        verdict = self._referee.verdict(results)
        return verdict.closeness if verdict.status is Status.PASS and verdict.metrics is None else verdict

    def _fetch(self, request: _Fetch) -> Tensor:
        with self._fetching:
            self._channel.send(request)
            return self._channel.receive()[1][request.name]


def serve_descriptor(descriptor: int) -> NoReturn:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    _serve(socket.socket(fileno=descriptor), Referee)


def _serve(end: socket.socket, make: Callable[[], Referee]) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        keep_freed_memory()
        server = _Server(Channel(end), make())
        with suppress(EOFError, ConnectionError):
            while True:
                server.answer_one()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
