"""Runs `opconform test` as a user would, on files written for the occasion."""

import subprocess
import sys
from dataclasses import dataclass
from textwrap import dedent
from xml.etree import ElementTree

COMMAND = [sys.executable, "-m", "opconform", "test"]
HEADER = """\
import copy, os, time, unittest
import numpy as np
import torch
import torch.nn.functional as F
import torch_npu
from torch_npu.testing.testcase import TestCase, run_tests
from torch_npu.testing.common_utils import create_common_tensor
"""


@dataclass
class Run:
    code: int
    output: str
    #: By the test's own name: "passed", "failed", "skipped" or "strict", and what was said of it.
    tests: dict

    def status(self, name):
        return self.tests[name][0]

    def said(self, name):
        return self.tests[name][1]


def write(path, body, header=HEADER):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(header + dedent(body))
    return path


def opconform_test(folder, *arguments):
    junit = folder / "junit.xml"
    junit.unlink(missing_ok=True)
    command = [*COMMAND, "--junit", str(junit), *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else []
    tests = {case.get("name"): (case[0].get("type"), case[0].text) if len(case) else ("passed", "") for case in cases}
    assert "Traceback" not in done.stderr
    return Run(done.returncode, done.stdout + done.stderr, tests)
