"""Finding, loading and isolating test files."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from compat_cli import COMMAND, opconform_test, write

UNITTEST_STYLE = """
    class TestKinds(TestCase):
        def test_module(self):
            layer = torch.nn.Conv2d(3, 4, 3)
            twin = copy.deepcopy(layer).npu()
            on_cpu, on_npu = create_common_tensor([np.float32, 3, [2, 3, 8, 8]], -1, 1)
            layer(on_cpu).sum().backward()
            twin(on_npu).sum().backward()
            self.assertRtolEqual(layer.weight.grad, twin.weight.grad.cpu())

        def test_mismatch(self):
            print("<&\\x1b[2J")
            self.assertRtolEqual(torch.zeros(3), torch.ones(3).npu())

        def test_vendor(self):
            torch_npu.npu_rms_norm(torch.ones(3).npu())

        def test_vendor_swallowed(self):
            with self.assertRaises(Exception):
                torch.ops.npu.npu_fast_gelu(None)

        def test_subtests(self):
            for size in (1, 2, 1):
                with self.subTest(size=size):
                    self.assertEqual(size, 1)

        def test_guard_ran(self):
            self.assertTrue(SET_UNDER_GUARD)

        def test_empty_is_finite(self):
            torch.full((64,), torch.inf)
            self.assertLess(torch.empty(64).abs().max(), 1)

        def test_closes_its_output(self):
            import sys
            sys.stdout.close()

        def test_vendor_method(self):
            torch.ones(3).npu().npu_confusion_transpose()

        def test_vendor_package(self):
            from torch_npu.contrib import transfer_to_npu

        def test_vendor_second_device(self):
            torch.ones(3).to("npu:1")

        def test_typo(self):
            torch.ones(3).npu().tranpose()

    def test_helper(left, right):
        return left == right

    class TestMixin:
        def test_mixed_in(self):
            self.assertEqual(self.size, 1)

    class TestMixed(TestMixin, TestCase):
        size = 1

    if __name__ == "__main__":
        SET_UNDER_GUARD = True
        run_tests()
"""
PYTEST_STYLE = """
    import pytest
    from neighbour import SIDE

    class TestPlain:
        @pytest.mark.parametrize("n", [1, 2])
        def test_shape(self, n, device):
            assert F.pad(torch.ones(SIDE, device=device), (n, n)).shape == (5,)

    @pytest.mark.skip(reason="not today")
    @pytest.mark.parametrize("name", ["a::b"])
    def test_marked(name):
        pass
"""
UNGUARDED = """
    class TestDying(TestCase):
        def test_a_abort(self):
            os.abort()

        def test_b_exit(self):
            os._exit(0)

        def test_c_interrupt(self):
            raise KeyboardInterrupt

        def test_d_survivor(self):
            self.assertEqual(torch.ones(1).npu().item(), 1)

    run_tests()
"""
HANGING = """
    def test_hang():
        open("started", "w").close()
        time.sleep(1000)

    def test_next():
        assert torch.npu.is_available()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write(folder / "suite" / "kinds[1].txt", UNITTEST_STYLE)
    write(folder / "suite" / "deep" / "test_plain.py", PYTEST_STYLE)
    write(folder / "suite" / "deep" / "neighbour.py", "SIDE = 3", "")
    write(folder / "suite" / "conftest.py", "import pytest\n@pytest.fixture\ndef device(): return 'npu'", "")
    write(folder / "suite" / "dying", UNGUARDED)
    write(folder / "suite" / "broken.txt", "def test_x(:\n")
    write(folder / "suite" / "test_exits.py", "raise SystemExit(0)")
    write(folder / "suite" / "notes.txt", "Not a test.", "")
    return opconform_test(folder, "suite")


