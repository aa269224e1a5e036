"""`torch.compile` with Inductor, forward and backward, on any torch device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config

from opconform.backends import clock
from opconform.backends.base import Description, Script, Unsupported
from opconform.backends.functions import Functions
from opconform.backends.registry import open_backend
from opconform.cases.model import Call
from opconform.errors import BackendUnavailable, describe_error
from opconform.numerics.allowances import Allowances
from opconform.operators.invoke import Kernel, split_arguments, takes_out, torch_function, torch_source

#: Compiles the backward pass along with the forward one. Old torch lacks it, and waits for the first backward pass.
_EARLY_BACKWARD = "force_non_lazy_backward_lowering"
_COMPILES_BACKWARD_EARLY = hasattr(torch._functorch.config, _EARLY_BACKWARD)
#: Lets a backward pass overwrite its saved tensors. It then refuses to run twice, as a second derivative needs it to.
_DONATION = "donated_buffer"


class Inductor(Functions):
    def __init__(self, device: str, allow: Allowances) -> None:
        try:
            kind = "npu" if device.partition(":")[0] == "npu" else torch.device(device).type
        except RuntimeError:
            raise BackendUnavailable(f"{device!r} is no torch device; write inductor:cpu or inductor:cuda") from None
        super().__init__(lambda op: None, open_backend(device, allow), "Inductor")
        self._versions = _toolchain(kind)
        self._compiled: tuple[Call, Kernel] | None = None
        self._compiling = ExitStack()
        self._ran_compiled = False

    def describe(self) -> Description:
        host = super().describe()
        return replace(host, versions={**host.versions, **self._versions})

    def _compile(self, graph: Any, example_inputs: list[Any]) -> Callable[..., Any]:
        """Inductor as a backend for Dynamo, with the clock started again where the generated code takes over."""
        inductor: Callable[..., Any] = torch._dynamo.lookup_backend("inductor")
        options = {} if _COMPILES_BACKWARD_EARLY else {"inner_compile": _compile_graph_off_the_clock}
        compiled = inductor(graph, example_inputs, **options)

        def run(*args: Any) -> Any:
            self._compiling.close()
            self._ran_compiled = True
            return compiled(*args)

        return run

    def kernel(self, call: Call) -> Kernel:
        return torch_function(call.op, call.args)

    def takes_out(self, call: Call) -> bool:
        return takes_out(self.kernel(call))

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        options = {_DONATION: False} if _must_not_donate(call) else {}  # torch reads it in the backward pass too
        with super().running(call), torch._functorch.config.patch(options):
            yield

    def run(self, call: Call, arguments: dict[str, Any]) -> Any:
        positional, keywords = split_arguments(call.op, arguments)
        self._ran_compiled = False
        with (
            self._compiling,
            torch._dynamo.config.patch(suppress_errors=False),
            torch._functorch.config.patch({_EARLY_BACKWARD: True} if _COMPILES_BACKWARD_EARLY else {}),
            torch._inductor.config.patch(compile_threads=1),
        ):
            self._compiling.enter_context(clock.untimed())
            if self._compiled is None or self._compiled[0] != call:
                torch._dynamo.reset()  # past a few recompilations it would give up on the function
                kernel = torch.compile(self.kernel(call), backend=self._compile, fullgraph=True, dynamic=False)
                self._compiled = call, kernel
            try:
                result = self._compiled[1](*positional, **keywords)
            except torch._dynamo.exc.Unsupported as error:
                if call.rejects:
                    raise
                raise Unsupported(f"Dynamo cannot trace this call: {str(error).strip().splitlines()[0]}") from error
        if not self._ran_compiled:
            raise Unsupported("torch.compile ran this call without compiling it")
        return result

    def script(self, call: Call) -> Script:
        function = torch_source(call) or call.op
        script = replace(self._host.script(call), function=f"torch.compile({function}, fullgraph=True, dynamic=False)")
        if not _must_not_donate(call):
            return script
        setup = f"{script.setup}\nimport torch._functorch.config\ntorch._functorch.config.{_DONATION} = False"
        return replace(script, setup=setup.lstrip())


def _must_not_donate(call: Call) -> bool:
    return call.is_second_order and hasattr(torch._functorch.config, _DONATION)


def _compile_graph_off_the_clock(*args: Any, **kwargs: Any) -> Any:
    with clock.untimed(), torch._inductor.config.patch(compile_threads=1):
        return import_module("torch._inductor.compile_fx").compile_fx_inner(*args, **kwargs)


def _toolchain(device_type: str) -> dict[str, str]:
    """The version of what compiles the generated code."""
    if not torch._dynamo.eval_frame.is_dynamo_supported():
        raise BackendUnavailable(f"torch {torch.__version__} cannot compile on this Python")
    try:
        if device_type == "cpu":
            builder = import_module("torch._inductor.cpp_builder")
            version = builder.get_compiler_version_info(builder.get_cpp_compiler())
            return {"c++": next((line for line in version.split("_") if " version " in line), version[:80]).strip()}
        return {"triton": import_module("triton").__version__} if device_type in ("cuda", "xpu") else {}
    except Exception as error:
        tool = "a C++ compiler" if device_type == "cpu" else "Triton"
        raise BackendUnavailable(f"Inductor needs {tool} on {device_type}: {describe_error(error, 300)}") from None
