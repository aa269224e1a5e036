"""Counts how many of Ascend/op-plugin's tests for our five families pass under `opconform test`.

    python benchmarks/op_plugin_tests.py CHECKOUT [--part I/N] [OPTION ...]

Other options go to `opconform test`.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from pathlib import Path

FAMILIES = re.compile(r"conv|pool|pad|group_norm|upsample|grid|shuffle")
#: Names that match by accident: packed RNN sequences, and a detector's box pooling.
OTHERS = re.compile(r"padded_sequence|packed_sequence|ps_roi")


def select(checkout: Path) -> list[Path]:
    """From the tests of torch's operators; `test_custom_ops` holds those of the vendor's own."""
    files = [file for file in checkout.glob("test/test_*_ops/test_*.py") if file.parent.name != "test_custom_ops"]
    chosen = [file for file in files if FAMILIES.search(file.name) and not OTHERS.search(file.name)]
    return sorted(file.relative_to(checkout) for file in chosen)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a clone of Ascend/op-plugin")
    parser.add_argument("--part", default="1/1", metavar="I/N", help="run every Nth file, from the Ith")
    arguments, options = parser.parse_known_args()
    part = re.fullmatch(r"(\d+)/(\d+)", arguments.part)
    if not part or not 1 <= int(part[1]) <= int(part[2]):
        parser.error(f"--part takes I/N with 1 <= I <= N, not {arguments.part!r}")
    if not (selected := select(arguments.checkout)):
        parser.error(f"{arguments.checkout} holds none of op-plugin's tests")
    files = selected[int(part[1]) - 1 :: int(part[2])]
    print(f"{len(files)} of {len(selected)} files", flush=True)
    command = [sys.executable, "-m", "opconform", "test", "--backend", "sim", *options, *map(str, files)]
    return subprocess.run(command, cwd=arguments.checkout, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
