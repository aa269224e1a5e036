"""The reference of attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opconform.cases.model import Arguments, Shape
from opconform.cases.names import OUTPUT
from opconform.numerics.bounds import exactly
from opconform.numerics.evaluation import Operands
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import FP8, Precision
from opconform.operators.attention.errors import errors
from opconform.operators.attention.non_finite import Taint, flaws
from opconform.operators.attention.spec import ATTENTION, KEY, MASK, QUERY, VALUE, Attention
from opconform.operators.attention.tiles import Tiling
from opconform.operators.blocks import BLOCK, Block, Region, cut
from opconform.operators.reference import Reference


class AttentionReference(Reference):
    operator: Attention
    uses_matmul = True
    is_linear = False

    def check(self, operands: Operands) -> None:
        args = operands.args
        dtype, mask = args[QUERY].dtype, args[MASK]
        fits = dtype.is_floating_point and dtype not in FP8 and args[KEY].dtype == args[VALUE].dtype == dtype
        fits = fits and (mask is None or mask.dtype in (dtype, torch.bool, torch.float32))
        if not fits or self.operator.output_shape(args) is None:
            if all(each.numel() for each in operands.tensors.values()):
                with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):  # the fused kernel checks less, and reads past ends
                    F.scaled_dot_product_attention(**args)
            raise RuntimeError("the shapes or the dtypes of the query, the key, the value and the mask do not fit")
        if mask is not None and mask.dim() < 2:  # torch refuses it wherever it considers a fused kernel
            with torch.no_grad():
                F.scaled_dot_product_attention(**args)

    def compute(self, args: Arguments) -> Tensor:
        """torch's plain formula, which holds all scores at once. The self-test's kernels start from it."""
        self.check(Operands(args))
        mask = args[MASK]
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=args[QUERY].dtype).masked_fill_(~mask, -math.inf)
        is_grouped = args["enable_gqa"] and args[KEY].shape[-3] > 0
        return torch._scaled_dot_product_attention_math(**args | {MASK: mask, "enable_gqa": is_grouped})[0]

    def expect(self, operands: Operands) -> Bounds:
        self.check(operands)
        shapes = {OUTPUT: self.operator.output_shape(operands.args) or ()}
        shapes |= {name: operands.tensors[name].shape for name in operands.wrt}
        if 0 in shapes[OUTPUT] or operands.args[KEY].shape[-2] == 0:
            return exactly({name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()})
        given = operands.tensors | operands.incoming
        floats = {} if operands.finite else {name: each for name, each in given.items() if each.is_floating_point()}
        flawed = {name: each for name, each in floats.items() if flaws(name, each).any()}
        given |= {name: each.masked_fill(flaws(name, each), 0) for name, each in flawed.items()}
        tiling = Tiling(operands.args | given, given.get(OUTPUT), shapes[OUTPUT], skips_keys=not flawed)
        exact = {name: torch.zeros(tiling.shape_of(name), dtype=torch.float64) for name in shapes}
        for tile in tiling:
            for name, total in exact.items():
                tile.add(name, total, tile.term(name))

        @cache
        def all_errors(precision: Precision) -> dict[str, Tensor]:
            signs = (each for name, each in given.items() if name in (VALUE, OUTPUT))
            scattered = operands.spread and precision.half is not None and all(map(_is_centred, signs))
            return errors(tiling, exact, precision, scattered=scattered)

        def error(name: str, precision: Precision) -> Tensor:
            return all_errors(precision)[name].view(shapes[name])

        bounds = {name: Expected(exact[name].view(shape), partial(error, name)) for name, shape in shapes.items()}
        if not flawed:
            return bounds
        taint = Taint(tiling, flawed, tuple(shapes))
        return {name: taint.expected(name, each) for name, each in bounds.items()}

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        """Whole heads. Within a block, `Tiling` goes over the query rows."""
        parts = self.operator.separate_axes(operands.args, operands.wrt)
        elements = math.prod(shape) + max(tensor.numel() for tensor in operands.tensors.values())

        def region(sizes: Shape, tile: Region) -> Region:
            cuts = [slice(None)] * len(sizes)
            for (axis, count), part in zip(parts.items(), tile):
                if -axis <= len(sizes) and sizes[axis] > 1:
                    cuts[axis] = slice(part.start * sizes[axis] // count, part.stop * sizes[axis] // count)
            return tuple(cuts)

        for tile in cut(list(parts.values()), elements, BLOCK):
            inputs = {name: region(each.shape, tile) for name, each in operands.tensors.items()}
            yield Block(inputs, {OUTPUT: region(shape, tile)})


def _is_centred(tensor: Tensor) -> bool:
    """Whether its sum is no larger than random signs would make it."""
    return bool(tensor.sum(dtype=torch.float64).abs() <= 4 * torch.linalg.vector_norm(tensor, dtype=torch.float64))


REFERENCES = [AttentionReference(ATTENTION)]
