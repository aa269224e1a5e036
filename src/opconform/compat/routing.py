"""Sends a test's calls on the NPU to the backend's process, with autograd flowing through."""

from __future__ import annotations

import builtins
import os
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Call, tensors_among
from opconform.cases.names import GRADIENT
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.compat.model import RoutedCall, RoutedReply
from opconform.compat.values import tensors_in
from opconform.errors import CaseError
from opconform.intercept import describe_call
from opconform.intercept.spellings import in_families
from opconform.operators.invoke import real_arguments
from opconform.simulator.internals import unobserved

_SPECIAL_FORMATS = {code: name for name, code in NPU_FORMATS.items() if name not in ("nchw", "nd", "ncdhw")}

OnNpu = Callable[[Arguments], Any]


class _Unsupported(Exception):
    pass


class Router:
    """What the backend lacks runs on the NPU, so that the rest of the test still counts, and goes on record."""

    def __init__(self, name: str, pipe: Connection, scratch: str) -> None:
        self._name, self._pipe, self._path = name, pipe, os.path.join(scratch, "tensors")
        self._lock = threading.Lock()
        self._calls = 0
        self._gaps: list[str] = []
        self._faults: list[str] = []

    def take_record(self) -> tuple[int, list[str], list[str]]:
        """Since the last time: the calls that the backend ran, what it could not run, and its malformed answers."""
        record = self._calls, self._gaps, self._faults
        self._calls, self._gaps, self._faults = 0, [], []
        return record

    def passed_by(self, name: str, why: str = "has no counterpart among the operators that a backend takes") -> None:
        self.lacks(name, f"this call of {name} {why}")

    def lacks(self, name: str, reason: str) -> None:
        if in_families(name):
            self._gaps.append(f"not run on {self._name}: {reason}")

    def run(self, op: str, on_npu: OnNpu, args: Arguments) -> Any:
        tensors = tensors_among(args, Tensor)
        try:
            call = describe_call(op, args, {name: _format(tensor) for name, tensor in tensors.items()})
            results = _Routed.apply(self, call, on_npu, *tensors.values())
            return getattr(torch.return_types, op, tuple)(results) if isinstance(results, tuple) else results
        except (CaseError, _Unsupported) as error:
            self.lacks(op, str(error))
        return on_npu(args)

    def gradients(
        self, call: Call, on_npu: OnNpu, tensors: dict[str, Tensor], wrt: tuple[str, ...], incoming: Tensor
    ) -> Sequence[Tensor]:
        differentiable = torch.is_grad_enabled()
        try:
            if differentiable:
                raise _Unsupported(f"the gradient of {call.op} with create_graph=True")
            return self.ask(call, {**tensors, GRADIENT: incoming}, wrt)
        except _Unsupported as error:
            self.lacks(call.op, str(error))
        with torch.enable_grad():
            aliases = {name: tensor.view_as(tensor) for name, tensor in tensors.items()}
            output = tensors_in(on_npu(real_arguments(call.args, aliases)))[0]
        return torch.autograd.grad(output, [aliases[name] for name in wrt], incoming, None, differentiable)

    def ask(self, call: Call, tensors: dict[str, Tensor], wrt: tuple[str, ...] = ()) -> list[Tensor]:
        views = {name: (tuple(tensor.shape), tensor.stride()) for name, tensor in tensors.items()}
        with self._lock:
            torch.save({name: _flat(tensor) for name, tensor in tensors.items()}, self._path)
            self._pipe.send(RoutedCall(call, self._path, views, wrt))
            reply: RoutedReply = self._pipe.recv()
            results = torch.load(self._path, weights_only=True) if reply.status == "done" else []
            os.unlink(self._path)
        if reply.status == "unsupported":
            raise _Unsupported(reply.message)
        self._calls += 1
        message = f"{reply.message} (from {self._name}, in {call})"
        if reply.status == "wrong":
            self._faults.append(message)
            raise AssertionError(message)
        if reply.status == "raised":
            raise getattr(builtins, reply.kind)(message)
        device = next(iter(tensors.values())).device
        return [result.to(device) for result in results]


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, router: Router, call: Call, on_npu: OnNpu, *tensors: Tensor) -> Any:
        ctx.route = router, call, on_npu
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*tensors)
        results = router.ask(call, dict(zip(call.tensors, tensors)))
        return results[0] if len(results) == 1 else tuple(results)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Any) -> Any:
        router, call, on_npu = ctx.route
        tensors = dict(zip(call.tensors, ctx.saved_tensors))  # a checkpoint recomputes here, and must be seen to
        wrt = tuple(name for name, needed in zip(tensors, ctx.needs_input_grad[3:]) if needed)
        with unobserved():
            gradients = router.gradients(call, on_npu, tensors, wrt, gradient)
        by_name = dict(zip(wrt, gradients))
        return None, None, None, *(by_name.get(name) for name in tensors)


def _format(tensor: Tensor) -> str:
    if not tensor.is_contiguous():
        return "contiguous"  # the strides travel beside the call
    return _SPECIAL_FORMATS.get(int(import_module("torch_npu").get_npu_format(tensor)), "contiguous")


def _flat(tensor: Tensor) -> Tensor:
    """The stretch of memory that the tensor spans, on the CPU."""
    tensor = tensor.detach()
    if tensor.is_contiguous():
        return tensor.cpu().reshape(-1)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided((span,), (1,)).cpu()
