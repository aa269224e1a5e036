"""Makes a call's inputs, and judges its results. It never meets a backend, so it can live in another process."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opconform.cases.model import Call, Shape, with_tensors
from opconform.cases.names import OUT, direction_name
from opconform.engine.judge import Judge
from opconform.engine.memory_format import Formats, torchs_formats
from opconform.engine.pieces import refusal
from opconform.engine.settings import CheckSettings
from opconform.engine.verdict import Stop
from opconform.errors import describe_error
from opconform.numerics.compare import Mismatch
from opconform.numerics.evaluation import Operands, Tensors
from opconform.operators.invoke import real_arguments
from opconform.results.model import Result, Status
from opconform.tensors.buffers import Allocator, HostTensor, make_tensor
from opconform.tensors.raw import Extent, overlap
from opconform.tensors.values import is_finite, is_spread, tensor_seed


class Rejection(NamedTuple):
    """What the CPU raises for a `rejects(...)` call."""

    kind: str
    text: str


class Prepared(NamedTuple):
    #: Each input's buffer, poison included.
    buffers: dict[str, Tensor]
    #: Those of the results.
    shapes: dict[str, Shape]
    rejection: Rejection | None = None


def host_tensors(call: Call, seed: int, position: int, allocate: Allocator | None = None) -> dict[str, HostTensor]:
    return {
        name: make_tensor(spec, tensor_seed(seed, position, name, spec), allocate)
        for name, spec in call.all_tensors.items()
    }


def operands_from(call: Call, tensors: Tensors, *, finite: bool = False, spread: bool = False) -> Operands:
    """`tensors` holds the call's arguments, incoming gradients and directions."""
    args = real_arguments(call.args, {name: tensors[name] for name in call.tensors})
    if OUT in call.written:
        del args[OUT]
    incoming = {result: tensors[name] for result, name in call.incoming.items()}
    wrt = call.differentiated if incoming else ()
    directions = {name: tensors[direction_name(name)] for name in wrt} if call.is_second_order else {}
    return Operands(args, incoming, wrt, directions, finite, spread)


def operands_of(call: Call, hosts: dict[str, HostTensor]) -> Operands:
    specs = [host.spec for name, host in hosts.items() if name != OUT or OUT not in call.written]
    values = {name: host.values for name, host in hosts.items()}
    return operands_from(call, values, finite=all(map(is_finite, specs)), spread=all(map(is_spread, specs)))


class Referee:
    """`prepare` starts a call, and the other methods are about that call. Each may raise `Stop`."""

    #: Where a large call's inputs are made.
    allocate_large: Allocator | None = None
    #: The tensors behind the last verdict's worst element, for one block at most.
    mismatch: Mismatch | None = None
    _judge: Judge

    def prepare(self, call: Call, position: int, settings: CheckSettings, large: bool) -> Prepared:
        self.release()
        hosts = host_tensors(call, settings.seed, position, self.allocate_large if large else None)
        self._judge = Judge(call, operands_of(call, hosts), settings, large=large)
        buffers = {name: host.buffer for name, host in hosts.items()}
        if call.rejects:
            return Prepared(buffers, {}, self._rejection(hosts))
        return Prepared(buffers, self._judge.shapes)

    def release(self) -> None:
        """Frees the call's tensors."""
        vars(self).pop("_judge", None)
        self.mismatch = None

    def verdict(self, results: Tensors) -> Result:
        verdict = self._judge.verdict(results)
        self.mismatch = self._judge.mismatch
        return verdict

    def _on_cpu(self, **more: Tensor) -> tuple[Any, list[Tensor]]:
        """torch's result and inputs. Those are contiguous: its kernels for other layouts refuse some valid calls."""
        operands = self._judge.operands
        dense = {name: each.clone(memory_format=torch.contiguous_format) for name, each in operands.tensors.items()}
        return self._judge.reference.compute(with_tensors(operands.args, dense) | more), list(dense.values())

    def _rejection(self, hosts: dict[str, HostTensor]) -> Rejection:
        try:
            self._on_cpu(**({OUT: hosts[OUT].values.clone()} if OUT in hosts else {}))
        except Exception as error:
            return Rejection(type(error).__name__, describe_error(error, 300))
        raise Stop(Result(Status.INVALID, "the CPU accepts this call; remove the rejects(...) around it"))

    def check_cpu_accepts(self) -> None:
        """A large case meets the reference only after the kernel, and the kernel must not be blamed for a bad case."""
        try:
            self._on_cpu()
        except NotImplementedError:
            return
        except Exception as error:
            if (verdict := refusal(error)).status is Status.INVALID:
                raise Stop(verdict) from None

    def returns_a_view(self) -> bool:
        """Whether one of the reference's own results shares memory with an input."""
        try:
            result, inputs = self._on_cpu()
        except Exception:  # the CPU lacks the dtype
            return False
        results = result if isinstance(result, (tuple, list)) else (result,)
        return any(overlap(Extent.of(each), Extent.of(tensor)) for each in results for tensor in inputs)

    def memory_formats(self) -> Formats:
        return torchs_formats(self._judge.call, self._judge.reference, self._judge.operands)

    def run(self, function: str, *args: Any, tensors: Tensors | None = None) -> Any:
        """`function(self, *args, **tensors)`, where the referee lives. It goes by name, as "module:function"."""
        return pkgutil.resolve_name(function)(self, *args, **(tensors or {}))


#: Gives the referee for an operator.
Referees = Callable[[str], Referee]
