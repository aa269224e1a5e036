import copy
import io
import os
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from sim_child import in_child, stderr_so_far

from opconform.simulator import Settings, install, is_installed, why_unavailable
from opconform.simulator.internals import without_convolution_libraries

IMAGE, VOLUME = (2, 4, 7, 6), (2, 4, 5, 4, 3)
OPERATORS = {
    "conv1d": (F.conv1d, (2, 4, 9), (3, 4, 3), (3,)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, padding="same"), IMAGE, (3, 4, 3, 3), (3,)),
    "conv3d": (F.conv3d, VOLUME, (3, 4, 2, 2, 2), (3,)),
    "conv_transpose2d": (F.conv_transpose2d, IMAGE, (4, 3, 3, 3), (3,)),
    "avg_pool1d": (lambda x: F.avg_pool1d(x, 5, 1), (2, 4, 19)),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 3, 1), VOLUME),
    "max_pool1d": (lambda x: F.max_pool1d(x, 5, 1), (2, 4, 19)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 1), IMAGE),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, (9, 4)), IMAGE),
    "global average": (lambda x: F.adaptive_avg_pool2d(x, 1), (2, 3, 61, 67)),
    "adaptive_max_pool3d": (lambda x: F.adaptive_max_pool3d(x, 7), VOLUME),
    "circular pad": (lambda x: F.pad(x, (6, 6, 7, 7), "circular"), IMAGE),
    "reflect pad": (lambda x: F.pad(x, (5, 5, 6, 6), "reflect"), IMAGE),
    "replicate pad": (lambda x: F.pad(x, (5,) * 6, "replicate"), VOLUME),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "nearest": (lambda x: F.interpolate(x, scale_factor=3), IMAGE),
    "bicubic": (lambda x: F.interpolate(x, (9, 4), mode="bicubic", antialias=True), IMAGE),
    "trilinear": (lambda x: F.interpolate(x, 7, mode="trilinear"), VOLUME),
    "grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), IMAGE, (2, 9, 9, 2)),
    "affine_grid": (lambda theta: F.affine_grid(theta, IMAGE, False), (2, 2, 3)),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@in_child
def test_operators_equal_contiguous_float32_rounded_once(dtype):
    install()
    torch.manual_seed(0)
    for name, (operator, *shapes) in OPERATORS.items():
        inputs = [torch.randn(shape).to(dtype) for shape in shapes]
        on_device = [channels_last(x).npu().requires_grad_() for x in inputs]
        on_cpu = [x.float().requires_grad_() for x in inputs]
        got = operator(*on_device)
        with without_convolution_libraries():  # as the simulator does for a small call
            expected = operator(*on_cpu)
            grad = torch.randn(expected.shape).to(dtype)
            expected_all = [expected, *torch.autograd.grad(expected, on_cpu, grad.float())]
        got_all = [got, *torch.autograd.grad(got, on_device, channels_last(grad).npu())]
        for got, expected in zip(got_all, expected_all):
            assert (got.device.type, got.dtype) == ("npu", dtype), name
            assert torch.equal(got.cpu(), expected.to(dtype)), name


@in_child
def test_group_norm_differentiates_a_bias_without_a_weight():
    install()
    bias = torch.zeros(4, device="npu", requires_grad=True)
    F.group_norm(torch.randn(IMAGE).npu(), 2, None, bias).sum().backward()
    assert bias.grad.tolist() == [84] * 4


@in_child
def test_views_keep_their_strides_and_share_memory():
    install()
    buffer = torch.arange(12.0).npu()
    view = buffer.as_strided((2, 3), (0, 2), 5)
    assert (view.stride(), view.storage_offset()) == ((0, 2), 5)
    buffer[7] = -1
    assert view.tolist() == [[5, -1, 9]] * 2


@in_child
def test_out_and_resize_rebind_the_tensor():
    install()
    x, out = torch.ones(1, 1, 4, 4, dtype=torch.half).npu(), torch.empty(0, dtype=torch.half, device="npu")
    assert torch.ops.aten.avg_pool2d.out(x, [2], out=out) is out
    assert out.tolist() == [[[[1, 1], [1, 1]]]]
    assert out.resize_(1000)[:4].tolist() == [1] * 4


