"""Options that several commands share. None means "not given", so that the project's defaults can apply."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TARGET]...",
        help="A suite (smoke, standard (default), full, huge, models, torch-npu), a .cases file or a case line.",
        show_default=False,
    ),
]
Backend = Annotated[
    str | None,
    typer.Option(
        "--backend",
        metavar="B",
        help="auto (default), npu, cuda:1, npu:all, cpu, sim, FILE.py, onnxruntime, openvino, mlx or inductor.",
    ),
]
Out = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Results folder. Default: opconform-results.")]
Ops = Annotated[
    list[str] | None,
    typer.Option("--op", metavar="NAME", help="An operator, a glob or a family (conv, pool, padding, norm, vision)."),
]
Dtypes = Annotated[
    list[str] | None, typer.Option("--dtype", metavar="T", help="A dtype, a glob or a family (floats, halves, ints).")
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        "--allow", metavar="KIND[:OP]", help="Declare a lower precision: tf32, half-accumulate, half-compute."
    ),
]
CheckStrides = Annotated[
    bool | None,
    typer.Option(
        "--check-strides/--no-check-strides",
        help="Fail a result whose memory format differs from torch's. Default: only note it.",
    ),
]
Seed = Annotated[int | None, typer.Option("--seed", metavar="N", help="Seed of the input data. Default: 0.")]
Jobs = Annotated[int | None, typer.Option("--jobs", "-j", metavar="N", help="Workers. Default: one a core, up to 8.")]
Timeout = Annotated[
    float | None, typer.Option("--timeout", metavar="SECONDS", help="For one run of a kernel. Default: 60.")
]
Expect = Annotated[
    Path | None, typer.Option("--expect", metavar="FILE", help="Known failures, which do not fail the run.")
]
Baseline = Annotated[
    str | None,
    typer.Option(
        "--baseline", metavar="B|DIR", help="A backend or a results folder. What it fails alike is inherited."
    ),
]
Operators = Annotated[
    list[Path] | None,
    typer.Option("--operators", metavar="FILE", help="A Python file that registers your own operators."),
]
Shrink = Annotated[
    bool | None, typer.Option("--shrink/--no-shrink", help="Group, shrink and explain the failures. Default: on.")
]
ShrinkTime = Annotated[
    str | None, typer.Option("--shrink-time", metavar="TIME", help="Budget for that, such as 90s or 5m. Default: 60s.")
]
Metrics = Annotated[
    bool | None,
    typer.Option("--metrics/--no-metrics", help="Also write metrics.csv, for Ascend's accuracy standards."),
]
Standards = Annotated[
    Path | None, typer.Option("--standards", metavar="FILE", help="Write metrics.csv by the thresholds in this file.")
]
Program = Annotated[
    list[str], typer.Argument(metavar="SCRIPT [ARG]...", help="All that follows the script is passed to it.")
]
