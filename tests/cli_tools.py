"""Runs the command line as a user would."""

import json
import subprocess
import sys
import textwrap
import time

COMMAND = [sys.executable, "-m", "opconform"]
PRELUDE = "import os, sys, time\nimport torch\nimport torch.nn.functional as F\n"


def opconform(folder, *args, **options):
    return subprocess.run(
        [*COMMAND, *map(str, args)], cwd=folder, capture_output=True, text=True, timeout=600, check=False, **options
    )


def start(folder, *args, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, args)], cwd=folder, **pipes, **options)


def write_kernels(folder, source, name="kernels.py"):
    (folder / name).write_text(PRELUDE + textwrap.dedent(source))
    return name


def results(folder, out="opconform-results"):
    return [json.loads(line) for line in (folder / out / "results.jsonl").read_text().splitlines()]


def statuses(folder, out="opconform-results"):
    return {result["case"]: result["status"] for result in results(folder, out)}


def stored(folder, name, out="opconform-results"):
    return json.loads((folder / out / name).read_text())


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)
