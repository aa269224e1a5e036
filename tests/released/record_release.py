"""Writes the snapshot in `ef950f7/`. It has to run under that release, and not under the current code:

mkdir OLD && git archive ef950f7 | tar -x -C OLD
PYTHONPATH=OLD/src python tests/released/record_release.py [PART ...]

Without a PART it writes them all. The users' files in `ef950f7/project/` are its input.
"""

import json
import lzma
import os
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from pkgutil import resolve_name

from released_tools import (
    PROJECT,
    SNAPSHOT,
    STORED_PYTHON,
    SUITES,
    attributes,
    commands,
    parameters,
    pytest_options,
    read_text,
    unpack_project,
    verdict,
)

import opconform
from opconform.language import parse_case, read_cases

RELEASE = Path(opconform.__file__).parents[2]
OFFERED = {
    "opconform": opconform.__all__,
    "opconform.backends.base": ["Backend", "Unsupported", "Fallback", "Description", "Script"],
    "opconform.backends.clock": ["untimed"],
    "opconform.errors": ["BackendUnavailable", "UsageError", "CaseError"],
    "opconform.simulator": ["install", "Settings", "why_unavailable", "is_installed"],
    "opconform.faults.library": ["get_variant", "tagged", "correct_kernel", "faults", "alternatives"],
    "opconform.cases.model": ["Call", "TensorSpec", "Grad", "Fill"],
    "opconform.numerics.allowances": ["Allowances"],
    "opconform.results.model": ["Worst"],
    "opconform.language": ["parse_case"],
    "opconform.language.files": ["HEADER"],
    "opconform.cli.main": ["main"],
}
#: Users get these from opconform and never make one.
HANDED_OUT = {"Outcome", "Status"}
#: Of these, only the constructors were offered: their methods took the engine's own types.
ONLY_MADE = {"Exact", "SumOfTerms", "Ulps"}
KERNELS_FILES = (
    "buggy_kernels",
    "correct_kernels",
    "mychip",
    "fused_conv_relu",
    "operators",
    "not_in_place",
    "named_out",
)
#: A name for each stored script, and the backend and the case of the run that writes it.
SCRIPTS = {
    "fault": ("sim:upsample-bilinear-nc1hwc0-corners-not-aligned", None),
    "fault_gradient": ("sim:avg-pool3d-dx-ceil-mode-dropped", None),
    "npu_format": ("npu_kernels.py", "max_pool2d(f16[1,18,4,4].nc1hwc0, 2)"),
}


def write(name, text):
    path = SNAPSHOT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        lzma.compress(text.encode(), preset=9 | lzma.PRESET_EXTREME) if name.endswith(".xz") else text.encode()
    )


def write_json(name, table):
    """One line for each key."""
    write(name, "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in table.items()) + "\n}\n")


def command(*args, status=0):
    done = subprocess.run([sys.executable, "-m", "opconform", *args], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def sample(suite, count, operators=None):
    """Up to `count` small cases of each operator."""
    lines, chosen = read_text(f"suites/{suite}.txt.xz").splitlines(), defaultdict(list)
    random.Random(0).shuffle(lines)
    for line in lines:
        case = parse_case(line)
        op, size = case.last.op, sum(each.numel for call in case.calls for each in call.all_tensors.values())
        if len(chosen[op]) < count and (operators is None or (op in operators and size < 20_000)):
            chosen[op].append(line)
    return [line for op in sorted(chosen) for line in chosen[op]]


def suites():
    for suite in SUITES:
        write(f"suites/{suite}.txt.xz", "".join(sorted(command("list", suite).splitlines(keepends=True))))


def copies():
    for path in (RELEASE / "expectations").glob("*.toml"):
        write(f"expectations/{path.name}.xz", path.read_text())
    for name in ("buggy_kernels.py", "fused_conv_relu.py", "fused_conv_relu.cases"):
        write(f"project/{name.replace('.py', STORED_PYTHON)}", (RELEASE / "examples" / name).read_text())


def names():
    from opconform.cli.config import _KEYS

    from opconform.faults.library import alternatives, faults

    found = {}
    for module, offered in OFFERED.items():
        for name in offered:
            value = resolve_name(path := f"{module}:{name}")
            found[path] = _parameters(value) if name not in HANDED_OUT else None
            if isinstance(value, type) and name not in ONLY_MADE:
                inherited = {*dir(str), *dir(Exception)} if issubclass(value, (str, Exception)) else ()
                for each in attributes(value):
                    if each not in inherited:
                        found[f"{path}.{each}"] = _parameters(getattr(value, each, None))
    write_json("python_names.json", found)
    write_json("commands.json", commands())
    write_json("options.json", {"pytest": pytest_options(), "project": sorted(_KEYS)})
    write_json("kernels.json.xz", {each.name: [each.ops, each.witness] for each in (*faults(), *alternatives())})


def _parameters(value):
    try:
        return parameters(value)
    except (TypeError, ValueError):  # it is not callable, or is an exception without a constructor of its own
        return None


def features():
    from opconform.expectations.conditions import spelled
    from opconform.expectations.patterns import _features

    calls = [call for line in sample("standard", 40) + sample("models", 5) for call in parse_case(line).calls]
    table = {call.text: {name: spelled(each) for name, each in _features(call).items()} for call in calls}
    write_json("features.json.xz", table)


def runs():
    from opconform.faults.library import get_variant

    options = ("-j", "1", "--shrink-time", "5m")
    shutil.rmtree("results", ignore_errors=True)
    Path("expectations.toml").unlink(missing_ok=True)
    command("run", "red.cases", "--backend", "kernels.py", "--out", "results", *options, status=1)
    command("expect", "results")
    kept = [Path("expectations.toml"), *Path("results").glob("*.json*"), *Path("results/repro").glob("*.py")]
    Path("scripts").mkdir(exist_ok=True)
    for name, (backend, line) in SCRIPTS.items():
        line = line or get_variant(backend.removeprefix("sim:")).witness
        command("run", line, "--backend", backend, "--out", name, *options, status=1)
        (script,) = Path(name, "repro").glob("*.py")
        kept.append(script.replace(f"scripts/{name}.py"))
    shutil.rmtree(SNAPSHOT / "project/results", ignore_errors=True)
    for path in kept:
        write(f"project/{str(path).replace('.py', STORED_PYTHON)}", path.read_text().replace(os.getcwd(), PROJECT))


def verdicts():
    from opconform.specs import SPECS

    table, built_in = {}, set(SPECS)
    for name in KERNELS_FILES:
        module = runpy.run_path(f"{name}.py")
        if Path(f"{name}.cases").exists():
            lines = [case.id for case, *_ in read_cases(Path(f"{name}.cases"))]
        elif name == "mychip":
            lines = sample("smoke", 4, built_in)
        else:
            lines = sample("standard", 40 if name == "buggy_kernels" else 12, built_in & set(module))
        backend = (
            module["MyChip"]() if name == "mychip" else {key: each for key, each in module.items() if key in SPECS}
        )
        table[name] = {line: verdict(opconform.check(line, backend)) for line in lines}
    write_json("verdicts.json.xz", table)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (suites, copies, names, features, runs, verdicts)}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(unpack_project(Path(folder).resolve()))
            parts[part]()
