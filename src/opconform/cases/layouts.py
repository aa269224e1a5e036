"""A layout's text and its parts. The text is what follows a tensor's shape, such as `permuted(0,2,1).offset`."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

OFFSET, PERMUTED = "offset", "permuted"


class Layout(NamedTuple):
    #: The name that decides the strides: one of `LAYOUTS`, an NPU format, "strides" or "permuted".
    name: str = "contiguous"
    #: For "permuted", the dimensions from the outermost in memory to the innermost.
    order: tuple[int, ...] = ()
    #: Whether the tensor starts a few elements into its storage.
    offset: bool = False

    def __str__(self) -> str:
        text = f"{PERMUTED}({','.join(map(str, self.order))})" if self.name == PERMUTED else self.name
        if not self.offset:
            return text
        return OFFSET if self.name == "contiguous" else f"{text}.{OFFSET}"

    @property
    def names(self) -> tuple[str, ...]:
        """The words by which filters and expectations know it."""
        if not self.offset:
            return (self.name,)
        return (OFFSET,) if self.name == "contiguous" else (self.name, OFFSET, f"{self.name}.{OFFSET}")


@lru_cache(maxsize=1024)
def layout_of(text: str) -> Layout:
    if text == OFFSET:
        return Layout(offset=True)
    first, _, offset = text.partition(".")
    name, _, order = first.removesuffix(")").partition("(")
    return Layout(name, tuple(int(axis) for axis in order.split(",") if axis), bool(offset))
