"""The random fills. Each stands alone and needs only torch, because repro scripts quote its source."""

import torch


def uniform(count: int, dtype: torch.dtype, generator: torch.Generator, lo: float, hi: float) -> torch.Tensor:
    if dtype == torch.float64 or hi - lo > 1e38:
        share = torch.rand(count, generator=generator, dtype=torch.float64)
        return ((1 - share) * float(lo) + share * float(hi)).to(dtype)
    if count >= 2**18:  # two values from each draw, which is faster
        bits = torch.empty((count + 1) // 2, dtype=torch.int64).random_(generator=generator).view(torch.int32)[:count]
        return bits.bitwise_and_(2**24 - 1).float().mul_((hi - lo) / 2**24).add_(float(lo)).to(dtype)
    return torch.rand(count, generator=generator, dtype=torch.float32).mul_(float(hi - lo)).add_(float(lo)).to(dtype)


def normal(count: int, dtype: torch.dtype, generator: torch.Generator, mean: float, std: float) -> torch.Tensor:
    return torch.randn(count, generator=generator, dtype=torch.float64).mul_(float(std)).add_(float(mean)).to(dtype)


def ints(count: int, dtype: torch.dtype, generator: torch.Generator, lo: int, hi: int) -> torch.Tensor:
    end = hi + 1 if hi < 2**63 - 1 else None
    return torch.empty(count, dtype=torch.int64).random_(lo, end, generator=generator).to(dtype)


def special(count: int, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    values = torch.rand(count, generator=generator, dtype=torch.float64) * 2 - 1
    subnormal = torch.finfo(dtype).smallest_normal / 4
    kinds = [torch.nan, torch.inf, -torch.inf, -0.0, 0.0, subnormal, -subnormal]
    places = torch.randperm(count, generator=generator)[: max(count // 8, min(len(kinds), (count + 1) // 2))]
    values[places] = torch.tensor(kinds, dtype=torch.float64)[torch.arange(len(places)) % len(kinds)]
    return values.to(dtype)


def spikes(count: int, dtype: torch.dtype, generator: torch.Generator, value: float) -> torch.Tensor:
    values = torch.rand(count, generator=generator, dtype=torch.float64) * 2 - 1
    inset = min(4, count // 3)
    values[inset] = values[-1 - inset] = float(value)
    return values.to(dtype)


def marks(
    count: int, dtype: torch.dtype, generator: torch.Generator, value: float, step: int, lo: int, hi: int
) -> torch.Tensor:
    values = torch.empty(count, dtype=torch.int64).random_(lo, hi + 1, generator=generator).to(dtype)
    values[(count - 1) % step :: step] = float(value) if dtype.is_floating_point else value
    return values
