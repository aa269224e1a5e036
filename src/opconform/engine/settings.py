"""Everything beside the case and the backend that a verdict depends on. No torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from opconform.numerics.allowances import Allowances
from opconform.results.metrics import Standards

CHECKS = ("bounds", "rtol")


@dataclass(frozen=True)
class CheckSettings:
    seed: int = 0
    check: str = "bounds"
    allow: Allowances = field(default_factory=Allowances)
    #: torch_npu's two precisions, for `check="rtol"`.
    prec: float = 1e-4
    prec16: float = 1e-3
    #: How many times each call runs, unless it is large or asks for more.
    repeat: int = 2
    #: Seconds that one run of a kernel may take.
    timeout: float = 60.0
    #: Python files that register the user's own operators.
    operator_files: tuple[str, ...] = ()
    #: Whether a result whose memory format differs from torch's is wrong.
    check_strides: bool = False
    #: Asks for each result's `Metrics`, some of which depend on these thresholds.
    standards: Standards | None = None

    def operator_paths(self) -> list[Path]:
        return [Path(file) for file in self.operator_files]

    def options(self) -> list[str]:
        """The command-line options that give these settings. The timeout is left out: it may change on resuming."""
        default, words = CheckSettings(), []
        for name in ("seed", "check", "prec", "prec16"):
            if getattr(self, name) != getattr(default, name):
                words += [f"--{name}", str(getattr(self, name))]
        if self.repeat > default.repeat:
            words += ["--repeat", str(self.repeat)]
        for flag, values in (("--allow", self.allow.texts()), ("--operators", self.operator_files)):
            words += [word for value in values for word in (flag, value)]
        if self.check_strides:
            words.append("--check-strides")
        return words
