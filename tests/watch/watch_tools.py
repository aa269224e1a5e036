"""Programs to watch, and ways to read what came of it."""

import textwrap

from cli_tools import opconform, results

PRELUDE = """\
import os, signal, sys, time
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
"""


def write_program(folder, source, name="program.py"):
    (folder / name).write_text(PRELUDE + textwrap.dedent(source))
    return name


def watch(folder, source, *options):
    return opconform(folder, "watch", "-j", 1, *options, write_program(folder, source))


def failing_layers(folder):
    return list(dict.fromkeys(each.get("module") for each in results(folder) if each["status"] == "wrong"))
