"""An operator's declaration, and what follows from it for one call."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opconform.cases.model import Arguments, Call, Fill, ResultSpec, Shape, literal
from opconform.cases.names import OUT, OUTPUT, parameter_of, result_name
from opconform.cases.vocabulary import DTYPES, FLOATS, FP8
from opconform.declaration import readers
from opconform.declaration.axes import Axis, Computed, Independent, Reduced, Windowed
from opconform.declaration.binding import Binder, Binding, Dimensions, Slot, reshaped, spelled_out
from opconform.declaration.consistency import Patterns, checked_patterns
from opconform.declaration.dtypes import Dtypes, SameAs
from opconform.declaration.params import REQUIRED, DtypeArgument, Index, Output, Param, Size, Sizes, Tensor, Tensors
from opconform.errors import CaseError, UsageError, suggest

SUM_DATA = ("signed", "whole", "positive", "negative", "offset", "large", "small", "special")
COPY_DATA = ("signed", "large", "small", "special")
#: torch's name for the flag that makes a function work in place.
INPLACE = "inplace"


class Operator:
    """Everything that is known of an operator without torch. Its reference and bound are in its family's `bounds.py`.

    - `params` are in the order of the torch function's, and `results` in the order in which it returns them.
    - `axes` gives the kind of each axis that a pattern names. Their order is the one in which findings list them.
    - `dtypes` holds the dtype variables. The first is the dtype by which a case is counted.
    - `data` names the kinds of data that suites give the first tensor.
    - `torch` is the dotted name of the function that torch devices run, by default in `torch.nn.functional`.
    - `kin` is shared by operators that differ only in rank or in name, and so often share a fault.
    - `has_out` says that the function takes `out=`. A parameter `inplace`, or a name that ends in an underscore, makes
      it write its first tensor, as in torch. `has_in_place` gives a built-in operator such a twin, which shares
      its bound, its space and its faults.
    """

    #: Set by the registry, from the folder that the declaration is in.
    family = "custom"
    #: False for a user's operator that has only a reference, and so no suite.
    is_declared = True
    #: For a twin that works in place, the operator that returns a new tensor.
    original: Operator | None = None
    #: Whether its kernels know their parameters by name and have their defaults.
    takes_keywords = True

    def __init__(
        self,
        name: str,
        *,
        params: Mapping[str, Param],
        results: Mapping[str, Output],
        axes: Mapping[str, Axis],
        dtypes: Mapping[str, Sequence[str] | Dtypes | SameAs] | None = None,
        data: Sequence[str] = SUM_DATA,
        torch: str | None = None,
        kin: str | None = None,
        has_out: bool = False,
        has_in_place: bool = False,
        has_second_derivative: bool = True,
    ) -> None:
        for part, given in (("params", params), ("results", results), ("axes", axes), ("dtypes", dtypes or {})):
            if not isinstance(given, Mapping):
                raise UsageError(f"{name}: {part} must be a dict that gives each a name, not a {type(given).__name__}")
        self.name, self.kin = name, kin or re.sub(r"[123]d$|_$", "", name)
        self.params, self.axes, self.data = dict(params), dict(axes), tuple(data)
        self.dtypes = {
            variable: each if isinstance(each, (Dtypes, SameAs)) else Dtypes(each)
            for variable, each in (dtypes or {"T": FLOATS}).items()
        }
        self.torch, self.has_out, self.has_second_derivative = torch, has_out, has_second_derivative
        self.has_in_place = has_in_place
        patterns: Patterns = {}
        result_patterns: Patterns = {OUTPUT: ()}
        if self.is_declared:
            patterns, result_patterns = checked_patterns(name, self.params, results, self.axes, self.dtypes, self.data)
        self.results = {result_name(each, position): results[each] for position, each in enumerate(results)}
        self.patterns, self._result_patterns = patterns, dict(zip(self.results, result_patterns.values()))
        self._dimensions_by_ranks: dict[tuple[tuple[str, int], ...], dict[str, Dimensions]] = {}
        self.binder = Binder(self.params, patterns, self.axes)
        self._computed = {axis: kind for axis, kind in self.axes.items() if isinstance(kind, Computed)}
        self.tensor_params = {each: param for each, param in self.params.items() if isinstance(param, Tensor)}
        self.main_variable = next(iter(self.dtypes))

    def renamed(self, name: str) -> Operator:
        twin = copy.copy(self)
        twin.name = name
        return twin

    def in_place(self) -> Operator:
        """The twin that writes its first tensor, such as `add_` for `add`. torch has those as methods."""
        twin = self.renamed(f"{self.name}_")
        twin.torch, twin.has_out, twin.has_in_place, twin.original = f"torch.Tensor.{twin.name}", False, False, self
        return twin

    def torch_name(self, args: Arguments) -> str:
        """The dotted name of what torch runs for a call."""
        return self.torch or f"torch.nn.functional.{self.name}"

    def equivalent(self, args: Arguments) -> tuple[str, Arguments] | None:
        """The same call under another operator's name, for a backend that has only that one."""
        return None

    # Arguments

    def bind(self, positional: Sequence[Any], keywords: Arguments) -> Arguments:
        """Every parameter's value, in order, as Python would bind them. The values are not checked."""
        names = list(self.params)
        if not positional and list(keywords) == names:  # they were bound before
            return dict(keywords)
        if len(positional) > len(names):
            raise CaseError(f"{self.name} takes at most {len(names)} arguments: {', '.join(names)}")
        given = dict(zip(names, positional))
        for name, value in keywords.items():
            if name not in self.params and not (name == OUT and self.has_out):
                advice = "it returns a new tensor" if name in (OUT, INPLACE) else suggest(name, names)
                raise CaseError(f"{self.name} has no parameter {name!r}; {advice}")
            if name in given:
                raise CaseError(f"{self.name} got {name} twice")
            given[name] = value
        for name, param in self.params.items():
            if param.default is REQUIRED and name not in given:
                raise CaseError(f"{self.name} needs {name}; its parameters are {', '.join(names)}")
        args = {name: given.get(name, param.default) for name, param in self.params.items()}
        return args if given.get(OUT) is None else {**args, OUT: given[OUT]}

    def canonical(self, args: Arguments) -> Arguments:
        """Bound arguments, checked, each in its one spelling."""
        checked = {}
        for name, value in args.items():
            param = self.params.get(name, _OUT)
            try:
                checked[name] = value if value is param.default else param.read(value)
            except TypeError as wanted:
                raise CaseError(f"{self.name}: {name} must be {wanted}, not {literal(value)}") from None
        self.drop_redundant(checked)
        for name, param in self.tensor_params.items():
            if isinstance(param, Index) and checked[name] is not None and checked[name].fill is None:
                checked[name] = self._with_valid_indices(checked, name, param.into)
        return checked

    def _with_valid_indices(self, args: Arguments, name: str, axis: str) -> Any:
        binding = self.binder.bind(args)
        if binding is None:
            return args[name]
        last = min(max(binding.sizes[axis, 0] - 1, 0), DTYPES[args[name].dtype].highest)
        return readers.tensor(replace(args[name], fill=Fill("ints", (0, last))))

    def plain_fill(self, tensor: str, args: Arguments) -> Fill | None:
        """For a tensor whose values must stay within a domain, the fill that covers it."""
        param = self.tensor_params.get(parameter_of(tensor))
        if isinstance(param, Index):
            return self._with_valid_indices(args | {tensor: replace(args[tensor], fill=None)}, tensor, param.into).fill
        return param.fill if param else None

    def recorded_fill(self, tensor: str, fill: Fill | None, args: Arguments) -> Fill | None:
        """What capture writes for a tensor whose values were seen to span `fill`."""
        return fill

    def drop_redundant(self, args: Arguments) -> None:
        """Reset arguments that only spell out what their default means."""

    def stated_defaults(self, args: Arguments) -> Sequence[str]:
        """The parameters that a call must pass even at their defaults, since torch picks an overload by them."""
        return ()

    def default_of(self, name: str) -> Any:
        """REQUIRED if it has none."""
        return self.params.get(name, _OUT).default

    def is_sizing(self, name: str) -> bool:
        """Whether a parameter only repeats the sizes of axes."""
        return isinstance(self.params.get(name), (Size, Sizes))

    def differentiable(self, tensors: Mapping[str, Any], results: Mapping[str, ResultSpec]) -> tuple[str, ...]:
        """The tensors that `grad` differentiates by."""
        only_written = {each.written_to for each in results.values() if not each.returned}
        return tuple(
            name
            for name, tensor in tensors.items()
            if DTYPES[tensor.dtype].has_gradient
            and name not in only_written
            and getattr(self.params.get(parameter_of(name)), "differentiable", True)
        )

    # Dtypes

    def variable_of(self, tensor: str) -> str:
        """A tensor's dtype variable, or the dtype itself if it is fixed."""
        param = self.tensor_params.get(parameter_of(tensor))
        return (param and param.dtype) or self.main_variable

    def dtype_of(self, variable: str, args: Arguments) -> str:
        """What a variable stands for in a call."""
        if variable in DTYPES:
            return variable
        for name, param in self.params.items():
            if (value := args[name]) is None:
                continue
            if isinstance(param, Tensor) and (param.dtype or self.main_variable) == variable:
                return value[0].dtype if isinstance(param, Tensors) else value.dtype
            if isinstance(param, DtypeArgument) and param.variable == variable:
                return value.name
        declared = self.dtypes[variable]
        return self.dtype_of(declared.variable, args) if isinstance(declared, SameAs) else declared.usual[0]

    def main_dtype(self, args: Arguments) -> Any:
        """The dtype by which a call is counted. For real tensors it is torch's, and otherwise a name."""
        return self.dtype_of(self.main_variable, args)

    def dtypes_of(self, variable: str) -> Dtypes:
        if variable in DTYPES:
            return Dtypes((variable,))
        declared = self.dtypes[variable]
        return self.dtypes_of(declared.variable) if isinstance(declared, SameAs) else declared

    def check_dtypes(self, tensors: Mapping[str, Any]) -> None:
        """Refuses bool and fp8 where they are not declared. Of other dtypes the CPU is the judge."""
        for name, tensor in tensors.items():
            if tensor.dtype in _ONLY_IF_DECLARED and tensor.dtype not in self.dtypes_of(self.variable_of(name)).all:
                known = ", ".join(self.dtypes_of(self.variable_of(name)).all)
                raise CaseError(f"{self.name}: {name} cannot be {tensor.dtype}; it takes {known}")

    def optional_dtypes(self, call: Call) -> str | None:
        """In words, the call's dtypes if a kernel may refuse them."""
        for name, tensor in call.tensors.items():
            declared = self.dtypes.get(self.variable_of(name))
            if isinstance(declared, Dtypes) and tensor.dtype in declared.optional:
                return tensor.dtype
            if isinstance(declared, SameAs) and tensor.dtype != (leader := self.dtype_of(declared.variable, call.args)):
                return f"{tensor.dtype} {name} beside {leader}"
        return None

    # Results

    def result_specs(self, args: Arguments) -> dict[str, ResultSpec]:
        """For canonical arguments."""
        shapes, specs = self.result_shapes(args), {}
        for name, result in self.results.items():
            if _exists(result, args):
                dtype = result.dtype or self.main_variable
                dtype = dtype(args) if callable(dtype) else self.dtype_of(dtype, args)
                if name == OUTPUT and self.original is not None:
                    dtype = args[next(iter(self.params))].dtype
                returned = result.updates is None
                differentiable = result.differentiable and returned and DTYPES[dtype].has_gradient
                target = self.destination(args) if name == OUTPUT else result.updates
                specs[name] = ResultSpec(dtype, shapes[name] if shapes else None, differentiable, target, returned)
        return specs

    def destination(self, args: Arguments) -> str | None:
        """The argument that the first result goes into, for `out=` and for a call in place."""
        if self.has_out and args.get(OUT) is not None:
            return OUT
        return next(iter(self.params)) if self.name.endswith("_") or args.get(INPLACE) is True else None

    def updated(self, args: Arguments) -> dict[str, str]:
        """The results that the kernel only writes, each with the argument that it goes into."""
        return {name: each.updates for name, each in self.results.items() if each.updates and _exists(each, args)}

    def returned_names(self, args: Arguments, count: int) -> list[str]:
        """The names of the results that the kernel returns, in order. The reference returned `count`."""
        return [name for name, each in self.results.items() if not each.updates and _exists(each, args)]

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        """None where the arguments do not fit together. `args` may hold real tensors."""
        binding = self.binder.bind(args)
        if binding is None:
            return None
        sizes, ranks = binding.sizes, binding.arrangement.ranks
        if self._computed:
            axes, ranks = binding.axes(), dict(ranks)
            for name, axis in self._computed.items():
                computed = axis.sizes(args, axes)
                computed = (computed,) if isinstance(computed, int) else computed
                if computed is None or min(computed, default=0) < 0:
                    return None
                ranks[name] = len(computed)
                sizes.update({(name, place): size for place, size in enumerate(computed)})
        return {
            name: tuple([binding.size(slots) for slots in dimensions])
            for name, dimensions in self._dimensions_at(ranks).items()
        }

    def _dimensions_at(self, ranks: dict[str, int]) -> dict[str, Dimensions]:
        if (key := tuple(ranks.items())) not in self._dimensions_by_ranks:
            self._dimensions_by_ranks[key] = {
                name: spelled_out(terms, ranks) for name, terms in self._result_patterns.items()
            }
        return self._dimensions_by_ranks[key]

    def output_shape(self, args: Arguments) -> Shape | None:
        shapes = self.result_shapes(args)
        return shapes[OUTPUT] if shapes else None

    def result_dimensions(self, args: Arguments, binding: Binding) -> dict[str, Dimensions]:
        """The axes of each result, for arguments that fit together."""
        ranks = dict(binding.arrangement.ranks)
        for name, axis in self._computed.items():
            computed = axis.sizes(args, binding.axes())
            ranks[name] = len(computed) if isinstance(computed, (tuple, list)) else 1
        return self._dimensions_at(ranks)

    # Sizes

    def extent_names(self, args: Arguments, binding: Binding) -> dict[Slot, str]:
        return self.binder.labels(binding)

    def extents(self, args: Arguments) -> dict[str, int]:
        """The sizes that the shrinker may change, by name."""
        binding = self.binder.bind(args)
        if binding is None:
            return {}
        return {label: binding.sizes[slot] for slot, label in self.extent_names(args, binding).items()}

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        """`args` with these values for its extents."""
        old = self.binder.bind(args)
        if old is None:
            return args
        changes = {slot: extents[label] for slot, label in self.extent_names(args, old).items()}
        return self.binder.resized(args, old, Binding(old.arrangement, old.sizes | changes))

    def with_lower_ranks(self, args: Arguments) -> Iterator[Arguments]:
        """`args` without one dimension of size 1, for each that a group can do without. An image keeps its rank."""
        binding = self.binder.bind(args)
        if binding is None or self.slots_of(binding, Windowed):
            return
        for slot, size in sorted(binding.sizes.items()):
            ranks, rank = self.axes[slot[0]].ranks, binding.arrangement.ranks.get(slot[0], 0)
            if size == 1 and rank > 1 and isinstance(ranks, (tuple, list)) and rank - 1 in ranks:
                yield self.binder.without(args, binding, slot)

    def with_fitting_out(self, args: Arguments) -> Arguments:
        """`args` with an `out` that has the result's shape and dtype again, after other arguments changed."""
        if not self.has_out or args.get(OUT) is None:
            return args
        output = self.result_specs(self.canonical(args))[OUTPUT]
        out = args[OUT] if output.shape is None else reshaped(args[OUT], output.shape)
        return {**args, OUT: replace(out, dtype=output.dtype)}

    def slots_of(self, binding: Binding, kind: type[Axis]) -> list[Slot]:
        """In the declared order."""
        names = [name for name, axis in self.axes.items() if isinstance(axis, kind)]
        return [slot for name in names for slot in sorted(binding.sizes) if slot[0] == name]

    def _count(self, args: Arguments, kind: type[Axis]) -> int:
        binding = self.binder.bind(args)
        return 1 if binding is None else binding.size(self.slots_of(binding, kind))

    # Cost. These are only asked where the arguments fit together.

    def terms(self, args: Arguments) -> int:
        """About how many products go into each output, beyond what its share of the inputs' elements suggests."""
        reduced = {name for name, axis in self.axes.items() if isinstance(axis, Reduced)}
        kept = {name for term in self._result_patterns[OUTPUT] for name in term.factors}
        return self._count(args, Reduced) if reduced - kept else 1

    def pieces(self, call: Call) -> int:
        """The most blocks that the reference can be cut into."""
        return self._count(call.args, Independent)

    def scratch(self, args: Arguments) -> float:
        """Extra numbers that the reference holds for each output."""
        return 0


def _exists(result: Output, args: Arguments) -> bool:
    conditions = [args[name] for name in (result.when, result.updates) if name]
    return all(each is not None and each is not False for each in conditions)


_OUT = Param(readers.tensor, None)
_ONLY_IF_DECLARED = frozenset({"bool", *FP8})
