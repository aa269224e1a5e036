"""Reads the snapshot of a release, and describes an installed opconform in the terms of that snapshot.

`record_release.py` runs this module under the release itself, so it imports nothing from opconform at the top.
"""

import dataclasses
import inspect
import json
import lzma
import shutil
from pathlib import Path

SNAPSHOT = Path(__file__).parent / "ef950f7"
SUITES = ("smoke", "standard", "models", "torch-npu", "huge")
#: Stands for the folder in which the release ran, wherever it wrote an absolute path.
PROJECT = "/path/to/project"
#: Python files are stored under this suffix, so that no formatter changes them.
STORED_PYTHON = ".py.txt"


def read_text(name):
    data = (SNAPSHOT / name).read_bytes()
    return (lzma.decompress(data) if name.endswith(".xz") else data).decode()


def read_json(name):
    return json.loads(read_text(name))


def unpack_project(folder):
    """Put a user's files, and all that the release wrote beside them, into `folder`."""
    shutil.copytree(SNAPSHOT / "project", folder, dirs_exist_ok=True)
    for path in [each for each in folder.rglob("*") if each.is_file()]:
        text = path.read_text(encoding="utf-8").replace(PROJECT, str(folder))
        path.unlink()
        path.with_name(path.name.replace(STORED_PYTHON, ".py")).write_text(text, encoding="utf-8")
    return folder


def parameters(function):
    """The name, kind and default of each. The default is None where there is none, and otherwise its text."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else _default_text(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _default_text(value):
    return repr(value) if isinstance(value, (type(None), bool, int, float, str, tuple)) else "..."


def attributes(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return sorted(name for name in {*dir(kind), *(each.name for each in fields)} if not name.startswith("_"))


def commands():
    """For each command, and for "" the program itself: its flags and its arguments, with what each one takes."""
    import typer.main

    from opconform.cli.app import app

    program = typer.main.get_command(app)
    return {name: _flags(command) for name, command in {"": program, **program.commands}.items()}


def _flags(command):
    found = {}
    for position, each in enumerate(each for each in command.params if each.param_type_name == "argument"):
        found[f"argument {position + 1}"] = "values" if each.nargs == -1 else "value"
    for each in command.params:
        if each.param_type_name == "option":
            takes = "nothing" if each.is_flag else "values" if each.multiple else "value"
            found |= dict.fromkeys((*each.opts, *each.secondary_opts), takes)
    return found


def pytest_options():
    """The plugin's options with their actions, and its ini keys with their types."""
    from opconform.pytest_plugin import pytest_addoption

    found = {}

    class Parser:
        def getgroup(self, *_):
            return self

        def addoption(self, name, action="store", **_):
            found[name] = action

        def addini(self, name, *_, type=None, **__):
            found[name] = type

    pytest_addoption(Parser())
    return found


def verdict(result):
    return [str(result.status), result.symptom and str(result.symptom), result.tensor]
