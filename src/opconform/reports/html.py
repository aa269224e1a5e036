"""`report.html`: one file that needs no network. Only the case list needs JavaScript."""

from __future__ import annotations

import math
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from opconform.cases.vocabulary import DTYPE_SPELLINGS
from opconform.reports.census import Census, script_json
from opconform.reports.facts import caveats, clipped, count_findings, explanation, extent, result_notes, run_facts
from opconform.reports.heatmap import heat_maps
from opconform.reports.layers import how_badly, layer_lines
from opconform.reports.matrix import MANY_OPERATORS, Matrix, build_matrix, family_of, in_order, short_count
from opconform.reports.states import FAILING, MEANINGS, STATES, TONES, state_of
from opconform.reports.text import describe_failure, plural, printable, rerun_command
from opconform.results.findings import Finding
from opconform.results.merge import script_path
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = ("cases.js", "matrix.js", "view.js")


def write_html(file: IO[str], info: RunInfo, summary: Summary, findings: list[Finding], census: Census) -> None:
    """`census` has watched all the results go by."""
    environment = Environment(
        autoescape=True, finalize=_shown, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    totals = [sum(counts[number] for _, counts in census.cells.values()) for number in range(len(STATES))]
    tallest = math.log1p(max(census.histogram))
    code, verdict = summary.verdict(info)
    states, matrix = {state: count for state, count in zip(STATES, totals) if count}, build_matrix(census)
    page = environment.from_string(_read("report.html")).generate(
        style=Markup(_read("report.css")),
        info=info,
        summary=summary,
        findings=findings,
        census=census,
        verdict=verdict,
        tone=("pass", "fail", "unchecked")[code],
        caveats=caveats(info, summary.total),
        facts=run_facts(info),
        states=states,
        meanings=MEANINGS,
        tones=TONES,
        matrix=matrix,
        many_operators=MANY_OPERATORS,
        selects=_selects(states, matrix, findings),
        bars=[(count, round(100 * math.log1p(count) / tallest)) for count in census.histogram] if tallest else [],
        findings_count=count_findings(summary.failures, findings),
        result_notes=result_notes(summary),
        layer_lines=layer_lines(summary.layers),
        how_badly=how_badly,
        number="{:,}".format,
        clipped=clipped,
        describe_failure=describe_failure,
        explanation=explanation,
        extent=extent,
        heat_maps=heat_maps,
        in_order=in_order,
        plural=plural,
        rerun_command=rerun_command,
        script_path=script_path,
        short_count=short_count,
        state_of=state_of,
    )
    file.writelines(page)
    census.rows.seek(0)
    file.write("<div hidden>\n")  # keeps the browser's layout away from the data
    shutil.copyfileobj(census.rows, file)
    file.write("</div>\n")
    legend = {
        "states": STATES,
        "tones": TONES,
        "cells": [[printable(name) for name in (family_of(key.op), *key)] for key in census.cells],
        "failing": FAILING,
        "unexplained": [number for number, each in enumerate(findings, 1) if not each.explained],
        # "half" and "long" are plain words too.
        "dtypes": {spelling: name for spelling, name in DTYPE_SPELLINGS.items() if not spelling.isalpha()},
        "options": printable(shlex.join(["--backend", info.backend, *info.rerun_options])),
    }
    file.write(f'<script type="application/json" id="legend">{script_json(legend)}</script>\n')
    file.write(f"<script>\n'use strict';\n{''.join(map(_read, _SCRIPTS))}</script>\n</body>\n</html>\n")


def _selects(states: Iterable[str], matrix: Matrix, findings: list[Finding]) -> list[tuple[str, str, dict[str, str]]]:
    """The case list's menus: each one's id, its label, and its options by their values."""
    names = {
        ("family", "family"): list(matrix.families),
        ("op", "operator"): sorted(op for family in matrix.families.values() for op in family.operators),
        **{(axis, axis): [name for each, name in matrix.columns if each == axis] for axis in ("dtype", "layout")},
    }
    numbers = range(1, len(findings) + 1)
    return [
        ("state", "status", {"": "any status", "failing": "any failure", **{state: state for state in states}}),
        *(
            (key, label, {"": f"any {label}", **{name: name for name in some if name}})
            for (key, label), some in names.items()
        ),
        ("direction", "direction", {"": "either direction", "forward": "forward only", "backward": "with backward"}),
        ("finding", "finding", {"": "any finding", **{str(number): f"finding {number}" for number in numbers}}),
        ("order", "order", {"": "worst status first", "error": "largest error first", "short": "shortest first"}),
    ]


def _shown(value: object) -> object:
    return value if isinstance(value, Markup) else printable(value)


def _read(name: str) -> str:
    return (_TEMPLATES / name).read_text(encoding="utf-8")
