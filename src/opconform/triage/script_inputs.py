"""Python source that rebuilds a case's inputs with torch alone."""

from __future__ import annotations

import inspect
import math
import textwrap
from typing import Any

import torch

from opconform.cases.geometry import GUARD
from opconform.cases.model import TensorSpec
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.tensors.buffers import HostTensor, drawn_shape, poison
from opconform.tensors.values import DRAW, RANDOM_FILLS, fill_of

#: A tensor with more values than this is drawn again by the script, not spelled out.
SPELLED_OUT = 128
ON_ONE_LINE = 4

_VIEW = '''
def view(values, shape, strides, offset, length, poison):
    """The values in a strided view of a buffer of poison."""
    buffer = torch.full((length,), poison, dtype=values.dtype)
    buffer.as_strided(values.shape, strides, offset).copy_(values)
    return buffer{to}.as_strided(shape, strides, offset)
'''

_SAVED = '''
import os
import numpy

def saved(path):
    """The values in a .npy file. A copy beside this script comes first, so that the two can be handed on."""
    beside = os.path.join(os.path.dirname(__file__), os.path.basename(path))
    return torch.from_numpy(numpy.load(beside if os.path.exists(beside) else path, allow_pickle=False))
'''


def source_of(value: Any) -> str:
    """Python for an argument or a number."""
    if isinstance(value, (tuple, list)):
        items = ", ".join(map(source_of, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else f"{'-' * (value < 0)}torch.inf"
    return repr(value)


def tensor_source(values: torch.Tensor) -> str:
    """With the fewest digits that give the same bits back."""

    def shortest(number: float) -> float:
        rounded = (float(f"{number:.{digits}g}") for digits in range(1, 18))
        return next((each for each in rounded if torch.tensor(each, dtype=values.dtype).item() == number), number)

    items = values.flatten().tolist()
    items = list(map(shortest, items)) if values.is_floating_point() else items
    if len(items) > ON_ONE_LINE:
        rows = textwrap.fill(
            ", ".join(map(source_of, items)),
            100,
            initial_indent="    ",
            subsequent_indent="    ",
            break_on_hyphens=False,
        )
        return f"torch.tensor([\n{rows},\n], dtype={values.dtype}).view({source_of(tuple(values.shape))})"
    return f"torch.tensor({source_of(items)}, dtype={values.dtype}).view({source_of(tuple(values.shape))})"


class Inputs:
    """Collects the helper functions that its expressions need in `helpers`."""

    def __init__(self, device: str, format_cast: str | None, *, guarded: bool) -> None:
        self.helpers: dict[str, str] = {}
        self.device = device
        self._to = "" if device == "cpu" else f".to({device!r})"
        self._format_cast = format_cast
        #: Whether even contiguous tensors are followed by poison.
        self._guarded = guarded

    def values(self, host: HostTensor, seed: int) -> str:
        """An expression for the distinct values, dense and on the CPU."""
        spec, shape = host.spec, drawn_shape(host.spec)
        count, fill, dtype = math.prod(shape), fill_of(host.spec), host.values.dtype
        if count <= SPELLED_OUT:
            return tensor_source(host.values[tuple(map(slice, shape))])
        if fill.kind == "data":
            cut = "".join(f":{size}, " for size in shape)
            self.helpers["saved"] = _SAVED
            return f"saved({fill.args[0]!r})[{cut}].to({dtype})"
        if fill.kind == "values":
            pattern = (
                f"torch.tensor({source_of(list(fill.args))}, dtype=torch.{'float64' if spec.is_float else 'int64'})"
            )
            flat = f"{pattern}.to({dtype})[torch.arange({count}) % {len(fill.args)}]"
        else:
            self.helpers[fill.kind] = inspect.getsource(RANDOM_FILLS[fill.kind])
            rest = "".join(f", {source_of(arg)}" for arg in fill.args)
            flat = f"{fill.kind}({count}, {dtype}, torch.Generator().manual_seed({seed}){rest})"
            if count > DRAW:
                generator = f"torch.Generator().manual_seed({seed} + at // {DRAW})"
                piece = f"{fill.kind}(min({DRAW}, {count} - at), {dtype}, {generator}{rest})"
                flat = f"torch.cat([{piece} for at in range(0, {count}, {DRAW})])"
        return f"{flat}.view({source_of(shape)})"

    def placed(self, host: HostTensor, name: str) -> str:
        """An expression for the kernel's argument, from the variable that holds the values."""
        spec = host.spec
        plain = spec.layout == "contiguous" or spec.layout in NPU_FORMATS
        if plain and not self._guarded:
            source = f"{name}{self._to or '.clone()'}"
        else:
            self.helpers["view"] = _VIEW.format(to=self._to)
            where = host.geometry
            parts = (spec.shape, where.strides, where.offset, where.end + GUARD, poison(spec.dtype))
            source = f"view({name}, {', '.join(map(source_of, parts))})"
        if spec.layout in NPU_FORMATS and self._format_cast:
            return self._format_cast.format(tensor=source, code=NPU_FORMATS[spec.layout])
        return source

    @staticmethod
    def dense(spec: TensorSpec, name: str, *, widen: bool) -> str:
        """An expression for the reference's argument."""
        whole = name if drawn_shape(spec) == spec.shape else f"{name}.expand({source_of(spec.shape)}).contiguous()"
        return f"{whole}.double()" if widen else whole
