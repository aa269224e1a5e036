"""A results folder on disk. Every file is replaced whole or appended to, so a kill at any moment leaves it readable."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from opconform.errors import UsageError
from opconform.results.findings import Finding, findings_from_json
from opconform.results.migration import migrate
from opconform.results.model import Result
from opconform.results.run_info import FORMAT_VERSION, TOOL, RunInfo
from opconform.results.stored import validated

DEFAULT_FOLDER = Path("opconform-results")
RUN, JOURNAL, FINDINGS, REPRO = "run.json", "results.jsonl", "findings.json", "repro"
JUNIT, HTML, MARKDOWN, METRICS = "junit.xml", "report.html", "summary.md", "metrics.csv"
_LOCK, _PARTIAL = ".opconform-lock", ".opconform-partial"
_REPORTS = (JUNIT, HTML, MARKDOWN)
_DERIVED = (FINDINGS, *_REPORTS)
_REPRO_NAME = re.compile(r"\w+_[0-9a-f]{8}\.(py|\w+\.npy)")
_encode = json.JSONEncoder(allow_nan=False).encode


class ResultsFolder:
    def __init__(self, path: Path, warn: Callable[[str], None] = lambda message: None) -> None:
        self.path = path
        self._warn = warn
        self._warned = False

    def info(self) -> RunInfo:
        if not (self.path / RUN).is_file():
            cause = f"it has no {RUN}" if self.path.is_dir() else "there is no such folder"
            raise UsageError(f"{self.path} is not an opconform results folder: {cause}")
        data = self._read_json(RUN)
        if not isinstance(data, dict) or data.get("tool") != TOOL or not isinstance(data.get("format_version"), int):
            raise UsageError(f"{self.path} is not an opconform results folder: another program wrote its {RUN}")
        if data["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"{self.path} has format version {data['format_version']}, newer than the {FORMAT_VERSION} that this "
                "opconform reads; upgrade opconform"
            )
        try:
            return validated(data, RunInfo)
        except ValueError as error:
            raise UsageError(f"{self.path / RUN} is damaged: {error}") from None

    def results(self) -> Iterator[Result]:
        """Streams the journal. A half-written last line is skipped with a warning; any other damage is an error."""
        path, damaged, cause = self.path / JOURNAL, None, ""
        try:
            with path.open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    if not line.strip():
                        continue
                    if damaged:
                        raise UsageError(f"{path}:{damaged}: this line is not a result ({cause}); the file is damaged")
                    try:
                        result = migrate(Result.from_json(json.loads(line)))
                    except (ValueError, RecursionError) as error:
                        damaged, cause = number, error.msg if isinstance(error, json.JSONDecodeError) else str(error)
                    else:
                        yield result
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if damaged and not self._warned:
            self._warned = True
            self._warn(f"{path}:{damaged}: skipped a half-written last line")

    def findings(self) -> list[Finding]:
        if not (self.path / FINDINGS).exists():
            return []
        try:
            return findings_from_json(self._read_json(FINDINGS))
        except ValueError as error:
            raise UsageError(f"{self.path / FINDINGS} is damaged: {error}") from None

    def _read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read {self.path / name}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{self.path / name} is truncated or is not JSON: {error}") from None

    def has_run(self) -> bool:
        return (self.path / RUN).exists()

    def check_writable(self) -> None:
        """Refuse a folder in which a file of ours would replace someone else's."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file; give --out a folder")
        taken = [name for name in (RUN, JOURNAL, *_DERIVED) if os.path.lexists(self.path / name)]
        if taken:
            try:
                self.info()
            except UsageError as error:
                raise UsageError(f"will not overwrite {self.path / taken[0]}: {error}. Choose another --out") from None

    def check_room_for_metrics(self) -> None:
        if os.path.lexists(self.path / METRICS) and not self._has_our_metrics():
            raise UsageError(f"will not overwrite {self.path / METRICS}: no run wrote it. Choose another --out")

    def _has_our_metrics(self) -> bool:
        """Training programs often write a file of that name too."""
        return self.has_run() and self.info().standards is not None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it."""
        self.check_writable()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK, timeout=0)
            try:
                lock.acquire()
            except Timeout:
                raise UsageError(f"another run is using {self.path}; wait for it, or choose another --out") from None
        try:
            yield
        finally:
            lock.release()

    def start(self, info: RunInfo) -> None:
        """Replace an earlier run's files, and no others."""
        if info.standards:
            self.check_room_for_metrics()
        with self._writing():
            if self.has_run():
                (self.path / JOURNAL).write_bytes(b"")
                self.clear_derived()
            self.write_info(info)
            (self.path / JOURNAL).touch()

    def withdraw_verdict(self, reason: str) -> None:
        """The results, findings and scripts stay. The reports go, since they show the verdict."""
        self.write_info(replace(self.info(), failed_start=reason))
        with self._writing():
            for name in _REPORTS:
                (self.path / name).unlink(missing_ok=True)

    def repair(self, update: Callable[[Result], Result]) -> None:
        """Drop a half-written last line, so that the journal can be appended to, and update the other results."""
        with self._writing():
            (self.path / JOURNAL).touch()
        self.write_results(map(update, self.results()))

    def clear_derived(self) -> None:
        scripts = [each for each in (self.path / REPRO).glob("*") if _REPRO_NAME.fullmatch(each.name)]
        names = (*_DERIVED, METRICS) if self._has_our_metrics() else _DERIVED
        for path in (*scripts, *(self.path / name for name in names)):
            path.unlink(missing_ok=True)

    def write_info(self, info: RunInfo) -> None:
        with self.replacing(RUN) as file:
            json.dump(info.to_json(), file, indent=2, default=str)

    def write_findings(self, findings: Iterable[Finding]) -> None:
        with self.replacing(FINDINGS) as file:
            file.write("[" + ",".join(f"\n{_encode(finding.to_json())}" for finding in findings) + "\n]\n")

    def write_results(self, results: Iterable[Result]) -> None:
        """Replace the journal. `results` may be streaming from it."""
        with self.replacing(JOURNAL) as file:
            file.writelines(_encode(result.to_json()) + "\n" for result in results)

    @contextmanager
    def replacing(self, name: str) -> Iterator[IO[str]]:
        """A file that takes its name only once it is whole."""
        target = self.path / name
        partial = target.with_name(_PARTIAL + target.suffix)
        try:
            with self._writing():
                target.parent.mkdir(exist_ok=True)
                with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                    yield file
                partial.replace(target)
        finally:
            with suppress(OSError):
                partial.unlink(missing_ok=True)

    @contextmanager
    def journal(self) -> Iterator[Callable[[Result], None]]:
        """A function that appends one result. A write that fails is taken back, so that every line is whole."""
        with self._writing():
            file = (self.path / JOURNAL).open("ab", buffering=0)

        def append(result: Result) -> None:
            line, written = (_encode(result.to_json()) + "\n").encode(), 0
            try:
                while written < len(line):
                    written += file.write(line[written:])
            except OSError as error:
                with suppress(OSError):
                    file.truncate(file.tell() - written)
                raise self._write_error(error) from None

        with file:
            yield append

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._write_error(error) from None

    def _write_error(self, error: OSError) -> UsageError:
        kept = (
            ". Stored results are kept; once there is room, `opconform run --resume` goes on from them"
            if self.has_run()
            else ""
        )
        return UsageError(f"cannot write to {self.path}: {error.strerror or error}{kept}")