@in_child
def test_operands_must_agree_in_device_and_dtype():
    install()
    x = torch.ones(1, 1, 3).npu()
    assert (x * torch.tensor(2.0))[torch.tensor([0])].sum().item() == 6
    with pytest.raises(RuntimeError, match="same device"):
        x + x.cpu()
    with pytest.raises(RuntimeError, match="type"):
        F.conv1d(x.half(), x)
    with pytest.raises(RuntimeError, match="one device"):
        x.to("npu:1")


@in_child
def test_modules_move_train_copy_and_save():
    install()
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 3, 3), torch.nn.BatchNorm2d(3)).half()
    weight = model[0].weight
    assert model.npu()[0].weight is weight
    with torch.autocast("npu"):
        model(torch.rand(IMAGE).half().to("npu", non_blocking=True)).sum().backward()
    assert weight.grad.is_npu
    assert model[1].running_mean.any()

    saved = io.BytesIO()
    torch.save(weight, saved)
    saved.seek(0)
    before = weight.tolist()
    copies = [copy.deepcopy(model)[0].weight, torch.load(saved), pickle.loads(pickle.dumps(weight))]
    weight.data.zero_()
    assert [(twin.is_npu, twin.tolist()) for twin in copies] == [(True, before)] * 3


@in_child
def test_an_error_in_a_backward_hook_is_raised():
    install()
    doubled = torch.ones(2, device="npu", requires_grad=True) * 2
    doubled.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        doubled.sum().backward()


@in_child
def test_conversions_are_limited_as_in_torch_npu():
    install()
    x = torch.ones(IMAGE).npu()
    assert x.double().dtype == x.half().double().dtype == torch.float32
    assert stderr_so_far().count("double") == 1
    with pytest.raises(RuntimeError, match="contiguous_format"):
        x.to(memory_format=torch.channels_last)


@in_child
def test_errors_come_late_and_stay():
    install(Settings(failing=("neg",)))
    result = -torch.ones(1).npu()
    for wait in (torch.npu.synchronize, result.cpu, result.item, torch.npu.synchronize):
        with pytest.raises(RuntimeError, match="failed in neg"):
            wait()
    os.environ["ASCEND_LAUNCH_BLOCKING"] = "1"
    with pytest.raises(RuntimeError, match="failed in neg"):
        result.neg()


@in_child
def test_a_fork_after_first_use_cannot_use_the_device():
    install()
    x = torch.ones(1).npu()
    if not (pid := os.fork()):
        with pytest.raises(RuntimeError, match="forked"):
            x + 1
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


@in_child
def test_install_is_explicit_repeatable_and_wins_over_a_broken_package(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so')")
    sys.path.insert(0, str(tmp_path))
    assert why_unavailable() is None
    assert not is_installed() and not hasattr(torch, "npu") and "torch_npu" not in sys.modules
    install(Settings(chip="Ascend910A"))
    install()
    import torch_npu

    assert torch_npu.npu is torch.npu
    assert torch.npu.get_device_name(0) == "Ascend910A"


@in_child
def test_another_device_in_the_slot_is_named():
    torch.utils.rename_privateuse1_backend("other")
    assert "'other' holds it" in why_unavailable()


def test_a_torch_without_the_entry_points_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_acc", raising=False)
    assert f"torch {torch.__version__} has no" in why_unavailable()


@in_child
def test_conveniences_that_need_an_allocator_or_float64():
    install()
    from torch.npu.amp import autocast

    assert torch.UntypedStorage(4, device="npu").device.type == "npu"
    assert torch.UntypedStorage(4).device.type == "cpu"
    with autocast():
        x = torch.npu.HalfTensor([1.5]) + torch.ones(1).half().pin_memory().npu(non_blocking=True)
    assert repr(x) == "tensor([2.5000], device='npu:0', dtype=torch.float16)"
    assert not stderr_so_far()
