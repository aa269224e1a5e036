"""Kernels files that behave as a device does, and count their starts."""

import textwrap

from cli_tools import opconform, write_kernels

COUNTS_STARTS = """
with open("starts", "a") as log:
    log.write("x")
    log.flush()
    number = log.tell()
"""


def pads(stop, start=1):
    return f"pad(f32[n], (1,1)) for n in range({start}, {stop})"


def run_on(folder, source, *arguments, **options):
    kernels = write_kernels(folder, COUNTS_STARTS + textwrap.dedent(source))
    return opconform(folder, "run", *arguments, "--backend", kernels, **options)


def starts(folder):
    return len((folder / "starts").read_text())
