"""A user's operator that has no declaration. Its parameters and results are read from its reference."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Call, DtypeName, ResultSpec, Shape, TensorSpec, tensors_among, with_tensors
from opconform.cases.names import GRADIENT, OUT, OUTPUT, result_name
from opconform.cases.vocabulary import DTYPES
from opconform.declaration import readers
from opconform.declaration.binding import reshaped
from opconform.declaration.operator import Operator
from opconform.declaration.params import REQUIRED, Output, Param
from opconform.errors import UsageError
from opconform.numerics.evaluation import call_with
from opconform.operators.invoke import Kernel, real_arguments
from opconform.operators.reference import widened_dtypes
from opconform.tensors.values import DTYPE_NAMES, TORCH_DTYPES


def _plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_plain, value))
    if value is not None and type(value) not in (bool, int, float, str):
        raise TypeError("a tensor, a tuple of tensors, a dtype, or a number, a quoted name, None or a tuple of those")
    return value


def _argument(value: Any) -> Any:
    if isinstance(value, DtypeName):
        return value
    if tensors_among({"": value}):
        return readers.tensor(value) if isinstance(value, TensorSpec) else readers.tensors(value)
    return _plain(value)


def spelled_default(default: Any) -> Any:
    """A Python default as a case line has it. Raises `TypeError`."""
    if default is inspect.Parameter.empty:
        return REQUIRED
    return DtypeName(DTYPE_NAMES[default]) if isinstance(default, torch.dtype) else _plain(default)


def _params(name: str, reference: Kernel) -> dict[str, Param]:
    try:
        own = inspect.signature(reference).parameters.values()
    except (TypeError, ValueError):
        raise UsageError(f"{name}: the reference has no signature to read; wrap it in a Python function") from None
    params = {}
    for each in own:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise UsageError(f"{name}: the reference takes {each}; name each parameter")
        if each.kind is each.KEYWORD_ONLY and each.default is each.empty:
            raise UsageError(f"{name}: the keyword-only parameter {each.name} needs a default")
        if each.name in (OUTPUT, GRADIENT):
            raise UsageError(f"{name}: opconform has its own use for the parameter name {each.name!r}; rename it")
        try:
            params[each.name] = Param(_argument, spelled_default(each.default), least=0 if "pad" in each.name else 1)
        except (TypeError, KeyError):
            raise UsageError(f"{name}: a case line cannot spell the default of {each.name}, {each.default!r}") from None
    return params


class Undeclared(Operator):
    """It is judged whole, since nothing is known of how it can be cut."""

    is_declared = False

    def __init__(self, name: str, reference: Kernel, output_shape: Callable[..., Sequence[int]] | None) -> None:
        params = _params(name, reference)
        has_out = OUT in params and params[OUT].default is None
        if has_out:
            del params[OUT]
        dtypes = {"T": tuple(DTYPES)}
        super().__init__(name, params=params, results={OUTPUT: Output("")}, axes={}, dtypes=dtypes, has_out=has_out)
        self._reference, self._output_shape = reference, output_shape

    def main_dtype(self, args: Arguments) -> Any:
        """That of the first floating-point tensor, or else of the first tensor."""
        dtypes = [each.dtype for each in (tensors_among(args) or tensors_among(args, Tensor)).values()]
        return next((each for each in dtypes if TORCH_DTYPES.get(each, each).is_floating_point), dtypes[0])

    def returned_names(self, args: Arguments, count: int) -> list[str]:
        return [result_name(str(position + 1), position) for position in range(count)]

    def destination(self, args: Arguments) -> str | None:
        """A name such as `max_` may only avoid Python's own, so a call works in place only if the reference does."""
        name = super().destination(args)
        if name is not None and name != OUT and isinstance(args[name], TensorSpec):
            for device in ("meta", "cpu"):
                with suppress(Exception), torch.inference_mode(False):  # inference tensors count no writes
                    blanks = _blanks(self._inputs(args), device, widen=True)
                    call_with(self._reference, blanks)
                    return name if blanks[name]._version else None
        return name

    def result_specs(self, args: Arguments) -> dict[str, ResultSpec]:
        main, destination = self.main_dtype(args), self.destination(args)
        wide = None if self._output_shape else self._probe(args, widen=True)
        if not wide:
            return {OUTPUT: ResultSpec(main, self._stated_shape(args), DTYPES[main].has_gradient, destination)}
        dtypes = {each.dtype for each in tensors_among(args).values()}
        is_told = any(isinstance(each, DtypeName) for each in args.values())
        is_plain = len(wide) == len(dtypes) == 1 and DTYPES[main].is_float and not is_told
        real = wide if is_plain else self._probe(args, widen=False) or wide
        tracked = self._probe(args, widen=True, tracked=True) if len(wide) > 1 else None
        specs = {}
        for position, name in enumerate(self.returned_names(args, len(wide))):
            dtype, other = DTYPE_NAMES.get(real[position].dtype, main), None
            if wide[position].dtype == torch.float64 and DTYPES[main].is_float and not is_told:
                # A reference need not mind its dtypes, so one result may also keep that of the first tensor.
                dtype, other = (main, None) if dtype == "f64" else (main, dtype) if len(wide) == 1 else (dtype, None)
            differentiable = DTYPES[dtype].has_gradient and (not tracked or tracked[position].requires_grad)
            target = destination if position == 0 else None
            specs[name] = ResultSpec(dtype, tuple(wide[position].shape), differentiable, target, True, other)
        return specs

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        shapes = {name: each.shape for name, each in self.result_specs(args).items()}
        return None if shapes[OUTPUT] is None else {name: shape or () for name, shape in shapes.items()}

    def _inputs(self, args: Arguments) -> Arguments:
        """Without a destination. A parameter `out` that is required, or has another default than None, is none."""
        return {name: args[name] for name in self.params if name in args}

    def _stated_shape(self, args: Arguments) -> Shape | None:
        if self._output_shape is not None:
            with suppress(Exception):
                return tuple(map(int, call_with(self._output_shape, _blanks(self._inputs(args), "meta", widen=True))))
        return None

    def _probe(self, args: Arguments, *, widen: bool, tracked: bool = False) -> list[Tensor] | None:
        """The reference's results on blank tensors. None if it raises, or returns something else than tensors."""
        for device in ("meta", "cpu"):  # a reference that reads values cannot run on meta tensors
            with suppress(Exception), torch.set_grad_enabled(tracked):
                returned = call_with(self._reference, _blanks(self._inputs(args), device, widen=widen, tracked=tracked))
                results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
                return results if all(isinstance(each, Tensor) for each in results) else None
        return None

    def _dimensions(self, args: Arguments) -> dict[str, list[tuple[str, int]]]:
        """Each size that can change by itself, with its places. Axes of one size above 1 are taken to be one axis."""
        found: dict[object, list[tuple[str, int]]] = {}
        for name, tensor in tensors_among(args).items():
            for axis, size in enumerate(tensor.shape if name != OUT or not self.has_out else ()):
                found.setdefault(size if size > 1 else (name, axis), []).append((name, axis))
        return {f"{places[0][0]} dimension {places[0][1]}": places for places in found.values()}

    def extents(self, args: Arguments) -> dict[str, int]:
        tensors = tensors_among(args)
        return {label: tensors[name].shape[axis] for label, ((name, axis), *_) in self._dimensions(args).items()}

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        tensors = tensors_among(args)
        shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        for label, places in self._dimensions(args).items():
            for name, axis in places:
                shapes[name][axis] = extents[label]
        return with_tensors(args, {name: reshaped(tensors[name], tuple(shape)) for name, shape in shapes.items()})

    def pieces(self, call: Call) -> int:
        return 1


def _blanks(args: Arguments, device: str, *, widen: bool, tracked: bool = False) -> Arguments:
    """Tensors with values that are valid as divisors and as indices."""

    def blank(spec: TensorSpec) -> Tensor:
        dtype = torch.float64 if widen and spec.is_float else TORCH_DTYPES[spec.dtype]
        leaf = torch.full(spec.shape, int(spec.is_float), dtype=dtype, device=device)
        return leaf.requires_grad_().clone() if tracked and spec.is_float else leaf

    real = real_arguments(args, {name: blank(spec) for name, spec in tensors_among(args).items()})
    return widened_dtypes(real) if widen else real
