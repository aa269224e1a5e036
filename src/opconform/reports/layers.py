"""What every report says first about a watched program: which layer is not right."""

from __future__ import annotations

from collections.abc import Sequence

from opconform.reports.text import describe_failure, error_share, plural
from opconform.results.layers import Layers, direction_of
from opconform.results.model import OF_VALUES, Result, Status

#: So many layers are named in a list.
NAMED = 8


def layer_name(result: Result) -> str:
    return result.module or f"the code at {result.origin}"


def name_layers(names: Sequence[str]) -> str:
    return ", ".join(names[:NAMED]) + (f" and {len(names) - NAMED} more" if len(names) > NAMED else "")


def how_badly(result: Result) -> str:
    return f"{result.status}, with errors up to {error_share(result)}" if result.symptom in OF_VALUES else result.status


def layer_lines(layers: Layers) -> list[str]:
    """A headline and its details. Empty if no layer was checked."""
    if failures := layers.failures():
        first, *others = failures
        word = "imprecise" if first.status is Status.IMPRECISE else "wrong"
        lines = [
            f"First {word} layer: {layer_name(first)}",
            f"{first.op}, {direction_of(first)} pass: {how_badly(first)} (step {first.step}, {first.origin})",
            *describe_failure(first).split("\n")[:4],
        ]
        for label, is_imprecise in (("also wrong", False), (f"{'also ' * (word != 'wrong')}imprecise", True)):
            if names := [layer_name(each) for each in others if (each.status is Status.IMPRECISE) == is_imprecise]:
                lines.append(f"{label}: {name_layers(names)}")
        return lines
    passes = [each for layer in layers.values() for each in layer.passes.values()]
    if not any(each.checked for each in passes):
        return []
    count = sum(layer.is_module and any(each.checked for each in layer.passes.values()) for layer in layers.values())
    news = "new " * any(each.failure for each in passes)
    lines = [
        f"No {news}failure in {plural(count, 'layer')}." if count else f"No {news}failure, and no call in a layer."
    ]
    closest = max((each.closest for each in passes if each.closest), key=lambda each: each.closeness or 0, default=None)
    if closest and closest.closeness:
        where = f"{closest.op}, {direction_of(closest)} pass, in {layer_name(closest)}"
        lines.append(f"closest to its bound, at {closest.closeness:g} of it: {where}")
    return lines
