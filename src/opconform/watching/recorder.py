"""The observer inside a watched program. It writes the chosen calls to files, and tells the supervisor of them."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.cases.model import Arguments, Fill, Grad, TensorSpec, tensors_among
from opconform.cases.names import OUT
from opconform.declaration.calls import make_call, replace_call
from opconform.declaration.registry import get_operator
from opconform.intercept.observer import ObservedCall, Observer
from opconform.intercept.places import Place, Places
from opconform.intercept.tensors import UnreadableTensor, as_array, describe_tensor
from opconform.operators.invoke import spelled_arguments
from opconform.watching.messages import Began, DeviceInUse, Ended, Forgotten, MayGoOn
from opconform.watching.sampling import Sampler
from opconform.watching.selection import Wanted
from opconform.watching.steps import StepCounter

#: After writing so many bytes, or so many passes, the program asks whether it may go on.
BYTES_UNASKED, PASSES_UNASKED = 2**26, 256


class Recorder(Observer):
    """With `keeps_results` it also writes what the program got. Otherwise another backend will make the calls."""

    undoes_compiling = False

    def __init__(
        self, connection: Connection, spool: Path, wanted: Wanted, places: Places, *, keeps_results: bool
    ) -> None:
        self._connection, self._spool, self._wanted, self.keeps_results = connection, spool, wanted, keeps_results
        self.steps = StepCounter()
        self._sampler = Sampler(wanted, places, self.steps)
        self._numbers, self._lock = itertools.count(), threading.RLock()
        self._backends: dict[torch.device, str] = {}
        #: The garbage collector adds to it at any moment, so it is sent along with the next message.
        self._forgotten: deque[int] = deque()
        self._bytes = self._passes = 0
        #: Gives one more message to send along, if there is any news.
        self.news: Callable[[], object | None] = lambda: None

    def admits(self, func: Any, args: Sequence[Any]) -> bool:
        return not self._connection.closed and self._sampler.admits(func, args)

    def backward_ended(self) -> None:
        self.steps.backward_ended()

    def forward(self, op: str, args: Arguments, place: Place, wrt: tuple[str, ...]) -> ObservedCall | None:
        tensors = tensors_among(args, Tensor)
        is_wanted = self._wanted.ops is None or op in self._wanted.ops
        if not is_wanted or any(each.is_meta for each in tensors.values()):
            return None
        number, has_out = next(self._numbers), get_operator(op).destination(args) == OUT
        specs = {name: describe_tensor(each) for name, each in tensors.items()}
        specs |= self.saved(number, {name: each for name, each in tensors.items() if not (has_out and name == OUT)})
        device = max((each.device for each in tensors.values()), key=lambda each: each.type != "cpu")
        call, module = make_call(op, spelled_arguments(args, specs)), place.layer and place.layer.path
        began = Began(number, call, self._backend(device), module or None, place.line, self.steps.current)
        spooled = _SpooledCall(self, began)
        weakref.finalize(spooled, self._forgotten.append, number).atexit = False
        self.send(began)
        return spooled

    def new_number(self) -> int:
        return next(self._numbers)

    def saved(self, number: int, tensors: Mapping[str, Tensor], prefix: str = "") -> dict[str, TensorSpec]:
        """Each tensor as a case line has it, with the file that now holds its values."""
        folder, specs = self._spool / str(number), {}
        folder.mkdir(exist_ok=True)
        for name, tensor in tensors.items():
            specs[name] = describe_tensor(tensor)
            if tensor.numel():
                np.save(path := folder / f"{prefix}{name}.npy", array := as_array(tensor), allow_pickle=False)
                specs[name] = replace(specs[name], fill=Fill("data", (str(path),)))
                self._bytes += array.nbytes
        return specs

    def _backend(self, device: torch.device) -> str:
        if device not in self._backends:
            in_use = _describe(device)
            self._backends[device] = in_use.backend
            self.send(in_use)
        return self._backends[device]

    def send(self, message: object) -> None:
        """If the supervisor is gone, the program goes on unwatched."""
        with self._lock:
            messages = [message, self.news()]
            if self._forgotten:
                messages.append(Forgotten([self._forgotten.popleft() for _ in range(len(self._forgotten))]))
            self._passes += isinstance(message, Ended)
            try:
                self._connection.send([each for each in messages if each is not None])
                if self._bytes > BYTES_UNASKED or self._passes > PASSES_UNASKED:
                    self._bytes = self._passes = 0
                    self._connection.send([MayGoOn()])
                    self._connection.recv_bytes()
            except (OSError, EOFError):
                self._connection.close()


class _SpooledCall(ObservedCall):
    """The autograd graph holds it for as long as a backward pass may come. It holds no tensor."""

    def __init__(self, recorder: Recorder, began: Began) -> None:
        self._recorder, self._began, self.wants_gradients = recorder, began, recorder.keeps_results
        self._results: dict[str, TensorSpec] = {}
        self._backward = began

    def raised(self, error: str) -> None:
        self._recorder.send(Ended(self._began.number, None))

    def returned(self, results: Mapping[str, Tensor]) -> None:
        self._end(self._began.number, results)

    def backward(self, gradient: Tensor, wrt: tuple[str, ...]) -> None:
        self.wants_backward, recorder, call = False, self._recorder, self._began.call
        if not (wrt := tuple(name for name in wrt if name in replace_call(call, grad=Grad()).differentiated)):
            return
        number = recorder.new_number()
        [spec] = recorder.saved(number, {"gradient": gradient}).values()
        call = replace_call(call, grad=Grad(spec.layout, spec.fill, spec.strides, wrt))
        if len(call.incoming) > 1:
            raise UnreadableTensor("several of its results have gradients")
        self._backward = self._began._replace(number=number, call=call, forward=self._began.number)
        recorder.send(self._backward)
        if not self.wants_gradients:
            self._end(number, {})

    def gradients(self, found: Mapping[str, Tensor | None]) -> None:
        call = self._backward.call
        if call.grad is None:
            return
        for name in call.differentiated:  # zeros, unless autograd gave something else
            self._results[name] = TensorSpec(
                call.tensors[name].dtype, call.tensors[name].shape, fill=Fill("values", (0,))
            )
        self._end(
            self._backward.number, {name: each for name in call.differentiated if (each := found[name]) is not None}
        )

    def _end(self, number: int, results: Mapping[str, Tensor]) -> None:
        try:
            if self._recorder.keeps_results:
                saved = self._recorder.saved(number, results, "got.")
                self._results |= {
                    name: TensorSpec(each.dtype, each.shape, fill=each.fill) for name, each in saved.items()
                }
        except Exception:
            self._recorder.send(Ended(number, None))
            raise
        self._recorder.send(Ended(number, self._results))


def _describe(device: torch.device) -> DeviceInUse:
    simulator = sys.modules.get("opconform.simulator")
    if device.type == "npu" and simulator and simulator.is_installed():
        return DeviceInUse("sim", f"simulated NPU ({device})", True)
    description = str(device)
    with suppress(Exception):  # not every device has a name
        description = f"{getattr(torch, device.type).get_device_name(device)} ({device})"
    return DeviceInUse(str(device), description, False)
