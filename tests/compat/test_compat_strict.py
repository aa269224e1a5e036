"""`--strict`. A comment `# finds: KIND` marks each line that must be reported, and no other line may be."""

import re

import pytest
from compat_cli import opconform_test, write

pytestmark = pytest.mark.sim

PRELUDE = """
    from concurrent.futures import ThreadPoolExecutor

    def pair(*shape, grad=False):
        x = torch.randn(shape)
        return x.clone().requires_grad_(grad), x.npu().requires_grad_(grad)

    def pool(x):
        return F.avg_pool2d(x, 2)

    def check_close(a, b):
        assert torch.allclose(a, b.cpu(), atol=1e-4)

    class TestIt(TestCase):
"""
WEAK = """
        def test_constant(self):
            x, y = create_common_tensor([np.float16, 0, [2, 3, 4, 4]], 2, 2)
            self.assertRtolEqual(pool(x), F.avg_pool2d(y, 2).cpu())  # finds: constant input

        def test_empty(self):
            x = torch.empty(2, 3, 4, 4).half()
            check_close(F.pad(x, (1, 1)), F.pad(x.npu(), (1, 1)))  # finds: uninitialised input

        def test_numpy_empty(self):
            x = torch.from_numpy(np.empty((2, 3, 4, 4), np.float32))
            check_close(pool(x), torch.nn.AvgPool2d(2)(x.npu()))  # finds: uninitialised input

        def test_itself_through_numpy(self):
            _, y = pair(1, 2, 4, 4)
            a, b = (pool(y).cpu().numpy().astype(np.float16) for _ in "ab")
            self.assertRtolEqual(a, b)  # finds: self-comparison

        def test_same_result_twice(self):
            got = pool(pair(1, 2, 4, 4)[1])
            torch.testing.assert_close(got.cpu(), got.cpu())  # finds: self-comparison

        def test_itself_by_allclose(self):
            _, y = pair(1, 2, 4, 4)
            assert torch.allclose(pool(y), F.adaptive_avg_pool2d(y, 2), atol=1e-5)  # finds: self-comparison

        def test_cpu_twice(self):
            expected = pool(pair(1, 2, 4, 4)[0])
            self.assertRtolEqual(expected, expected)  # finds: self-comparison

        def test_gradients_of_the_device(self):
            a, b = (torch.arange(16.0).view(1, 4, 4).npu().requires_grad_() for _ in "ab")
            (pool(a) + pool(b)).sum().backward()
            self.assertRtolEqual(a.grad.cpu(), b.grad.cpu())  # finds: self-comparison

        def test_lengths(self):
            x, y = pair(1, 2, 4, 4)
            self.assertRtolEqual([pool(x), x], [pool(y)])  # finds: unequal lengths

        def test_nothing(self):  # finds: no comparison
            x, y = pair(1, 2, 4, 4)
            torch.allclose(pool(x), pool(y).cpu())

        def test_result_left_on_the_device(self):
            x, y = pair(1, 2, 4, 4)
            F.avg_pool2d(y, 2)  # finds: no comparison
            self.assertRtolEqual(pool(x), pool(x))

        def test_sized_constructors(self):
            x, z = torch.Tensor(2, 3, 4, 4), torch.npu.IntTensor(2, 3, 4, 4)
            later = torch.empty(2, 3, 4, 4)
            check_close(F.pad(x, (1, 1)), F.pad(x.npu(), (1, 1)))  # finds: uninitialised input
            check_close(F.pad(z.cpu(), (1, 1)), F.pad(z, (1, 1)))  # finds: uninitialised input

        def test_itself_by_difference(self):
            _, y = pair(1, 2, 4, 4)
            assert (pool(y) - pool(y)).abs().max().item() < 1e-5  # finds: self-comparison
            assert np.abs(pool(y).cpu().numpy() - pool(y).cpu().numpy()).max() < 1e-5  # finds: self-comparison

        def test_module_moved_in_place(self):
            on_cpu = torch.nn.Conv2d(2, 2, 3)
            on_npu = on_cpu.npu()
            on_npu(pair(1, 2, 4, 4)[1]).sum().backward()
            self.assertRtolEqual(on_cpu.weight.grad.cpu(), on_npu.weight.grad.cpu())  # finds: self-comparison

        def test_result_fetched_and_dropped(self):
            x, y = pair(1, 2, 4, 4)
            pool(y).cpu().numpy()
            self.assertRtolEqual(pool(x).numpy(), pool(x).numpy())  # finds: no comparison

        def test_device_forgotten(self):
            x, _ = pair(1, 2, 4, 4)
            self.assertRtolEqual(pool(x), pool(x).cpu())  # finds: no comparison

        def test_vacuous(self):  # finds: no comparison
            if not torch.npu.is_available():
                raise unittest.SkipTest("no device")
            self.assertTrue(True)

        def test_empty_loop(self):  # finds: no comparison
            for x in []:
                assert x
                self.assertTrue(x)
"""
SOUND = """
        def test_ones_as_gradient_weight_and_bias(self):
            results = []
            for x in pair(2, 4, 5, 5, grad=True):
                weight = torch.ones(4, 4, 1, 1, device=x.device, requires_grad=True)
                out = torch.nn.GroupNorm(2, 4).to(x.device)(F.conv2d(x, weight, x.new_zeros(4))).relu_()
                (out + x).backward(torch.ones_like(out))
                results.append([out, x.grad, weight.grad])
            self.assertRtolEqual(*results, 1e-3)

        def test_one_tensor_in_two_roles(self):
            grads = [torch.autograd.grad(F.conv2d(x, x, padding=1).sum(), x) for x in pair(2, 2, 3, 3, grad=True)]
            self.assertRtolEqual(*grads)

        def test_second_derivative(self):
            results = []
            for x in pair(2, 2, 4, 4, grad=True):
                first, = torch.autograd.grad(F.conv2d(x, x[:, :, :2]).square().sum(), x, create_graph=True)
                results.append(torch.autograd.grad(first.square().sum(), x))
            self.assertRtolEqual(*results, 1e-2)

        def test_empty_then_written(self):
            x, z = torch.empty(2, 3, 4, 4).uniform_(), torch.empty(2, 3, 4, 4)
            z.numpy()[:] = x.numpy()
            self.assertRtolEqual(pool(x), pool(z.npu()).cpu())

        def test_shape_only(self):
            self.assertEqual(pool(torch.empty(1, 4, 4).npu()).cpu().numpy().shape, (1, 2, 2))
            self.assertEqual(F.pad(torch.zeros(4).npu(), (1, 1)).dtype, torch.float32)

        def test_error_only(self):
            with self.assertRaises(RuntimeError):
                F.pad(torch.ones(1, 1, 2).npu(), (3, 3), "reflect")

        def test_constant_among_others(self):
            for x in (torch.zeros(1, 4, 4), torch.randn(1, 4, 4)):
                check_close(pool(x), pool(x.npu()))

        def test_constant_under_a_varied_gradient(self):
            gradient = torch.randn(1, 2, 2)
            xs = [torch.zeros(1, 4, 4, device=device, requires_grad=True) for device in ("cpu", "npu")]
            self.assertRtolEqual(*(torch.autograd.grad(pool(x), x, gradient.to(x.device)) for x in xs))

        def test_repeatable_and_right(self):
            x, y = pair(1, 2, 4, 4)
            first, second = pool(y).cpu().numpy(), pool(y).cpu().numpy()
            self.assertRtolEqual(first, second)
            np.testing.assert_allclose(first.astype(float), pool(x).numpy(), atol=1e-6)

        def test_reference_from_the_devices_input(self):
            y = torch.randn(1, 2, 4, 4, device="npu").sigmoid()
            self.assertRtolEqual(pool(y.cpu()).npu(), pool(y))

        def test_round_trip(self):
            y = pair(1, 4, 2, 2)[1].sigmoid()
            self.assertEqual(F.pixel_unshuffle(F.pixel_shuffle(y, 2), 2), y)

        def test_written_out_values(self):
            got = F.pad(torch.arange(2.0).npu(), (1, 0))
            self.assertRtolEqual(torch.tensor([0.0, 0, 1]).npu(), got)

        def test_gradient_comes_back_to_the_cpu(self):
            x = torch.randn(1, 4, 4, requires_grad=True)
            self.assertRtolEqual(*(torch.autograd.grad(pool(each).square().sum(), x) for each in (x, x.npu())))

        def test_gradients_from_hooks(self):
            seen = []
            for x in pair(1, 4, 4, grad=True):
                x.register_hook(lambda gradient: seen.append(gradient.cpu()))
                pool(x).sum().backward()
            self.assertRtolEqual(*seen)

        def test_has_a_gradient(self):
            _, y = pair(1, 4, 4, grad=True)
            pool(y).sum().backward()
            self.assertIsNotNone(y.grad)

        def test_fetched_by_assignment(self):
            (x, y), got = pair(1, 4, 4), torch.zeros(1, 2, 2)
            got[:] = pool(y)
            self.assertRtolEqual(pool(x), got)

        def test_checked_in_a_thread(self):
            x, y = pair(1, 4, 4)
            with ThreadPoolExecutor() as threads:
                threads.submit(lambda: self.assertRtolEqual(pool(x), pool(y).cpu())).result()

        def test_error_caught_by_hand(self):
            try:
                pool(torch.ones(1).npu())
            except Exception:
                return
            self.fail("no error")

        def test_warm_up(self):
            x, y = pair(1, 4, 4)
            pool(torch.empty(1, 4, 4).npu())
            self.assertRtolEqual(pool(x), pool(y))

        def test_constructors_with_data(self):
            for x in (torch.LongTensor([2, 3]), torch.Tensor((2, 3)), torch.zeros(1).new([2, 3])):
                self.assertEqual(F.pad(x.npu(), (1, 0)).tolist(), [0, 2, 3])
            self.assertEqual(F.pad(torch.full((4, 4), 127).npu(), (1, 0)).max().item(), 127)

        def test_results_that_differ(self):
            _, y = pair(1, 4, 4)
            self.assertFalse(torch.equal(pool(y), F.max_pool2d(y, 2)))
            self.assertTrue((F.max_pool2d(y, 2) - pool(y) >= 0).all())

        def test_same_last_step_on_the_device(self):
            x, y = pair(2, 4, 4)
            self.assertRtolEqual(torch.from_numpy(pool(x).numpy()).npu().sum(0), pool(y).sum(0))

        def test_same_last_step_on_the_cpu(self):
            x, y = pair(1, 4, 4)
            self.assertRtolEqual(pool(pool(x)), pool(torch.from_numpy(pool(y).cpu().numpy())))

        def test_transforms(self):
            x, y = pair(2, 1, 4, 4)
            for function in (torch.vmap(pool), torch.func.grad(lambda each: pool(each).square().sum())):
                self.assertRtolEqual(function(x), function(y))

        def test_lazy_and_traced_module(self):
            (x, y), layer = pair(1, 2, 4, 4), torch.nn.LazyConv2d(2, 3).npu()
            layer(y)
            got = torch.jit.trace(layer, torch.randn_like(y))(y)
            self.assertRtolEqual(layer.cpu()(x), got)

        def test_own_check(self):
            x, y = pair(1, 2, 4, 4)
            if (pool(x) - pool(y).cpu()).abs().max() > 1e-5:
                self.fail("differs")
"""
SLIPS = """
        def test_one_in_a_million(self):
            x, y = pair(1, 4, 500, 500)
            got = F.pad(y, (1, 1))  # finds: wrong
            self.assertRtolEqual(F.pad(x, (1, 1)), got)

        def test_gradient_never_compared(self):
            x, y = pair(1, 2, 4, 4, grad=True)
            got = F.avg_pool2d(y, 2)  # finds: wrong
            got.sum().backward()
            self.assertRtolEqual(pool(x), got)
"""
KERNELS = """
    def pad(input, pad):
        result = F.pad(input, pad)
        result[0, 2, 77, 5] += 1
        return result

    def avg_pool2d(input, kernel_size):
        return F.avg_pool2d(2 * input - input.detach(), kernel_size)
"""


