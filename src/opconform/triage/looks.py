"""Says where a result's wrong elements lie and what they look like. Runs in a worker."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from opconform.backends.base import Backend
from opconform.cases.model import Call, Case
from opconform.engine.check import check_case
from opconform.engine.dirt import DIRT
from opconform.engine.referee import Referee
from opconform.engine.referees import referee_for
from opconform.engine.settings import CheckSettings
from opconform.numerics.allowances import MEANINGS
from opconform.numerics.compare import Mismatch
from opconform.results.findings import Grid, Picture
from opconform.results.model import Result
from opconform.results.stored import spelled
from opconform.tensors.buffers import poison
from opconform.tensors.values import is_finite

PICTURE_ROWS, PICTURE_COLUMNS = 8, 8
#: A pattern in fewer elements than this could be chance.
EVIDENCE = 3

Inspection = tuple[str | None, str | None, Picture]


def inspect(backend: Backend, settings: CheckSettings, case: Case) -> Inspection | None:
    result = check_case(case, backend, settings, referee_for)
    if result.worst is None:
        return None
    return referee_for(result.suspects(case)[-1].op).run(f"{__name__}:inspect_mismatch", case, result)


def inspect_mismatch(referee: Referee, case: Case, result: Result) -> Inspection | None:
    mismatch, call = referee.mismatch, result.suspects(case)[-1]
    if mismatch is None or result.worst is None:
        return None
    appearance = MEANINGS[result.precision] if result.precision else looks(mismatch, call)
    return where(mismatch.wrong), appearance, _picture(mismatch, result.worst.index, case)


def where(wrong: Tensor) -> str | None:
    if wrong.all():
        return "every element" if wrong.numel() > 1 else None
    parts = []
    for axis, size in enumerate(wrong.shape):
        hit = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        if len(hit) < size:
            parts.append(f"{_positions(hit, size)} of dimension {axis}")
    flat = wrong.flatten()
    first = int(flat.nonzero()[0])
    if not parts and first and flat[first:].all():
        return f"every element from flat index {first} on"
    if wrong.dim() >= 2 and min(wrong.shape[-2:]) > 2 and not wrong[..., 1:-1, 1:-1].any() and not parts:
        return "on the border of each plane"
    return f"only at {' and '.join(parts)}" if parts else f"scattered over {int(flat.sum())} of {len(flat)} elements"


def _positions(hit: list[int], size: int) -> str:
    if hit == [0, size - 1]:
        return "both borders"
    if len(hit) == 1:
        return {0: "the first index", size - 1: f"the last index ({size - 1})"}.get(hit[0], f"index {hit[0]}")
    if hit == list(range(hit[0], size)):
        return f"the tail from index {hit[0]}"
    if hit == list(range(hit[0], hit[-1] + 1)):
        return f"indices {hit[0]} to {hit[-1]}"
    return f"indices {', '.join(map(str, hit[:6]))}{', ...' * (len(hit) > 6)}"


def is_dirt(values: Tensor) -> bool:
    """Whether every byte is the one that fresh memory was filled with."""
    return any(bool((values.contiguous().view(torch.uint8) == byte).all()) for byte in DIRT)


def looks(mismatch: Mismatch, call: Call) -> str | None:
    wrong = mismatch.wrong
    if is_dirt(mismatch.got[wrong]):
        return "never written: they hold the bytes that fresh memory was filled with"
    all_got, all_expected = mismatch.got.double(), mismatch.expected.double()
    got, expected = all_got[wrong], all_expected[wrong]
    if not got.any():
        return "zeros"
    if got.isnan().all():
        clean = all(map(is_finite, call.all_tensors.values()))
        return "NaN from finite inputs: poison read from outside a tensor, or invalid arithmetic" if clean else "NaN"
    if (got == poison(call.dtype)).all():
        return "the poison from outside the input"
    if got.isinf().all():
        return "infinite"
    if not expected.isfinite().any():
        return "finite where NaN or infinity belongs" if got.isfinite().all() else None
    return _relation(all_got, all_expected, wrong, mismatch.got.dtype) if len(got) >= EVIDENCE else None


def _relation(all_got: Tensor, all_expected: Tensor, wrong: Tensor, dtype: torch.dtype) -> str | None:
    got, expected = all_got[wrong], all_expected[wrong]
    spacing = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    noise = min(64 * spacing, 2**-7) * float(all_expected.nan_to_num(0, 0, 0).abs().max())

    def close(first: Tensor, second: Tensor) -> bool:
        # Far closer than the error itself, or any small error would fit every pattern.
        return bool((first - second).abs().max() <= min(noise, float((got - expected).abs().max()) / 8))

    if spacing > 1e-4 and ((got.abs() < expected.abs()) & ((got - expected).abs() <= spacing * expected.abs())).all():
        return "cut off towards zero, instead of rounded"
    for axis, size in enumerate(all_got.shape):
        for shift in (1, -1, 2, -2):
            if size > 2 * abs(shift) and close(got, all_expected.roll(shift, axis)[wrong]):
                return f"shifted by {shift} along dimension {axis}"
    if close(got.sort().values, expected.sort().values):
        return "the right values, permuted"
    ratio, offset = float((got * expected).sum() / expected.square().sum()), float((got - expected).mean())
    if close(got, expected * ratio):
        return f"scaled by {ratio:.6g}"
    return f"off by a constant {offset:.4g}" if close(got, expected + offset) else None


def _picture(mismatch: Mismatch, index: tuple[int, ...], case: Case) -> Picture:
    shape = mismatch.got.shape
    corner, window = list(index), [slice(at, at + 1) for at in index]
    for axis, length in zip((-1, -2), (PICTURE_COLUMNS, PICTURE_ROWS)[: len(shape)]):
        corner[axis] = int(np.clip(index[axis] - length // 2, 0, max(shape[axis] - length, 0)))
        window[axis] = slice(corner[axis], corner[axis] + length)

    def grid(tensor: Tensor) -> Grid:
        part = torch.atleast_2d(tensor[tuple(window)])
        rows = part.reshape(-1, part.shape[-1]).tolist()
        return [[spelled(each) for each in row] for row in rows]

    ratio = ((mismatch.got.double() - mismatch.expected.double()).abs() / mismatch.bound).nan_to_num(math.inf, math.inf)
    excess = torch.where(mismatch.wrong, ratio.clamp(min=1.01), torch.where(ratio <= 1, ratio, 0))
    return Picture(corner, list(shape), grid(mismatch.got), grid(mismatch.expected), grid(excess), case.id)
