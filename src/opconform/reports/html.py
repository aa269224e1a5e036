"""`report.html`: one file that needs no network. Only the case list needs JavaScript."""

from __future__ import annotations

import math
import shlex
import shutil
from pathlib import Path
from typing import IO

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from opconform.reports.census import STATES, Census, script_json
from opconform.reports.facts import caveats, clipped, explanation, run_facts, unexplained_failures
from opconform.reports.heatmap import heat_maps
from opconform.reports.matrix import TONES, build_matrix, in_order
from opconform.reports.text import describe_failure, plural, printable, rerun_command
from opconform.results.findings import Finding
from opconform.results.merge import script_path
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary

_TEMPLATES = Path(__file__).with_name("templates")


def write_html(file: IO[str], info: RunInfo, summary: Summary, findings: list[Finding], census: Census) -> None:
    """`census` has watched all the results go by."""
    environment = Environment(
        autoescape=True, finalize=_shown, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    totals = [sum(counts[number] for _, counts in census.cells.values()) for number in range(len(STATES))]
    tallest = math.log1p(max(census.histogram))
    code, verdict = summary.verdict(info)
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
        states={state: count for state, count in zip(STATES, totals) if count},
        tones=TONES,
        matrix=build_matrix(census),
        bars=[(count, round(100 * math.log1p(count) / tallest)) for count in census.histogram] if tallest else [],
        unexplained=unexplained_failures(summary.failures, findings),
        number="{:,}".format,
        clipped=clipped,
        describe_failure=describe_failure,
        explanation=explanation,
        heat_maps=heat_maps,
        in_order=in_order,
        plural=plural,
        rerun_command=rerun_command,
        script_path=script_path,
    )
    file.writelines(page)
    census.rows.seek(0)
    file.write("<div hidden>\n")  # keeps the browser's layout away from the data
    shutil.copyfileobj(census.rows, file)
    file.write("</div>\n")
    legend = {
        "states": STATES,
        "tones": TONES,
        "cells": [[printable(name) for name in key] for key in census.cells],
        "options": printable(shlex.join(["--backend", info.backend, *info.rerun_options])),
    }
    file.write(f'<script type="application/json" id="legend">{script_json(legend)}</script>\n')
    file.write(f"<script>\n{_read('report.js')}</script>\n</body>\n</html>\n")


def _shown(value: object) -> object:
    return value if isinstance(value, Markup) else printable(value)


def _read(name: str) -> str:
    return (_TEMPLATES / name).read_text(encoding="utf-8")
