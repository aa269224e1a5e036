"""The Python names, commands, options and library kernels of the release are all still there."""

from importlib.metadata import entry_points
from pkgutil import resolve_name

import pytest
from released_tools import attributes, commands, parameters, pytest_options, read_json

from opconform.faults.library import alternatives, faults
from opconform.language import parse_line
from opconform.runs.config import configure

NAMES = read_json("python_names.json")
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("path", NAMES)
def test_a_python_name_imports_and_takes_the_same_arguments(path):
    module, _, name = path.partition(":")
    owner, _, attribute = name.rpartition(".")
    if owner:
        assert attribute in attributes(resolve_name(f"{module}:{owner}"))
    else:
        resolve_name(path)
    if (then := NAMES[path]) is None:
        return
    now = {name: (kind, default) for name, kind, default in parameters(resolve_name(path))}
    positional = [name for name, kind, _ in then if kind in BY_POSITION]
    assert list(now)[: len(positional)] == positional
    for name, kind, default in then:
        kind_now, default_now = now.pop(name)
        assert kind_now == kind
        assert default in (None, default_now)  # a required parameter may gain a default
    assert [name for name, (_, default) in now.items() if default is None] == [], "new parameters need defaults"


def test_the_errors_keep_their_bases():
    from opconform.backends.base import Unsupported
    from opconform.errors import BackendUnavailable, CaseError, UsageError

    assert issubclass(CaseError, UsageError) and issubclass(BackendUnavailable, UsageError)
    assert issubclass(Unsupported, NotImplementedError)


def test_the_entry_points_remain():
    backends = {each.name for each in entry_points(group="opconform.backends")}
    assert backends >= {"sim", "onnxruntime", "openvino", "inductor"}
    assert entry_points(group="console_scripts")["opconform"].value == "opconform.cli.main:main"
    assert entry_points(group="pytest11")["opconform"].value == "opconform.pytest_plugin"


@pytest.mark.parametrize(("command", "flags"), read_json("commands.json").items())
def test_a_command_keeps_its_flags_and_arguments(command, flags):
    now = commands()[command]
    assert {name: now.get(name) for name in flags} == flags


def test_pytest_keeps_its_options():
    then, now = read_json("options.json")["pytest"], pytest_options()
    assert {name: now.get(name) for name in then} == then


def test_a_project_file_keeps_its_keys(tmp_path, monkeypatch):
    values = {"seed": 3, "repeat": 3, "jobs": 3, "timeout": 3, "prec": 0.5, "prec16": 0.5, "shrink": "false"}
    keys = read_json("options.json")["project"]
    (tmp_path / "opconform.toml").write_text("".join(f"{key} = {values.get(key, repr('5s'))}\n" for key in keys))
    monkeypatch.chdir(tmp_path)
    config = configure()
    assert (config.seed, config.shrink, config.shrink_time) == (3, False, "5s")


def test_the_library_keeps_its_faults_and_alternatives():
    now = {each.name: each for each in (*faults(), *alternatives())}
    then = read_json("kernels.json.xz")
    assert sorted(then.keys() - now.keys()) == []
    for name, (ops, witness) in then.items():
        assert set(now[name].kernels()) >= set(ops), name
        assert now[name].is_fault == (witness is not None), name
        assert witness is None or parse_line(witness)
