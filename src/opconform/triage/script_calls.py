"""How a repro script spells a call, its results and its backward pass."""

from __future__ import annotations

from collections.abc import Iterable

from opconform.cases.model import Call
from opconform.cases.names import direction_name, is_result, is_second, second_name, variable_name
from opconform.operators.invoke import Kernel, real_arguments, split_arguments
from opconform.triage.script_inputs import source_of


class _Name(str):
    """Source, among values."""

    def __repr__(self) -> str:
        return str(self)


def invocation_source(function: str, call: Call, tensors: dict[str, str], kernel: Kernel | None = None) -> str:
    """`tensors` holds each tensor's source. The arguments are passed as `kernel` takes them, or else as torch does."""
    arguments = real_arguments(call.args, {name: _Name(tensors[name]) for name in call.tensors})
    positional, keywords = split_arguments(call.op, arguments, kernel)
    parts = [*map(source_of, positional), *(f"{name}={source_of(value)}" for name, value in keywords.items())]
    return f"{function}({', '.join(parts)})"


def result_variable(name: str) -> str:
    """For a result or a derivative."""
    return variable_name(name if is_result(name) or is_second(name) else f"grad_{name}")


def leaf_variable(call: Call, name: str) -> str:
    """Autograd lets no kernel write a leaf, so a written tensor is copied from one."""
    return variable_name(f"{name}_leaf" if name in call.written else name)


def returned_variables(call: Call) -> list[str]:
    return [result_variable(name) for name, each in call.results.items() if each.returned]


def backward_source(call: Call, *, twice: bool) -> list[str]:
    """The statements that give the first derivatives, and perhaps the second ones."""
    outputs, incoming = _listed(map(result_variable, call.incoming)), list(map(variable_name, call.incoming.values()))
    seeds = f"{outputs}, [{{}}], {_listed(incoming)}"
    if len(incoming) > 1:  # one of several results need not depend on the leaves
        kept = f"[each for each, result in zip({{}}, {outputs}) if result.requires_grad]"
        seeds = f"{kept.format(outputs)}, [{{}}], {kept.format(_listed(incoming))}"
    leaves = [leaf_variable(call, name) for name in call.differentiated]
    first = ", ".join(map(result_variable, call.differentiated))
    arguments = f"{seeds.format(', '.join(leaves))}, materialize_grads=True"
    if not twice:
        return [f"[{first}] = torch.autograd.grad({arguments})"]
    directions = ", ".join(variable_name(direction_name(name)) for name in call.differentiated)
    second = ", ".join(result_variable(second_name(name)) for name in (*call.differentiated, *call.incoming.values()))
    return [
        *(f"{name}.requires_grad_()" for name in incoming),
        f"[{first}] = torch.autograd.grad({arguments}, create_graph=True)",
        f"tracked, directions = zip(*[pair for pair in zip([{first}], [{directions}]) if pair[0].requires_grad])",
        f"[{second}] = torch.autograd.grad(",
        f"    tracked, [{', '.join([*leaves, *incoming])}], directions, materialize_grads=True",
        ")",
    ]


def _listed(variables: Iterable[str]) -> str:
    names = list(variables)
    return names[0] if len(names) == 1 else f"[{', '.join(names)}]"
