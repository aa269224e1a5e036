"""A run's options. Those that the user gives override the project's defaults, which override ours."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opconform.backends.names import is_backend, kernels_path
from opconform.engine.settings import CHECKS, CheckSettings
from opconform.errors import UsageError, suggest
from opconform.language.toml import read_toml
from opconform.numerics.allowances import Allowances
from opconform.results.folder import DEFAULT_FOLDER
from opconform.results.metrics import SHIPPED_STANDARDS, Standards
from opconform.runs.schedule import Limits
from opconform.suites.targets import DEFAULT_SUITE, SUITES, Selection

_DEFAULTS = CheckSettings()


@dataclass(frozen=True)
class Config:
    targets: list[str] = field(default_factory=lambda: [DEFAULT_SUITE])
    backend: str = "auto"
    out: Path = DEFAULT_FOLDER
    op: list[str] = field(default_factory=list)
    dtype: list[str] = field(default_factory=list)
    check: str = _DEFAULTS.check
    check_strides: bool = _DEFAULTS.check_strides
    prec: float = _DEFAULTS.prec
    prec16: float = _DEFAULTS.prec16
    allow: list[str] = field(default_factory=list)
    seed: int = _DEFAULTS.seed
    repeat: int | None = None
    jobs: int | None = None
    timeout: float = _DEFAULTS.timeout
    expect: Path | None = None
    operators: list[Path] = field(default_factory=list)
    shrink: bool = True
    shrink_time: str = "60s"
    baseline: str | None = None
    max_failures: int | None = None
    time: str | None = None
    max_elements: int | None = None
    metrics: bool = False
    standards: Path | None = None

    def limits(self) -> Limits:
        for name in ("max_failures", "max_elements"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise UsageError(f"--{name.replace('_', '-')} must be above 0, not {value}")
        return Limits(self.max_failures, None if self.time is None else parse_time_limit(self.time), self.max_elements)

    def settings(self) -> CheckSettings:
        """Also imports the files that register operators, which case lines and filters may name."""
        if self.check not in CHECKS:
            raise UsageError(f"unknown check {self.check!r}; {suggest(self.check, CHECKS)}")
        for name in ("prec", "prec16", "repeat", "jobs", "timeout"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UsageError(f"{name} must be above 0, not {value}")
        parse_duration(self.shrink_time)
        files = _import_operators(self.operators, self.backend)
        return CheckSettings(
            seed=self.seed,
            check=self.check,
            allow=Allowances.parse(self.allow),
            prec=self.prec,
            prec16=self.prec16,
            repeat=self.repeat or _DEFAULTS.repeat,
            timeout=self.timeout,
            operator_files=files,
            check_strides=self.check_strides,
            standards=self._standards(),
        )

    def _standards(self) -> Standards | None:
        if not self.metrics:
            return None
        path = self.standards or SHIPPED_STANDARDS
        try:
            return Standards.from_toml(read_toml(path))
        except ValueError as error:
            raise UsageError(f"{path}: {error}; start from a copy of {SHIPPED_STANDARDS}") from None

    def selection(self) -> Selection:
        return Selection.parse(self.op, self.dtype)


#: For each key of a configuration file: the types that it takes, and whether it takes a list of them.
_KEYS: dict[str, tuple[tuple[type, ...], bool]] = {
    **dict.fromkeys(("targets", "op", "dtype", "allow", "operators"), ((str,), True)),
    **dict.fromkeys(("backend", "out", "check", "expect", "baseline", "standards"), ((str,), False)),
    **dict.fromkeys(("prec", "prec16", "timeout"), ((float, int), False)),
    **dict.fromkeys(("seed", "repeat", "jobs", "max-failures", "max-elements"), ((int,), False)),
    **dict.fromkeys(("shrink", "check-strides", "metrics"), ((bool,), False)),
    **dict.fromkeys(("shrink-time", "time"), ((str, int, float), False)),
}


def configure(**given: Any) -> Config:
    chosen = {name: value for name, value in given.items() if value is not None and value != []}
    if "standards" in chosen:
        chosen.setdefault("metrics", True)
    return replace(Config(), **{**_checked(*_project_table()), **chosen})


def default_out() -> Path:
    """The project's results folder, even if its other defaults are invalid."""
    table, path = _project_table()
    return path.parent / table["out"] if isinstance(table, dict) and type(table.get("out")) is str else DEFAULT_FOLDER


def _project_table() -> tuple[Any, Path]:
    """From the nearest `opconform.toml`, or `pyproject.toml` with a [tool.opconform], at or above this folder."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        own, shared = (Path(os.path.relpath(folder / name)) for name in ("opconform.toml", "pyproject.toml"))
        if own.is_file():
            table = read_toml(own)
            return _tool_table(table) if set(table) == {"tool"} else table, own
        mentions_us = shared.is_file() and b"opconform" in shared.read_bytes().replace(b"\0", b"")
        if mentions_us and (table := _tool_table(read_toml(shared))) is not None:
            return table, shared
        if (folder / ".git").exists():
            break
    return {}, Path()


def _tool_table(document: dict[str, Any]) -> Any:
    tools = document.get("tool")
    return tools.get("opconform") if isinstance(tools, dict) else None


def _checked(table: Any, path: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{path}: [tool.opconform] must be a table of options")
    values = {}
    for spelled, value in table.items():
        key = spelled.replace("_", "-")
        if key not in _KEYS:
            raise UsageError(f"{path}: unknown key {spelled!r}; {suggest(key, _KEYS)}")
        types, is_list = _KEYS[key]
        items = value if is_list and isinstance(value, list) else [value]
        if not all(type(item) in types for item in items):
            wanted = f"a list of {types[0].__name__}" if is_list else types[0].__name__
            raise UsageError(f"{path}: {spelled} takes {wanted}, not {value!r}")
        items = [_located(key, item, path.parent) for item in items]
        values[key.replace("-", "_")] = items if is_list else items[0]
    return values


def _located(key: str, value: Any, folder: Path) -> Any:
    """A path in the file is relative to the file."""
    if key in ("out", "expect", "operators", "standards"):
        return folder / value
    is_case_file = key == "targets" and value not in SUITES and "(" not in value
    if is_case_file or (key == "backend" and kernels_path(value)) or (key == "baseline" and not is_backend(value)):
        return str(folder / value)
    return str(value) if key in ("shrink-time", "time") else value


def _import_operators(files: list[Path], backend: str) -> tuple[str, ...]:
    from opconform.custom.files import import_operators

    import_operators(files, backend)
    return tuple(map(str, files))


def parse_time_limit(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except UsageError as error:
        raise UsageError(f"--time: {error}") from None
    if not seconds:
        raise UsageError(f"--time must be above 0, not {text}")
    return seconds


def parse_duration(text: str) -> float:
    """Seconds, from such as `90`, `90s`, `10m` or `1h30m`."""
    units = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
    part = r"(\d+(?:\.\d+)?)\s*(sec|min|[smh]?)\s*"
    lower = text.strip().lower()
    if len(lower) > 20 or not re.fullmatch(f"(?:{part})+", lower):
        raise UsageError(f"{text!r} is not a length of time; write it like 90s, 10m or 1h")
    return sum(float(amount) * units[unit] for amount, unit in re.findall(part, lower))
