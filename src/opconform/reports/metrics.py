"""`metrics.csv`: a row for each result tensor, with the figures and verdicts of Ascend's accuracy standards."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import IO

from opconform.reports.facts import one_line
from opconform.results.metrics import LEVELS, Metrics, Standards
from opconform.results.model import Result

#: A spreadsheet's cell holds 32,767 characters.
CELL_LENGTH = 32_000
COMPARED = ("max_abs", "mere", "mare", "rmse")
COLUMNS = (
    *("case", "tensor", "module", "step", "status"),
    *(each.name for each in fields(Metrics)),
    *("mixed_tolerance", "mere_mare", "ulp"),
)
BASELINE_COLUMNS = (
    *(f"baseline_{figure}" for figure in COMPARED),
    *(f"{figure}_ratio" for figure in COMPARED),
    *(f"two_benchmarks_{level}" for level in LEVELS),
)


def text_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a formula, or from turning the layer 1.10 into 1.1."""
    line = one_line(text, CELL_LENGTH)
    return line if not line or line[0].isalpha() or line[0] == "_" else f"'{line}"


def write_metrics(file: IO[str], standards: Standards, results: Iterable[Result], *, has_baseline: bool) -> None:
    file.write("\ufeff")  # or Excel would not take it for UTF-8
    writer = csv.DictWriter(file, [*COLUMNS, *BASELINE_COLUMNS * has_baseline, "standards"], extrasaction="ignore")
    writer.writeheader()
    for result in results:
        about = {"case": result.case, "module": result.module or "", "status": result.status}
        texts = {name: text_cell(text) for name, text in {**about, "standards": f"of {standards.date}"}.items()}
        writer.writerows({**texts, "step": result.step, **row} for row in _tensor_rows(result, standards))


def _tensor_rows(result: Result, standards: Standards) -> Iterator[dict[str, object]]:
    """A case that gave nothing to measure still has a row, so that the file does not look better than the run."""
    if not result.metrics:
        yield {}
    for tensor, ours in (result.metrics or {}).items():
        theirs = (result.baseline_metrics or {}).get(tensor)
        row = {**vars(ours), "tensor": text_cell(tensor), "dtype": text_cell(ours.dtype)}
        row |= {name: "pass" if passes else "fail" for name, passes in standards.verdicts(ours, theirs).items()}
        for figure in COMPARED:
            row[figure] = error = _error(ours, figure)
            if theirs:
                row[f"baseline_{figure}"] = other = _error(theirs, figure)
                row[f"{figure}_ratio"] = 1.0 if error == other else error / other if other else math.inf
        yield row


def _error(metrics: Metrics, figure: str) -> float:
    return math.inf if metrics.non_finite else getattr(metrics, figure)
