"""Reads TOML, however an editor saved it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from opconform.errors import UsageError
from opconform.language.source import read_lines

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_lines(path, path), path)


def parse_toml(lines: list[str], path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads("\n".join(lines).removeprefix("\ufeff").replace("\xa0", " ").rstrip("\x1a"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
