"""The family's references."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Shape, tensors_among, with_tensors
from opconform.cases.names import OUTPUT, result_name
from opconform.declaration.promotion import promoted
from opconform.numerics.bounds import undecided
from opconform.numerics.evaluation import Evaluation, Operands, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.blocks import BLOCK, Block, cut
from opconform.operators.indexing.casts import CastReference
from opconform.operators.indexing.copies import Copies
from opconform.operators.indexing.spec import OPERATORS
from opconform.operators.indexing.writes import IndexAddReference, IndexPutReference, ScatterReference, with_wide_index
from opconform.tensors.values import TORCH_DTYPES

_RENORMED = result_name("weight", 1)
#: torch adds this to a row's norm before it divides.
_NORM_GUARD = 1e-7


class EmbeddingReference(Copies):
    def compute(self, args: Arguments) -> Any:
        return super().compute({**args, "sparse": False})

    def check(self, operands: Operands) -> None:
        super().check(operands)
        if operands.args["sparse"] and operands.args["scale_grad_by_freq"] and operands.wrt:
            raise RuntimeError("embedding_backward: scale_grad_by_freq not supported with sparse gradients")

    def unscaled(self, args: Arguments) -> Arguments:
        return {"scale_grad_by_freq": False} if args["scale_grad_by_freq"] else {}

    def bounds(self, run: Evaluation) -> Bounds:
        bounds = super().bounds(run)
        if _RENORMED not in run.results:
            return bounds
        if not run.args["weight"].isfinite().all():
            names = (OUTPUT, _RENORMED)
            return bounds | undecided({name: run.results[name] for name in names}, "a row's norm is not finite")
        error = cache(partial(_renorm_error, run))
        bounds[OUTPUT] = Expected(run.results[OUTPUT], lambda precision: error(precision)[run.args["input"]])
        return bounds | {_RENORMED: Expected(run.results[_RENORMED], error)}

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        if run.args["scale_grad_by_freq"]:
            return undecided(exact, "torch's own second derivative leaves out scale_grad_by_freq")
        return super().second_bounds(run, directions, exact)

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        if operands.args["max_norm"] is not None:
            yield Block()
            return
        for (features,) in cut(shape[-1:], math.prod(shape) + operands.args["weight"].numel(), BLOCK):
            everything = (slice(None),) * (len(shape) - 1)
            yield Block({"weight": (slice(None), features)}, {OUTPUT: (*everything, features)})


def _renorm_error(run: Evaluation, precision: Precision) -> Tensor:
    """Of the weight. A row that is not looked up, or is clearly short enough, must stay as it is."""
    weight, power, limit = run.args["weight"], run.args["norm_type"], run.args["max_norm"]
    norms = torch.linalg.vector_norm(weight, power, 1, keepdim=True)
    one = torch.ones_like(norms)
    # The powers and their sum; the root, whose exponent is rounded too; and the division and the product.
    relative = (precision.sum_error(weight.shape[1], one, one) + 16 * precision.unit) / min(abs(power) or 1, 1)
    relative += precision.unit * (20 + norms.log().abs().nan_to_num(0, 0, 0))
    relative += 2 * precision.half_unit  # torch's kernels hold the norm or the scale in the weight's dtype
    is_used = torch.zeros_like(norms, dtype=torch.bool).index_fill_(0, run.args["input"].flatten().long(), True)
    is_near = (norms - limit).abs() <= relative * norms
    scale = (limit / (norms + _NORM_GUARD)).abs()
    relative += is_near * _NORM_GUARD / (norms + _NORM_GUARD) + (precision.half_tiny / scale).nan_to_num(0, 0, 0)
    error = relative * run.results[_RENORMED].abs() + precision.tiny
    error = precision.unless_overflow(error, norms ** (power if math.isfinite(power) else 1))
    return error.where(is_used & (is_near | (norms > limit)), 0)


class GatherReference(Copies):
    def compute(self, args: Arguments) -> Any:
        return super().compute({**with_wide_index(args), "sparse_grad": False})


class PromotedCopy(Copies):
    """Its tensors of values are cast to one dtype first."""

    @property
    def _promoted(self) -> list[str]:
        return [name for name, param in self.operator.tensor_params.items() if param.differentiable]

    def _dtype(self, args: Arguments) -> torch.dtype:
        return TORCH_DTYPES[promoted(*self._promoted)(args)]

    def settled(self, args: Arguments) -> Arguments:
        """Integers must become floats before they are widened. A float is rounded just as well afterwards."""
        if not (dtype := self._dtype(args)).is_floating_point:
            return args
        tensors = tensors_among({name: args[name] for name in self._promoted}, Tensor)
        whole = {name: each.to(dtype) for name, each in tensors.items() if not each.is_floating_point()}
        return with_tensors(args, whole) if whole else args

    def output_dtype(self, run: Evaluation) -> torch.dtype:
        return self._dtype(run.real)


class TileReference(Copies):
    def half_roundings(self, run: Evaluation, name: str) -> int:
        """Autograd sums over each new leading dimension with a kernel of its own, and then over all the others."""
        dims, rank = run.args["dims"], run.args["input"].dim()
        new = max(len(dims) - rank, 0)
        return max(sum(count > 1 for count in dims[:new]) + (math.prod(dims[new:]) > 1) - 1, 0)


class TriangleReference(Copies):
    def compute(self, args: Arguments) -> Any:
        """A diagonal near the ends of int64 would overflow in the CPU's kernel."""
        diagonal, limit = args["diagonal"], max(args["input"].shape, default=0)
        if -(2**63) <= diagonal < 2**63:
            diagonal = max(min(diagonal, limit), -limit)
        return super().compute({**args, "diagonal": diagonal})

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        for region in cut(shape[:-1], 2 * math.prod(shape), BLOCK):
            diagonal = min(operands.args["diagonal"] + region[-1].start, shape[-1])
            yield Block({"input": region}, {OUTPUT: region}, partial(dict, diagonal=diagonal))


_KINDS: dict[str, type[Copies]] = {
    "embedding": EmbeddingReference,
    "gather": GatherReference,
    "index_put": IndexPutReference,
    "index_add": IndexAddReference,
    "tile": TileReference,
    "copy_": CastReference,
    **dict.fromkeys(("scatter", "scatter_add"), ScatterReference),
    **dict.fromkeys(("cat", "stack", "where"), PromotedCopy),
    **dict.fromkeys(("tril", "triu"), TriangleReference),
}
REFERENCES = [_KINDS.get(operator.name, Copies)(operator) for operator in OPERATORS]
