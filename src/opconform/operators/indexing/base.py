"""What the family's declarations share: indices that stay in range, and calls that named axes cannot describe."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opconform.cases.model import Arguments, Call, Fill, Shape, TensorSpec, tensors_among, with_tensors
from opconform.cases.names import OUT, OUTPUT
from opconform.cases.vocabulary import DTYPES
from opconform.declaration.binding import reshaped
from opconform.declaration.dtypes import Dtypes
from opconform.declaration.promotion import Promoting


class Moving(Promoting):
    """An operator that moves elements about. It may take calls whose tensors do not have the declared axes."""

    #: Whether an index may count from the end.
    wraps = False

    def reaches(self, args: Arguments) -> dict[str, int]:
        """For each tensor of indices, the size of the dimension that it points into."""
        return {}

    def irregular_shape(self, args: Arguments) -> Shape | None:
        """The output's, for a call that torch takes although it does not fit the declared axes."""
        return None

    def canonical(self, args: Arguments) -> Arguments:
        args = super().canonical(args)
        unfilled = [name for name, tensor in tensors_among(args).items() if tensor.fill is None]
        return self._filled(args, {name: self.plain_fill(name, args) for name in unfilled})

    def _filled(self, args: Arguments, fills: dict[str, Fill | None]) -> Arguments:
        tensors = tensors_among(args)
        changes = {name: replace(tensors[name], fill=fill) for name, fill in fills.items() if fill}
        return super().canonical(with_tensors(args, changes)) if changes else args

    def _with_valid_indices(self, args: Arguments, name: str, axis: str) -> Any:
        return args[name]  # `canonical` does that, for irregular calls too

    def plain_fill(self, tensor: str, args: Arguments) -> Fill | None:
        if (size := self.reaches(args).get(tensor)) is None:
            return None
        return Fill("ints", (0, int(min(max(size - 1, 0), DTYPES[tensors_among(args)[tensor].dtype].highest))))

    def _clamped(self, fill: Fill, size: int) -> Fill:
        least = -size if self.wraps else 0
        return Fill(fill.kind, tuple(max(min(each, size - 1), least) for each in fill.args))

    def _listed_indices(self, args: Arguments) -> list[tuple[str, Fill, int]]:
        """The tensors of indices whose range their line states, each with its fill and its reach."""
        tensors = tensors_among(args)
        return [
            (name, fill, size)
            for name, size in (self.reaches(args) if tensors else {}).items()
            if tensors[name].numel and (fill := tensors[name].fill) and fill.kind in ("ints", "values")
        ]

    def is_in_range(self, args: Arguments) -> bool:
        return all(size and self._clamped(fill, size) == fill for _, fill, size in self._listed_indices(args))

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        """A call that may point out of range has none, so the CPU sees the whole of it before any kernel does."""
        if not self.is_in_range(args):
            return None
        if (shapes := super().result_shapes(args)) is not None:
            return shapes
        return None if (shape := self.irregular_shape(args)) is None else {OUTPUT: shape}

    def optional_dtypes(self, call: Call) -> str | None:
        """Promotion is part of these operators, so a mixture of dtypes is no excuse."""
        for name, tensor in call.tensors.items():
            declared: Dtypes = self.dtypes_of(self.variable_of(name))
            if tensor.dtype in declared.optional:
                return f"{tensor.dtype} {name}"
        return None

    def _tied_sizes(self, args: Arguments) -> dict[int, str]:
        """In an irregular call, dimensions of one size change together, and go by the name of the first."""
        labels: dict[int, str] = {}
        for name, tensor in tensors_among(args).items():
            for dimension, size in enumerate(tensor.shape):
                if size > 1:
                    labels.setdefault(size, f"dimension {dimension} of {name}")
        return labels

    def extents(self, args: Arguments) -> dict[str, int]:
        if self.binder.bind(args) is None:
            return {label: size for size, label in self._tied_sizes(args).items()}
        return super().extents(args)

    def resized(self, args: Arguments, extents: Any) -> Arguments:
        tensors = tensors_among(args)
        if self.binder.bind(args) is None:
            sizes = {size: extents[label] for size, label in self._tied_sizes(args).items()}
            changes: dict[str, TensorSpec] = {
                name: reshaped(tensor, tuple(sizes.get(size, size) for size in tensor.shape))
                for name, tensor in tensors.items()
                if name != OUT
            }
            args = with_tensors(args, changes)
        else:
            args = super().resized(args, extents)
        return self._filled(args, {name: self._clamped(fill, size) for name, fill, size in self._listed_indices(args)})

    def terms(self, args: Arguments) -> int:
        return 1


def position(dim: int, rank: int) -> int | None:
    """`dim` counted from the front, or None if it is out of range. As in torch, a 0-d tensor has one dimension."""
    rank = max(rank, 1)
    return dim % rank if -rank <= dim < rank else None


def broadcast(*shapes: Shape) -> Shape | None:
    rank = max(map(len, shapes), default=0)
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes))]
    return None if any(len(sizes) > 1 for sizes in columns) else tuple(max(sizes, default=1) for sizes in columns)
