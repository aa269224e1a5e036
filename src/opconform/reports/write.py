"""Writes every report of a results folder."""

from __future__ import annotations

from tempfile import TemporaryFile

from opconform.reports.census import Census
from opconform.reports.html import write_html
from opconform.reports.junit import write_junit
from opconform.reports.markdown import write_markdown
from opconform.reports.metrics import write_metrics
from opconform.results.findings import worst_first
from opconform.results.folder import HTML, JUNIT, MARKDOWN, METRICS, ResultsFolder
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary


def write_reports(folder: ResultsFolder, info: RunInfo, summary: Summary) -> None:
    """`summary` has counted the folder's results, and its findings are stored."""
    findings = worst_first(folder.findings())  # earlier releases stored them by their counts
    # The page's cases wait on disk, so that its top, which needs their totals, can come first and show first.
    with folder.replacing(HTML) as page, TemporaryFile("w+", encoding="utf-8", dir=folder.path) as rows:
        census = Census(rows, findings, summary)
        with folder.replacing(JUNIT) as file:
            write_junit(file, info, summary, census.watch(folder.results()))
        write_html(page, info, summary, findings, census)
    with folder.replacing(MARKDOWN) as file:
        write_markdown(file, info, summary, findings, census.known_reasons)
    if info.standards:
        with folder.replacing(METRICS) as file:
            write_metrics(file, info.standards, folder.results(), has_baseline=bool(info.baseline))
