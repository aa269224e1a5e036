"""Writes every report of a results folder."""

from __future__ import annotations

from opconform.reports.junit import write_junit
from opconform.results.folder import JUNIT, ResultsFolder
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary


def write_reports(folder: ResultsFolder, info: RunInfo, summary: Summary) -> None:
    """`summary` has counted the folder's results."""
    with folder.replacing(JUNIT) as file:
        write_junit(file, info, summary, folder.results())
