"""The error figures of Ascend's accuracy standards, and each standard's rule. They decide none of our verdicts."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from opconform.results.stored import validated

SHIPPED_STANDARDS = Path(__file__).with_name("standards.toml")
LEVELS = ("l0", "l1", "l2")

_Threshold = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


@dataclass(frozen=True)
class Metrics:
    """Of one result tensor. The errors leave out the elements that `non_finite` counts."""

    dtype: str
    elements: int
    #: Elements where the result or the reference is NaN or infinite, and the other is not the same.
    non_finite: int
    max_abs: float
    #: The mean and the maximum relative error.
    mere: float
    mare: float
    rmse: float
    #: The rest exist only for the dtypes that the standards name.
    matched_share: float | None = None
    #: The error that `max_abs` gives, in ulps of the reference there.
    max_abs_ulps: float | None = None
    mean_ulps: float | None = None
    ulp_share: float | None = None


@dataclass(frozen=True)
class DtypeThresholds:
    rtol: _Threshold
    atol: _Threshold
    max_abs: _Threshold
    mere: _Threshold
    mare: _Threshold
    ulps: _Threshold
    ulp_share: _Threshold
    mean_ulps: _Threshold
    least_error: _Threshold


@dataclass(frozen=True)
class RatioThresholds:
    mare: _Threshold
    mere: _Threshold
    rmse: _Threshold


@dataclass(frozen=True)
class Standards:
    """What `standards.toml` holds."""

    date: str
    matched_share: _Threshold
    largest_ulps: _Threshold
    f32: DtypeThresholds
    f16: DtypeThresholds
    bf16: DtypeThresholds
    l0: RatioThresholds
    l1: RatioThresholds
    l2: RatioThresholds

    @classmethod
    def from_toml(cls, table: dict[str, object]) -> Standards:
        """Raises a ValueError that names the bad key. A date may be written without quotes."""
        return validated({key: str(each) if key == "date" else each for key, each in table.items()}, cls)

    def for_dtype(self, dtype: str) -> DtypeThresholds | None:
        return {"f32": self.f32, "f16": self.f16, "bf16": self.bf16}.get(dtype)

    def verdicts(self, ours: Metrics, baseline: Metrics | None) -> dict[str, bool]:
        """Whether the tensor passes, under each standard that applies to it."""
        limits = self.for_dtype(ours.dtype)
        if limits is None or ours.matched_share is None:
            return {}
        is_capped = ours.max_abs <= limits.max_abs or (ours.max_abs_ulps or 0) <= self.largest_ulps
        share_limit = max(limits.ulp_share, (baseline and baseline.ulp_share) or 0)
        verdicts = {
            "mixed_tolerance": ours.matched_share >= self.matched_share and is_capped,
            "mere_mare": ours.mere < limits.mere and ours.mare < limits.mare,
            "ulp": (ours.ulp_share or 0) < share_limit or (ours.mean_ulps or 0) < limits.mean_ulps,
        }
        for level in LEVELS if baseline else ():
            verdicts[f"two_benchmarks_{level}"] = all(
                getattr(ours, figure) <= ratio * max(getattr(baseline, figure), limits.least_error)
                for figure, ratio in vars(getattr(self, level)).items()
            )
        return {name: passes and not ours.non_finite for name, passes in verdicts.items()}
