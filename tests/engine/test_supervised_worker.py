import os
import time
from contextlib import closing
from dataclasses import dataclass

import pytest

from opconform.backends import clock
from opconform.engine.messages import RequestFailed, WorkerRequest
from opconform.engine.process import ProcessLost
from opconform.engine.settings import CheckSettings
from opconform.engine.supervision import SupervisedWorker
from opconform.errors import BackendUnavailable


@dataclass(frozen=True)
class Behave(WorkerRequest[int]):
    how: str = "well"

    def run(self, backend, settings):
        if self.how == "raise":
            raise ValueError("no such thing")
        if self.how == "exit":
            os.write(1, b"farewell")
            os._exit(3)
        if self.how == "hang":
            clock.start()
            time.sleep(1000)
        return os.getpid()


@pytest.fixture
def worker():
    with closing(SupervisedWorker(None, CheckSettings(timeout=1))) as worker:
        yield worker


def test_a_request_that_raises_keeps_the_process(worker):
    first = worker.ask(Behave())
    with pytest.raises(RequestFailed, match="ValueError: no such thing"):
        worker.ask(Behave("raise"))
    assert worker.ask(Behave()) == first != os.getpid()


@pytest.mark.parametrize(("how", "facts"), [("exit", (False, 3, "farewell")), ("hang", (True, None, ""))])
def test_a_lost_process_is_described_and_replaced(worker, how, facts):
    first = worker.ask(Behave())
    with pytest.raises(ProcessLost) as raised:
        worker.ask(Behave(how))
    assert (raised.value.hung, raised.value.exit_code, raised.value.output) == facts
    assert worker.ask(Behave()) != first


def test_a_closed_worker_starts_no_process(worker):
    worker.close()
    with pytest.raises(BackendUnavailable):
        worker.ask(Behave())
    assert worker.process is None