@pytest.mark.sim
@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("test_module", "passed", ""),
        ("test_mismatch", "failed", "kinds[1].txt:20"),
        ("test_vendor", "skipped", "npu_rms_norm"),
        ("test_vendor_swallowed", "skipped", "npu_fast_gelu"),
        ("test_subtests", "failed", "AssertionError"),
        ("test_guard_ran", "passed", ""),
        ("test_empty_is_finite", "passed", ""),
        ("test_mismatch", "failed", "it printed:\n<&"),
        ("test_closes_its_output", "passed", ""),
        ("test_vendor_method", "skipped", "Tensor.npu_confusion_transpose"),
        ("test_vendor_package", "skipped", "torch_npu.contrib"),
        ("test_vendor_second_device", "skipped", "npu:1"),
        ("test_typo", "failed", "tranpose"),
        ("test_mixed_in", "passed", ""),
        ("test_marked[a::b]", "skipped", "not today"),
        ("test_shape[1]", "passed", ""),
        ("test_shape[2]", "failed", "test_plain.py:15"),
        ("test_a_abort", "failed", "SIGABRT"),
        ("test_b_exit", "failed", "status 0"),
        ("test_c_interrupt", "failed", "stopped"),
        ("test_d_survivor", "passed", ""),
        ("suite/broken.txt", "failed", "SyntaxError"),
        ("suite/test_exits.py", "failed", "exit(0)"),
    ],
)
def test_outcome(run, name, status, words):
    assert run.status(name) == status, run.output
    assert words in run.said(name)


@pytest.mark.sim
def test_summary(run):
    assert run.code == 1
    assert run.output.splitlines()[-1].startswith("7 passed, 9 failed, 6 skipped")
    assert "simulated" in run.output and "\x1b" not in run.output
    assert "session starts" not in run.output


@pytest.mark.sim
@pytest.mark.parametrize(
    ("keyword", "code", "words"),
    [("module or guard", 0, "2 passed, 0 failed"), ("vendor", 2, "every test was skipped"), ("a and", 2, "-k")],
)
def test_choosing_tests(tmp_path, keyword, code, words):
    run = opconform_test(tmp_path, write(tmp_path / "a.txt", UNITTEST_STYLE), "-k", keyword)
    assert run.code == code and words in run.output, run.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["."], "no tests found"),
        (["prose.txt"], "no tests found"),
        (["absent.py"], "cannot read absent.py"),
        (["prose.txt", "--timeout", "0"], "--timeout"),
        (["blank.py", "--junit", "blank.py"], "would overwrite"),
    ],
)
def test_bad_input(tmp_path, arguments, words):
    write(tmp_path / "prose.txt", "These are only words.", "")
    write(tmp_path / "blank.py", "", "")
    run = opconform_test(tmp_path, *arguments)
    assert run.code == 2 and words in run.output


@pytest.mark.sim
def test_a_hang_costs_one_test(tmp_path):
    run = opconform_test(tmp_path, write(tmp_path / "a.py", HANGING), "--timeout", 4)
    assert "timeout" in run.said("test_hang")
    assert run.status("test_next") == "passed"


@pytest.mark.sim
def test_interrupt_leaves_no_process(tmp_path):
    command = [*COMMAND, write(tmp_path / "a.py", HANGING), "--backend", "cpu"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "started").exists():
            assert process.poll() is None
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)  # handled as Ctrl-C, and never ignored in a background job
        assert process.wait() == 130
    _, alive = psutil.wait_procs(children, timeout=3)
    assert children and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("package", "words"),
    [
        ("import opconform.simulator as s; s.install()", "device: npu:0"),
        ("raise ImportError('libhccl.so')", "libhccl.so"),
    ],
)
def test_an_installed_torch_npu_is_used_if_it_works(tmp_path, monkeypatch, package, words):
    write(tmp_path / "site" / "torch_npu.py", package, "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    run = opconform_test(tmp_path, write(tmp_path / "a.txt", UNITTEST_STYLE), "-k", "test_module", "--strict")
    assert run.code == (2 if "ImportError" in package else 0) and words in run.output, run.output
    assert "was simulated" not in run.output


def test_neither_torch_nor_the_stand_in_leaks():
    code = "import sys, opconform.compat.command; assert 'torch' not in sys.modules; import torch_npu"
    assert (
        "No module named 'torch_npu'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr.decode()
    )
