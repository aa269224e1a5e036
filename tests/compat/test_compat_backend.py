"""`--backend`: the NPU's calls, and only those, reach someone's kernels."""

import pytest
from compat_cli import opconform_test, write

pytestmark = pytest.mark.sim

KERNELS = """
    import os
    import torch
    import torch.nn.functional as F

    conv2d, max_pool2d, interpolate = F.conv2d, F.max_pool2d, F.interpolate

    def pad(input, pad, mode="constant", value=None):
        return F.pad(input, pad, mode, 1 if value == 7 else value)

    def upsample_bilinear(input, size=None, scale_factor=None):
        return F.interpolate(input, size, scale_factor, "bilinear")

    def avg_pool1d(input, kernel_size):
        return F.avg_pool1d(input.detach(), kernel_size)

    def avg_pool2d(input, kernel_size):
        return F.avg_pool2d(2 * input - input.detach(), kernel_size)

    def adaptive_avg_pool2d(input, output_size):
        return F.adaptive_avg_pool2d(input.as_strided(input.shape, torch.empty(input.shape).stride()), output_size)

    def pixel_shuffle(input, upscale_factor):
        os.abort()

    def pixel_unshuffle(input, downscale_factor):
        return F.pixel_unshuffle(input.mul_(2) / 2, downscale_factor)
"""
TESTS = """
    from concurrent.futures import ThreadPoolExecutor
    from torch.utils.checkpoint import checkpoint

    W = torch.randn(4, 4, 3, 3)

    class TestRouted(TestCase):
        def both(self, function, backward=False):
            x = torch.randn(2, 4, 6, 6, requires_grad=backward)
            y = x.detach().npu().requires_grad_(backward)
            expected, got = function(x), function(y)
            self.assertRtolEqual(expected, got)
            if backward:
                expected.square().sum().backward()
                got.square().sum().backward()
                self.assertRtolEqual(x.grad, y.grad)

        def test_gradient(self):
            self.both(lambda x: F.max_pool2d(F.conv2d(x, W.to(x.device)), 2, return_indices=True)[0], True)

        def test_vendor_name(self):
            self.both(lambda x: torch_npu.npu_convolution(x, W.to(x.device), None, [1, 1], [0, 0], [1, 1], 1))

        def test_other_names(self):
            self.both(lambda x: F.upsample_nearest(torch.constant_pad_nd(x, (1, 2), 3), 5))

        def test_out(self):
            def padded(x):
                out = x.new_zeros(1)
                torch._C._nn.reflection_pad2d(x, [1, 1, 2, 0], out=out)
                return out
            self.both(padded)

        def test_rejection(self):
            with self.assertRaisesRegex(RuntimeError, "Padding size"):
                F.pad(torch.ones(1, 1, 2).npu(), (3, 3), "reflect")

        def test_wrong_value(self):
            self.both(lambda x: torch.constant_pad_nd(x, (1, 2), 7))

        def test_own_name_first(self):
            self.both(lambda x: F.upsample_bilinear(x, 9))

        def test_wrong_gradient(self):
            self.both(lambda x: F.avg_pool2d(x, 2), True)

        def test_strides_arrive(self):
            self.both(lambda x: F.adaptive_avg_pool2d(x.transpose(2, 3), 3))

        def test_no_kernel(self):
            self.both(lambda x: F.group_norm(x, 2))

        def test_no_kernel_hides_nothing(self):
            self.both(lambda x: F.pad(F.group_norm(x, 2), (1, 1), value=7))

        def test_no_backward(self):
            self.both(lambda x: F.avg_pool1d(x[0], 2), True)

        def test_no_counterpart(self):
            self.both(lambda x: F.fractional_max_pool2d(x, 2, 2, _random_samples=x.new_zeros(*x.shape[:2], 2)))

        def test_crash(self):
            self.both(lambda x: F.pixel_shuffle(x, 2))

        def test_mutation(self):
            self.both(lambda x: F.pixel_unshuffle(x, 2))

        def test_thread(self):
            with ThreadPoolExecutor() as threads:
                self.both(lambda x: threads.submit(F.pad, x, (1, 2), value=7).result())

        def test_checkpoint(self):
            self.both(lambda x: checkpoint(lambda y: F.max_pool2d(y, 2).sin(), x, use_reentrant=False), True)

        def test_recomputation(self):
            self.both(lambda x: checkpoint(F.avg_pool2d, x, 2, use_reentrant=True), True)

        def test_torchscript(self):
            self.both(torch.jit.script(torch.nn.MaxPool2d(2)))

        def test_vmap(self):
            self.both(torch.vmap(torch.nn.MaxPool2d(2)))

        def test_unrelated(self):
            self.both(torch.relu)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routed")
    write(folder / "kernels.py", KERNELS, "")
    write(folder / "a.py", TESTS)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return opconform_test(folder, "a.py", "--backend", "kernels.py")


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("gradient", "passed", ""),
        ("vendor_name", "passed", ""),
        ("other_names", "passed", ""),
        ("out", "passed", ""),
        ("rejection", "passed", ""),
        ("wrong_value", "failed", "absolute error"),
        ("own_name_first", "failed", "absolute error"),
        ("wrong_gradient", "failed", "x.grad"),
        ("strides_arrive", "failed", "absolute error"),
        ("no_kernel", "skipped", "no function group_norm"),
        ("no_kernel_hides_nothing", "failed", "absolute error"),
        ("no_backward", "skipped", "no backward"),
        ("no_counterpart", "skipped", "fractional_max_pool2d"),
        ("thread", "failed", "absolute error"),
        ("checkpoint", "passed", ""),
        ("recomputation", "failed", "x.grad"),
        ("torchscript", "skipped", "TorchScript"),
        ("vmap", "skipped", "torch.func"),
        ("crash", "failed", "SIGABRT"),
        ("mutation", "failed", "changed its input"),
    ],
)
def test_outcome(run, name, status, words):
    assert run.status(f"test_{name}") == status, run.output
    assert words in run.said(f"test_{name}")


def test_passes_without_the_backend_are_counted(run):
    assert "Of the passed tests, 1 sent no call to kernels.py" in run.output


def test_correct_kernels_pass_the_same_file_under_strict(folder):
    run = opconform_test(folder, "a.py", "--backend", "cpu", "--strict")
    assert run.code == 0 and "18 passed, 0 failed, 3 skipped" in run.output, run.output


@pytest.mark.parametrize(("backend", "words"), [("kernels.py", "no test sent a call"), ("absent.py", "cannot read")])
def test_a_run_that_never_reaches_the_backend_is_an_error(folder, backend, words):
    run = opconform_test(folder, "a.py", "--backend", backend, "-k", "unrelated")
    assert run.code == 2 and words in run.output