def audit(folder, tests, *options):
    file = write(folder / "a.txt", PRELUDE + tests)
    run = opconform_test(folder, file.name, "--strict", *options)
    lines = enumerate(file.read_text().splitlines(), 1)
    marked = {(str(number), line.partition("# finds: ")[2]) for number, line in lines if "# finds: " in line}
    assert set(re.findall(r"^  a\.txt:(\d+): ([^:]+):", run.output, re.MULTILINE)) == marked, run.output
    assert f"{tests.count('def test_')} passed, 0 failed, 0 skipped" in run.output, run.output
    return run


def test_weak_tests_are_reported(tmp_path):
    run = audit(tmp_path, WEAK)
    assert run.code == 1
    assert {status for status, _ in run.tests.values()} == {"strict"}
    made = re.search(r"made at a\.txt:(\d+)", run.said("test_sized_constructors"))
    assert "torch.Tensor(" in (tmp_path / "a.txt").read_text().splitlines()[int(made[1]) - 1]


def test_sound_tests_stay_green(tmp_path):
    assert audit(tmp_path, SOUND).code == 0


def test_the_bounds_catch_what_the_test_lets_through(tmp_path):
    write(tmp_path / "kernels.py", KERNELS, "import torch.nn.functional as F\n")
    run = audit(tmp_path, SLIPS, "--backend", "kernels.py")
    assert run.code == 1
    assert "1 of 1004000 elements are wrong; worst at [0, 2, 77, 5]" in run.said("test_one_in_a_million")
    assert "gradient of input" in run.said("test_gradient_never_compared")


def test_a_slow_reference_is_no_timeout(tmp_path):
    slow = """
        def test_judged_slowly(self):
            from opconform.engine.judge import Judge
            verdict = Judge.verdict
            Judge.verdict = lambda *args: time.sleep(7) or verdict(*args)
            x, y = pair(1, 4, 4)
            self.assertRtolEqual(pool(x), pool(y))
"""
    assert audit(tmp_path, slow, "--timeout", 6).code == 0
