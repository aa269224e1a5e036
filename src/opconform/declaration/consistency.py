"""Refuses a declaration that contradicts itself, and names the parameter at fault."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from opconform.cases.canonical import MAX_RANK, is_int
from opconform.cases.data import KINDS_OF_DATA
from opconform.cases.model import DtypeName, Fill
from opconform.cases.names import GRADIENT, OUT, OUTPUT
from opconform.cases.vocabulary import DTYPES
from opconform.declaration.axes import Axis, Computed, Fixed, Independent, Term, parse_pattern
from opconform.declaration.dtypes import Dtypes, SameAs
from opconform.declaration.params import (
    REQUIRED,
    Dim,
    DtypeArgument,
    Index,
    Output,
    Param,
    Shaped,
    Size,
    Tensor,
    Tensors,
)
from opconform.errors import UsageError, suggest

Patterns = dict[str, tuple[Term, ...]]
#: Each says what is wrong with one part, as the part's name and the rest of a sentence.
Problems = Iterator[tuple[str, str]]

RESERVED = (OUTPUT, GRADIENT, OUT)


def checked_patterns(
    operator: str,
    params: Mapping[str, Param],
    results: Mapping[str, Output],
    axes: Mapping[str, Axis],
    dtypes: Mapping[str, Dtypes | SameAs],
    data: Sequence[str],
) -> tuple[Patterns, Patterns]:
    """The patterns of the parameters and of the results. Raises `UsageError`."""

    def refuse(problems: Problems) -> None:
        for part, problem in problems:
            raise UsageError(f"{operator}: {part}: {problem}")

    def parsed(parts: Mapping[str, Shaped | Output], noun: str) -> Patterns:
        patterns = {}
        for name, part in parts.items():
            try:
                patterns[name] = parse_pattern(part.axes)
            except ValueError as error:
                raise UsageError(f"{operator}: {noun} {name}: {error}") from None
        return patterns

    refuse(_wrong_types(params, results, axes))
    given = parsed({name: each for name, each in params.items() if isinstance(each, Shaped)}, "parameter")
    returned = parsed(results, "result")
    refuse(_axis_problems(given, returned, axes))
    refuse(_dtype_problems(params, results, dtypes))
    refuse(_parameter_problems(params, given, axes))
    refuse(_result_problems(params, results, given, returned, axes))
    unknown = (kind for kind in data if kind not in KINDS_OF_DATA)
    refuse(("data", f"{kind!r} is no kind of data; {suggest(kind, KINDS_OF_DATA)}") for kind in unknown)
    return given, returned


def _wrong_types(params: Mapping[str, Param], results: Mapping[str, Output], axes: Mapping[str, Axis]) -> Problems:
    for noun, parts, kind, example in (
        ("parameter", params, Param, "Tensor(...) or Number(...)"),
        ("result", results, Output, "Output(...)"),
        ("axis", axes, Axis, "Independent() or Reduced()"),
    ):
        for name, part in parts.items():
            if not isinstance(part, kind):
                given = f"{type(part).__name__}(...)" if isinstance(part, (Param, Output, Axis)) else repr(part)
                yield f"{noun} {name}", f"it must be something like {example}, not {given}"
            elif isinstance(part, Tensor) and not isinstance(part.fill, (Fill, type(None))):
                yield f"{noun} {name}", f'its fill must be something like Fill("uniform", (0, 1)), not {part.fill!r}'
            elif isinstance(part, Axis) and name.startswith("*"):
                yield f"{noun} {name}", "the star belongs in a tensor's axes only; name it here without one"
            elif isinstance(part, Axis) and not isinstance(part.usual, (tuple, list)):
                yield f"{noun} {name}", f"usual must be a tuple of sizes, not {part.usual!r}"
    if not results:
        yield "results", "an operator has at least one"


def _axis_problems(given: Patterns, returned: Patterns, axes: Mapping[str, Axis]) -> Problems:
    is_group: dict[str, bool] = {}
    for noun, patterns in (("parameter", given), ("result", returned)):
        for name, terms in patterns.items():
            for term, axis in ((each, factor) for each in terms for factor in each.factors):
                part = f"{noun} {name}"
                if axis not in axes:
                    yield part, f"its axis {axis} is not among the axes; {suggest(axis, axes)}"
                elif noun == "parameter" and isinstance(axes[axis], Computed):
                    yield part, f"its axis {axis} is Computed, and only results have such axes"
                elif noun == "result" and axis not in is_group and not isinstance(axes[axis], (Computed, Fixed)):
                    yield part, f"no parameter has its axis {axis}; declare that axis as Computed or Fixed"
                elif is_group.setdefault(axis, term.is_group) != term.is_group:
                    yield part, f"{axis} has a star in one place and none in another"
    for name, kind in axes.items():
        if name not in is_group:
            yield f"axis {name}", "no parameter and no result has it"
        elif isinstance(kind.ranks, str):
            if not is_group.get(kind.ranks) or isinstance(axes[kind.ranks].ranks, str):
                yield f"axis {name}", f"{kind.ranks} is no group with ranks of its own"
        elif not callable(kind.ranks) and not _are_ranks(kind.ranks):
            yield f"axis {name}", f"ranks must be a tuple of numbers from 0 to {MAX_RANK}, not {kind.ranks!r}"


def _are_ranks(ranks: object) -> bool:
    return isinstance(ranks, (tuple, list)) and bool(ranks) and all(is_int(n) and 0 <= n <= MAX_RANK for n in ranks)


def _dtype_problems(
    params: Mapping[str, Param], results: Mapping[str, Output], dtypes: Mapping[str, Dtypes | SameAs]
) -> Problems:
    for position, (variable, declared) in enumerate(dtypes.items()):
        part, names = f"dtype variable {variable}", list(dtypes)
        if isinstance(declared, SameAs) and declared.variable not in names[:position]:
            yield part, f"{declared.variable} is no variable that is declared before it"
        if isinstance(declared, Dtypes) and (isinstance(declared.usual, str) or not declared.usual):
            yield part, 'it takes a tuple of dtypes, such as ("f32", "f16")'
        for dtype in declared.all if isinstance(declared, Dtypes) else filter(None, [declared.or_for_halves]):
            if dtype not in DTYPES:
                yield part, f"{dtype!r} is no dtype of case lines; {suggest(str(dtype), DTYPES)}"
    named = {f"parameter {name}": each.dtype for name, each in params.items() if isinstance(each, Tensor)}
    named |= {f"parameter {name}": each.variable for name, each in params.items() if isinstance(each, DtypeArgument)}
    first = next(iter(dtypes))
    if not any(isinstance(each, Tensor) and each.dtype in (None, first) for each in params.values()):
        yield f"dtype variable {first}", "no tensor has it"
    named |= {f"result {name}": each.dtype for name, each in results.items() if not callable(each.dtype)}
    for part, name in named.items():
        if name is not None and name not in dtypes and name not in DTYPES:
            yield part, f"{name!r} is neither a dtype variable nor a dtype; {suggest(str(name), [*dtypes, *DTYPES])}"


def _parameter_problems(params: Mapping[str, Param], given: Patterns, axes: Mapping[str, Axis]) -> Problems:
    single = {term.factors[0] for terms in given.values() for term in terms if not term.is_group}
    is_optional = False
    for name, param in params.items():
        part = f"parameter {name}"
        if name in RESERVED:
            yield part, "declare has_out=True instead" if name == OUT else "opconform has its own use for this name"
        if is_optional and param.default is REQUIRED:
            yield part, "it has no default, but follows a parameter that has one"
        is_optional = param.default is not REQUIRED
        for value in (*param.choices, *([param.default] if is_optional else [])):
            try:
                param.read(DtypeName(value) if isinstance(param, DtypeArgument) and value in DTYPES else value)
            except TypeError as wanted:
                yield part, f"its default and its choices must each be {wanted}, not {value!r}"
        if isinstance(param, Size) and (len(given[name]) != 1 or given[name][0].is_group):
            yield part, "a Size is that of one axis; use Sizes for several"
        for axis in _axes_pointed_at(param):
            if axis not in single:
                yield part, f"{axis} is no single axis of a parameter"
            elif isinstance(param, Index) and isinstance(axes[axis], Independent):
                yield part, f"it points into {axis}, so that axis cannot be Independent"


def _axes_pointed_at(param: Param) -> list[str]:
    if isinstance(param, Dim):
        return [param.axis]
    if isinstance(param, Index):
        return [param.into]
    return [param.apart] if isinstance(param, Tensors) and param.apart else []


def _result_problems(
    params: Mapping[str, Param],
    results: Mapping[str, Output],
    given: Patterns,
    returned: Patterns,
    axes: Mapping[str, Axis],
) -> Problems:
    for position, (name, result) in enumerate(results.items()):
        part = f"result {name}"
        if position == 0 and (result.when or result.updates):
            yield part, "the first result is always returned"
        if position > 0 and name == OUTPUT:
            yield part, "only the first result may have this name"
        if result.when is not None and result.when not in params:
            yield part, f"when={result.when!r} is no parameter; {suggest(result.when, params)}"
        if result.updates is not None and given.get(result.updates) != returned[name]:
            yield part, f"updates={result.updates!r} is no tensor parameter with the same axes"
        has = {axis for term in returned[name] for axis in term.factors}
        for axis, kind in axes.items():
            if isinstance(kind, Independent) and axis not in has:
                yield part, f"it lacks the axis {axis}, so that axis is not Independent; is it Reduced?"
