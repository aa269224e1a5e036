"""Makes a call's inputs, and judges its results. It never meets a backend, so it can live in another process."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opconform.cases.model import GRADIENT, Call, Shape
from opconform.engine.judge import Judge, Results, refusal
from opconform.engine.settings import CheckSettings
from opconform.engine.verdict import Stop
from opconform.errors import describe_error
from opconform.numerics.compare import Mismatch
from opconform.ops.base import Operands
from opconform.ops.registry import OPS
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
    output_shape: Shape
    rejection: Rejection | None = None


def host_tensors(call: Call, seed: int, position: int, allocate: Allocator | None = None) -> dict[str, HostTensor]:
    return {
        name: make_tensor(spec, tensor_seed(seed, position, name, spec), allocate)
        for name, spec in call.all_tensors.items()
    }


def operands_of(call: Call, hosts: dict[str, HostTensor]) -> Operands:
    args = {**call.args, **{name: hosts[name].values for name in call.tensors}}
    gradient = hosts[GRADIENT].values if GRADIENT in hosts else None
    specs = [host.spec for host in hosts.values()]
    wrt = call.differentiated if gradient is not None else ()
    return Operands(args, gradient, wrt, all(map(is_finite, specs)), all(map(is_spread, specs)))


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
        in_blocks = large and call.output_shape is not None
        self._judge = Judge(OPS[call.op], operands_of(call, hosts), settings, in_blocks=in_blocks)
        buffers = {name: host.buffer for name, host in hosts.items()}
        if call.rejects:
            return Prepared(buffers, (), self._rejection())
        return Prepared(buffers, self._judge.output_shape)

    def release(self) -> None:
        """Frees the call's tensors."""
        vars(self).pop("_judge", None)
        self.mismatch = None

    def verdict(self, results: Results) -> Result:
        verdict = self._judge.verdict(results)
        self.mismatch = self._judge.mismatch
        return verdict

    def _on_cpu(self) -> tuple[Any, list[Tensor]]:
        """torch's result and inputs. Those are contiguous: its kernels for other layouts refuse some valid calls."""
        operands = self._judge.operands
        dense = {name: each.clone(memory_format=torch.contiguous_format) for name, each in operands.tensors.items()}
        return self._judge.op.reference({**operands.args, **dense}), list(dense.values())

    def _rejection(self) -> Rejection:
        try:
            self._on_cpu()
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
        """Whether the reference's own output shares memory with an input."""
        try:
            result, inputs = self._on_cpu()
        except Exception:  # the CPU lacks the dtype
            return False
        output = result[0] if isinstance(result, tuple) else result
        return any(overlap(Extent.of(output), Extent.of(each)) for each in inputs)

    def run(self, function: str, *args: Any, tensors: Results | None = None) -> Any:
        """`function(self, *args, **tensors)`, where the referee lives. It goes by name, as "module:function"."""
        return pkgutil.resolve_name(function)(self, *args, **(tensors or {}))


#: Gives the referee for an operator.
Referees = Callable[[str], Referee]
