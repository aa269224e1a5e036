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
    """Print the canonical line of each case. A suite's come in the order in which they run."""
    from opconform.runs.config import configure
    from opconform.runs.run import make_plan
    from opconform.suites.targets import SUITES

    config = configure(targets=targets, op=op, dtype=dtype, operators=operators)
    config.settings()
    plan, are_suites = make_plan(config, refuse_oversized=False), set(config.targets) <= set(SUITES)
    sys.stdout.writelines(f"{case}\n" for case in plan.ids(as_they_run=are_suites))
