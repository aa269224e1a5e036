"""`opconform test`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

import typer

from opconform.cli import options
from opconform.errors import UsageError


def test(
    targets: Annotated[
        list[Path], typer.Argument(metavar="FILE|DIR...", help="torch_npu test files, whatever their extension.")
    ],
    backend: Annotated[
        str,
        typer.Option(
            metavar="B",
            help="auto (a real NPU, else the simulated one), npu or sim; "
            "or where the NPU's operators go: cpu, cuda, a kernels.py, sim:FAULT, onnxruntime.",
        ),
    ] = "auto",
    strict: Annotated[bool, typer.Option("--strict", help="Show what green tests failed to prove.")] = False,
    keyword: Annotated[str, typer.Option("-k", metavar="EXPRESSION", help="Choose tests by name, as in pytest.")] = "",
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For one test, or for loading one file.")] = 300,
    allow: options.Allow = None,
) -> None:
    """Run torch_npu test files unchanged, on any backend."""
    from opconform.compat.command import run_tests
    from opconform.engine.settings import CheckSettings
    from opconform.numerics.allowances import Allowances

    if not 0 < timeout < math.inf:
        raise UsageError(f"--timeout takes a positive number of seconds, not {timeout:g}")
    settings = CheckSettings(allow=Allowances.parse(allow or ()), timeout=timeout)
    raise typer.Exit(run_tests(targets, backend, settings, strict=strict, keyword=keyword, junit=junit))
