"""Attention in float64, for some heads and query rows at a time, so that memory grows only linearly with length."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Shape
from opconform.cases.names import OUTPUT
from opconform.lazy import lazy
from opconform.operators.attention.spec import KEY, MASK, QUERY, VALUE, scale_of
from opconform.operators.blocks import Region, cut

#: Scores in a tile. Its bound holds about twenty tensors of that size.
TILE = 2**16
#: With fewer rows a tile would spend its time on reading the keys.
_LEAST_ROWS = 16


class Tiling:
    """A call whose tensors all have the output's rank, and at least one axis of heads."""

    def __init__(self, args: Arguments, gradient: Tensor | None, shape: Shape, *, skips_keys: bool) -> None:
        self.skips_keys = skips_keys and args["is_causal"]
        self.shape = shape if len(shape) > 2 else (1, *shape)
        self.scale, self.is_causal = scale_of(args), args["is_causal"]
        given = {name: args[name] for name in (QUERY, KEY, VALUE, MASK)} | {OUTPUT: gradient}
        #: The incoming gradient goes by the name of the output.
        self.tensors = {name: self._raised(each) for name, each in given.items() if each is not None}
        self.keys = args[KEY].shape[-2]

    def _raised(self, tensor: Tensor) -> Tensor:
        return tensor.detach()[(None,) * (len(self.shape) - tensor.dim())]

    def shape_of(self, name: str) -> Shape:
        return self.shape if name == OUTPUT else tuple(self.tensors[name].shape)

    def sharing(self, name: str) -> int:
        """How many heads add to each element of this tensor's gradient."""
        return math.prod(self.shape[:-2]) // math.prod(self.shape_of(name)[:-2])

    @lazy
    def _regions(self) -> list[Region]:
        *outer, queries, value_size = self.shape
        width = self.tensors[KEY].shape[-1] + value_size
        step = min(max(TILE // (self.keys + width), _LEAST_ROWS), queries)
        per_head = step * self.keys + (step + self.keys) * width // 4
        return [
            (*heads, slice(start, min(start + step, queries)))
            for heads in cut(outer, math.prod(outer) * per_head, TILE)
            for start in range(0, queries, step)
        ]

    @lazy
    def _only(self) -> ScoreTile:
        return ScoreTile(self, self._regions[0])

    def __iter__(self) -> Iterator[ScoreTile]:
        """A small call keeps its one tile, for the bounds to use again."""
        return iter([self._only]) if len(self._regions) == 1 else (ScoreTile(self, each) for each in self._regions)


class ScoreTile:
    """The steps of both passes. Its keys may end where the last of its rows stops seeing them."""

    def __init__(self, tiling: Tiling, region: Region) -> None:
        self.tiling, self.region, self.scale = tiling, region, tiling.scale
        self.keys = slice(0, min(tiling.keys, region[-1].stop) if tiling.skips_keys else tiling.keys)
        self.outer = tuple(part.stop - part.start for part in region[:-1])
        self.query, self.key, self.value = self.part(QUERY), self.part(KEY), self.part(VALUE)

    def _place(self, name: str) -> tuple[Region, Tensor | None]:
        """Its region of a tensor and, where query heads share heads in groups, the head for each of its own."""
        shape, rows, whole = self.tiling.shape_of(name), self.region[-1], slice(None)
        last = {KEY: (self.keys, whole), VALUE: (self.keys, whole), MASK: (rows, self.keys)}.get(name, (rows, whole))
        region = [whole if size == 1 else part for size, part in zip(shape, (*self.region[:-1], *last))]
        if shape[-3] in (1, self.tiling.shape[-3]):
            return tuple(region), None
        heads, region[-3] = region[-3], whole
        return tuple(region), torch.arange(heads.start, heads.stop) // (self.tiling.shape[-3] // shape[-3])

    def part(self, name: str, tensor: Tensor | None = None) -> Tensor:
        """Its part of an argument, or of another tensor of that shape."""
        region, heads = self._place(name)
        part = (self.tiling.tensors[name] if tensor is None else tensor)[region]
        part = part if heads is None else part.index_select(-3, heads)
        return part.to(torch.float64, memory_format=torch.contiguous_format) if part.is_floating_point() else part

    def add(self, name: str, total: Tensor, term: Tensor) -> None:
        """Adds to a tensor that has the shape of the output, or of the argument `name`."""
        region, heads = self._place(name)
        target = total[region]
        if heads is None:
            target += term.sum_to_size(target.shape)
        else:
            target.index_add_(-3, heads, term.sum_to_size(*target.shape[:-3], len(heads), *target.shape[-2:]))

    @lazy
    def products(self) -> Tensor:
        """Before they are scaled."""
        return self.query.expand(*self.outer, -1, -1) @ self.key.mT

    @lazy
    def scores(self) -> Tensor:
        scores = self.products * self.scale
        if self.tiling.is_causal:
            rows = torch.arange(self.region[-1].start, self.region[-1].stop)
            return scores.masked_fill_(torch.arange(self.keys.stop) > rows[:, None], -math.inf)
        if MASK not in self.tiling.tensors:
            return scores
        mask = self.part(MASK)
        return scores.add_(mask) if mask.is_floating_point() else scores.masked_fill_(~mask, -math.inf)

    @lazy
    def top(self) -> Tensor:
        """Each row's largest score, or 0 if it sees no key."""
        return self.scores.amax(-1, keepdim=True).nan_to_num_(math.nan, math.inf, 0)

    @lazy
    def probabilities(self) -> Tensor:
        """A row that sees no key has zeros."""
        weights = (self.scores - self.top).exp_()
        return weights.div_(weights.sum(-1, keepdim=True).clamp_(min=1))

    @lazy
    def output(self) -> Tensor:
        return self.probabilities @ self.value

    @lazy
    def gradient(self) -> Tensor:
        return self.part(OUTPUT)

    @lazy
    def probability_gradient(self) -> Tensor:
        return self.gradient @ self.value.mT

    @lazy
    def row_mean(self) -> Tensor:
        """Of the probabilities' gradient, weighted by them. It is also the incoming gradient times the output."""
        return (self.probabilities * self.probability_gradient).sum(-1, keepdim=True)

    @lazy
    def score_gradient(self) -> Tensor:
        return (self.probability_gradient - self.row_mean).mul_(self.probabilities)

    def term(self, name: str) -> Tensor:
        """What it adds to the output, or to the gradient of an argument."""
        if name == QUERY:
            return (self.score_gradient @ self.key).mul_(self.scale)
        if name == KEY:
            return (self.score_gradient.mT @ self.query).mul_(self.scale)
        if name == VALUE:
            return self.probabilities.mT @ self.gradient
        return self.score_gradient if name == MASK else self.output
