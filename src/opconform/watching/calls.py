"""The supervisor's record of the calls that a watched program has written to the spool. No torch."""

from __future__ import annotations

import shutil
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

from opconform.cases.model import Call, Case, TensorSpec, with_tensors
from opconform.declaration.calls import replace_call
from opconform.declaration.registry import get_operator
from opconform.results.model import Result
from opconform.watching.messages import Began, Ended, Forgotten


@dataclass(eq=False)
class RealCall:
    """A forward or backward pass on the program's own values. Its files last as long as this object does."""

    began: Began
    #: The forward pass of a backward one, whose files it uses.
    forward: RealCall | None
    results: dict[str, TensorSpec] | None = None

    @property
    def case(self) -> Case:
        return Case((self.began.call,))

    def located(self, result: Result) -> Result:
        """As it is stored: with its layer, and under a line without the files, which do not last."""
        began = self.began
        case = Case((without_data(began.call),))
        return result.about(case, module=began.module, origin=began.line, step=began.step, worker=None)


def without_data(call: Call) -> Call:
    operator = get_operator(call.op)
    tensors = {name: replace(each, fill=operator.plain_fill(name, call.args)) for name, each in call.tensors.items()}
    return replace_call(call, with_tensors(call.args, tensors), grad=call.grad and replace(call.grad, fill=None))


class Spool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: By number: the passes that have not ended, and the forward ones that may yet get a backward pass.
        self.under_way: dict[int, RealCall] = {}
        self._forward: dict[int, RealCall] = {}

    def take(self, message: Began | Ended | Forgotten) -> RealCall | None:
        """Returns the pass that the message makes ready to be judged, if any."""
        if isinstance(message, Began):
            call = RealCall(message, None if message.forward is None else self._forward[message.forward])
            weakref.finalize(call, shutil.rmtree, self._folder / str(message.number), ignore_errors=True)
            self.under_way[message.number] = call
            if message.forward is None:
                self._forward[message.number] = call
            else:
                del self._forward[message.forward]
        elif isinstance(message, Forgotten):
            for number in message.numbers:
                self._forward.pop(number, None)
                self.under_way.pop(number, None)
        elif (call := self.under_way.pop(message.number)) and message.results is not None:
            call.results = message.results
            return call
        return None
