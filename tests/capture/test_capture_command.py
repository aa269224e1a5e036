import signal
import subprocess
import sys

import pytest

from opconform.language import read_cases

START = "import os, signal, sys, torch\npad = lambda n: torch.nn.functional.pad(torch.ones(n), (1, 1))\n"


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def capture(folder, *arguments):
    return python(folder, "-m", "opconform", "capture", "-o", "a.cases", *arguments)


def sizes(folder):
    return sorted(case.last.input.numel for case, _ in read_cases(folder / "a.cases"))


@pytest.mark.parametrize("program", [["tool/main.py"], ["-m", "tool.main"]])
def test_the_program_sees_what_python_would_give_it(tmp_path, program):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "main.py").write_text(
        "import sys, __main__\n"
        "print(sys.argv, sys.path, __name__, __file__, __package__, vars(__main__) is globals())\n"
    )
    arguments = [*program, "-o", "x", "--help", "--", ""]
    assert capture(tmp_path, *arguments).stdout == python(tmp_path, *arguments).stdout != ""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(7)", 7),
        ("torch.ones(2) @ torch.ones(3)", 1),
        ("signal.signal(signal.SIGINT, signal.default_int_handler); signal.raise_signal(signal.SIGINT)", 130),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("old = signal.signal(15, lambda *a: callable(old) and old(*a)); signal.raise_signal(15)", 0),
        ("signal.raise_signal(signal.SIGKILL)", -signal.SIGKILL),
    ],
)
def test_any_ending_leaves_the_cases_and_passes_its_status_on(tmp_path, ending, status):
    (tmp_path / "main.py").write_text(f"{START}os.chdir('..')\npad(2)\n{ending}\n")
    done = capture(tmp_path, "main.py")
    assert done.returncode == status and sizes(tmp_path) == [2]
    assert "capturing" not in done.stderr and "intercept" not in done.stderr


def test_late_threads_and_exit_handlers_count_and_forked_children_do_not(tmp_path):
    (tmp_path / "main.py").write_text(
        f"{START}import atexit, threading\n"
        "if not os.fork():\n    pad(9)\n    sys.exit()\nos.wait()\natexit.register(pad, 3)\n"
        "threading.Thread(target=lambda: (threading.main_thread().join(), pad(4))).start()\n"
    )
    done = capture(tmp_path, "main.py")
    assert done.returncode == 0 and sizes(tmp_path) == [3, 4] and done.stderr.count("Captured 2 cases") == 1
    assert "processes that the program started" in done.stderr


def test_registered_operators_are_captured_by_name_and_replay(tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops" / "mine.py").write_text(
        "import opconform\n"
        "exact = {'bound': opconform.Exact(), 'output_shape': lambda input: input.shape}\n"
        "opconform.register_operator('shift', lambda input, by=1: input.roll(by, -1), **exact)\n"
        "opconform.register_operator('relu', lambda input: input.relu(), **exact)\n"
        "opconform.register_operator('unused', lambda input: input.neg(), **exact)\n"
    )
    (tmp_path / "main.py").write_text(
        "import torch\n"
        "library = torch.library.Library('my', 'DEF')\n"
        "library.define('shift(Tensor input, int by=1) -> Tensor')\n"
        "library.impl('shift', lambda input, by=1: input.roll(by, -1), 'CompositeImplicitAutograd')\n"
        "torch.nn.ReLU()(torch.ops.my.shift(torch.ones(3, requires_grad=True), 2)).sum().backward()\n"
    )
    done = capture(tmp_path, "--operators", "ops/mine.py", "main.py")
    assert "Captured 6 cases" in done.stderr and "registered unused:" in done.stderr
    assert "grad(shift(f32[3].values(1), by=2), values(1))" in (tmp_path / "a.cases").read_text()
    replay = "run a.cases --operators ops/mine.py --backend cpu --jobs 1"
    assert "6 pass" in python(tmp_path, "-m", "opconform", *replay.split()).stdout


def test_a_foreign_file_or_a_missing_script_is_refused_before_anything_runs(tmp_path):
    (tmp_path / "main.py").write_text("print('ran')\n")
    (tmp_path / "a.cases").write_text("mine\n")
    for script, cause in (("main.py", "--force"), ("mian.py", "cannot read")):
        done = capture(tmp_path, script)
        assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
    assert (tmp_path / "a.cases").read_text() == "mine\n"
