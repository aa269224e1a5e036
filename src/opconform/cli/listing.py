"""`opconform list`."""

from __future__ import annotations

import sys

from opconform.cli import options


def list_cases(
    targets: options.Targets = None,
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    operators: options.Operators = None,
) -> None:
    """Print the canonical line of each case."""
    from opconform.runs.config import configure
    from opconform.runs.run import make_plan

    config = configure(targets=targets, op=op, dtype=dtype, operators=operators)
    config.settings()
    sys.stdout.writelines(f"{case}\n" for case in make_plan(config, refuse_oversized=False).ids())
