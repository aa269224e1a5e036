"""Adds a user's operator to the language, the references and the torch devices."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from torch import Tensor

from opconform.cases.vocabulary import DTYPE_SPELLINGS, FILLS, LAYOUTS, NPU_FORMATS
from opconform.custom.files import REGISTERED_IN
from opconform.custom.undeclared import Undeclared
from opconform.custom.verify import verify_results, verify_signature
from opconform.declaration.operator import Operator
from opconform.declaration.registry import BUILT_IN, OPERATORS
from opconform.errors import UsageError, describe_error, suggest
from opconform.numerics.activation import ACTIVATIONS, Activated
from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.kinds import BoundKind, SumOfTerms
from opconform.operators.bounded import Bounded
from opconform.operators.invoke import USER_FUNCTIONS, Kernel, resolved, torch_function
from opconform.operators.reference import Reference
from opconform.operators.registry import REFERENCES

_WORDS = {"grad", "rejects", "repeat", "range", "strides", "nan", "inf"}
_WORDS.update(DTYPE_SPELLINGS, set(FILLS) - {"marks"}, LAYOUTS, NPU_FORMATS)  # operators could always have that name


def register_operator(
    name: str | Operator,
    reference: Kernel | str | None = None,
    bound: BoundKind | Sequence[BoundKind] | None = None,
    *,
    activation: str | None = None,
    output_shape: Callable[..., Sequence[int]] | None = None,
) -> None:
    """Make an operator of case lines. It replaces any other of its name, a built-in one included.

    `name` may be a declaration, which gives the operator a suite too. `reference` gives the right answer, and without a
    declaration also the parameters. It gets float64 CPU tensors, returns a tensor or a tuple of them, and is
    differentiated by autograd. With a declaration it is by default the declared torch function. It may instead be the
    name of a built-in convolution, whose bound then applies.

    `bound` is one kind for all results, or one for each. `activation` ("relu" or "relu6") follows the reference.
    `output_shape` is for an undeclared reference that cannot run on blank tensors, and takes any of its parameters.
    """
    declared = name if isinstance(name, Operator) else None
    label = name.name if isinstance(name, Operator) else name
    _check_name(label)
    if activation is not None and activation not in ACTIVATIONS:
        raise UsageError(f"{label}: unknown activation {activation!r}; {suggest(str(activation), ACTIVATIONS)}")
    if declared is not None and (output_shape is not None or isinstance(reference, str)):
        raise UsageError(f"{label}: a declaration goes with a function as the reference, and without output_shape")
    if isinstance(reference, str):
        inner = _built_in(label, reference, bound, activation)
        operator, function = inner.operator.renamed(label), torch_function(inner.operator, {})
        operator.is_declared = False
    else:
        function = reference or _declared_function(label, declared)
        operator = declared.renamed(label) if declared else Undeclared(label, function, output_shape)
        inner = Bounded(operator, _checked_bound(label, bound, activation), reference)
    operator.family = Operator.family
    whole: Reference = inner
    if activation:
        whole, function = _activated(operator, inner, bound, activation), _followed_by(function, activation)
    _add(whole, None if declared and declared.torch else function, signature=reference if declared else None)


def _add(reference: Reference, function: Kernel | None, signature: Any) -> None:
    """Its cases can only be made once it is registered, so a refused declaration is taken back."""
    operator = reference.operator
    earlier = OPERATORS.get(operator.name)
    OPERATORS[operator.name] = operator
    try:
        if callable(signature):
            verify_signature(operator, signature)
        if operator.is_declared:
            verify_results(reference)
    except BaseException:
        if earlier is None:
            del OPERATORS[operator.name]
        else:
            OPERATORS[operator.name] = earlier
        raise
    REFERENCES[operator], REGISTERED_IN[operator.name] = reference, None
    if function is not None:
        USER_FUNCTIONS[operator] = function


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not name.isascii() or not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"an operator's name must be an ASCII Python identifier, not {name!r}")
    if name.lower() in _WORDS:
        raise UsageError(f"{name!r} already has a meaning in case lines; choose another name")


def _declared_function(name: str, declared: Operator | None) -> Kernel:
    if declared is None:
        raise UsageError(f"{name} needs a reference: a function that gives the right answer in float64")
    try:
        return resolved(declared.torch_name({}))
    except (AttributeError, ImportError, ValueError) as error:
        problem = f"{declared.torch_name({})} cannot be found ({describe_error(error, 200)})"
        raise UsageError(f"{name}: {problem}; give a reference, or declare torch=") from None


def _checked_bound(name: str, bound: Any, activation: str | None) -> BoundKind | Sequence[BoundKind]:
    kinds = bound if isinstance(bound, (tuple, list)) and bound else [bound]
    if not all(isinstance(each, BoundKind) for each in kinds):
        raise UsageError(
            f"{name} needs a bound: opconform.Exact(), SumOfTerms(terms), Ulps(n) or Steps(); not {bound!r}"
        )
    if activation and not isinstance(bound, SumOfTerms):
        raise UsageError(f"{name}: an activation goes with SumOfTerms; otherwise write it into the reference")
    return bound


def _built_in(name: str, reference: str, bound: Any, activation: str | None) -> Reference:
    sums = [each for each, operator in BUILT_IN.items() if REFERENCES[operator].takes_activation]
    if reference not in sums:
        raise UsageError(f"{name}: {reference!r} is no built-in convolution; {suggest(reference, sums)}")
    if bound is not None or activation is None:
        raise UsageError(f"{name}: with {reference} as the reference, give an activation and no bound")
    return REFERENCES[BUILT_IN[reference]]


def _activated(operator: Operator, inner: Reference, bound: Any, activation: str) -> Reference:
    def magnitudes(run: Evaluation) -> Tensors:
        return bound.magnitudes(run) if bound else run.magnitudes

    kind = Activated(activation, inner.results, inner.bounds, magnitudes)
    operator.has_second_derivative = False
    return Bounded(operator, kind, partial(_computed, inner, kind.function))


def _computed(inner: Reference, activation: Callable[[Tensor], Tensor], /, **args: Any) -> Tensor:
    return activation(inner.compute(args))


def _followed_by(function: Kernel, activation: str) -> Kernel:
    return wraps(function)(lambda *args, **kwargs: ACTIVATIONS[activation][0](function(*args, **kwargs)))
