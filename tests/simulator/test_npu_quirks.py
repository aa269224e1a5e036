"""The real driver, on a stand-in that is as awkward as torch_npu's source says."""

import ctypes
import os
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from cli_tools import opconform, results, stored, write_kernels
from sim_child import in_child

from opconform.backends import ascend
from opconform.backends.functions import Functions
from opconform.backends.npu import NpuBackend
from opconform.engine import dirt
from opconform.engine.check import check_case
from opconform.engine.settings import CheckSettings
from opconform.language import parse_case
from opconform.simulator import Settings, install
from opconform.simulator.state import state

CONV = "grad(conv2d(f16[1,16,4,4]{}, f16[2,16,3,3]))"


def driver(chip="Ascend910B1", **settings):
    install(Settings(chip=chip, quirks=True, **settings))
    return NpuBackend()


def check(backend, line):
    state.routes.clear()
    return check_case(parse_case(line), backend, CheckSettings())


def routes():
    return {route for _, route in state.routes}


@in_child
def test_only_a_case_that_asks_for_an_internal_format_gets_the_old_kernels():
    backend = driver()
    for layout, route in (("", "aclnn"), (".nc1hwc0", "aclop"), (".nhwc", "aclnn"), ("", "aclnn")):
        line = CONV.format(layout)
        result = check(backend, line)
        assert (result.status, routes()) == ("pass", {route})
        assert result.formats == ({"input": layout[1:]} if layout else None)
        assert ("allow_internal_format" in backend.script(parse_case(line).last).setup) == (route == "aclop")


@in_child
def test_a_910a_keeps_its_own_defaults_and_they_are_recorded():
    os.environ["TORCH_NPU_USE_COMPATIBLE_IMPL"] = "0"
    backend = driver("Ascend910A")
    assert (check(backend, CONV.format("")).status, routes()) == ("pass", {"aclop"})
    labelled = check(backend, CONV.format(".nhwc"))
    assert (labelled.status, labelled.formats) == ("pass", {"input": "nchw"})
    modes = {"jit_compile": True, "precision_mode": "allow_fp32_to_fp16", "inf_nan_mode": False}
    modes |= {"allow_internal_format": True, "TASK_QUEUE_ENABLE": "1", "TORCH_NPU_USE_COMPATIBLE_IMPL": "0"}
    assert modes.items() <= backend.describe().switches.items()


@in_child
def test_starting_launches_nothing():
    launched = []
    state.observer = launched.append
    switches = driver().describe().switches
    assert launched == [] and (switches["precision_mode"], switches["inf_nan_mode"]) == ("must_keep_origin_dtype", True)


@in_child
def test_declared_limits_are_unsupported():
    backend = driver()
    for line in (
        "interpolate(f32[1,16,4,4].nc1hwc0, 8, mode='nearest-exact')",
        "adaptive_max_pool2d(f32[1,16,5,5].nc1hwc0, 2)",
        "adaptive_avg_pool3d(f32[1,16,4,4,4].ndc1hwc0, 2)",
        "max_pool2d(f32[1,1,6,6], 2, dilation=2)",
        "max_pool2d(i8[1,1,6,6], 2)",
    ):
        assert check(backend, line).status == "unsupported", line
    assert check(backend, "rejects(max_pool2d(f32[1,1,2,2], 3, dilation=2))").status == "pass"
    assert check(driver("Ascend950"), "npu_convolution(f32[1,1,3,3], f32[1,1,1,1])").status == "unsupported"


def test_a_device_error_is_no_declared_limit():
    call = parse_case("max_pool2d(f32[1,1,6,6], 2, dilation=2)").last
    assert ascend.declared_limit(call, "error code is 507015\nEZ9999: the aicore execution is abnormal") is None


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910A"])
@in_child
def test_exactly_the_calls_that_run_on_the_cpu_in_silence_are_fallbacks(chip):
    backend, seen = driver(chip), set()
    unaware = Functions(lambda op: getattr(F, op), backend, "torch")
    for width, target in (
        (8, "(2,4)"),
        (100, "(2,2)"),
        (102, "(2,2)"),
        (2, "(2,80)"),
        (2, "(2,120)"),
        (999, "(2,8200)"),
    ):
        for mode in ("bilinear", "bicubic"):
            line = f"interpolate(f32[1,1,2,{width}], {target}, mode='{mode}', antialias=True)"
            for each in (line, f"grad({line})"):
                assert check(unaware, each).status == "pass"
                seen.add(on_cpu := "cpu" in routes())
                assert check(backend, each).status == ("fallback" if on_cpu else "pass"), each
    assert seen == ({True} if chip == "Ascend910A" else {True, False})


@in_child
def test_a_kernel_that_cann_lacks_is_a_fallback():
    backend, line = driver(), "interpolate(f32[1,1,4], 8, mode='nearest-exact')"
    ctypes.CDLL = lambda name: SimpleNamespace(aclnnUpsampleNearestExact1d=None)
    assert [check(backend, each).status for each in (line, f"grad({line})")] == ["pass", "fallback"]


@in_child
def test_a_python_warning_of_a_fallback_is_heard_every_time():
    def pool(*args):
        warnings.warn(
            "adaptive_max_pool3d is not supported by NPU currently. Now this kernel is running on CPU.", stacklevel=1
        )
        return F.adaptive_max_pool3d(*args)

    warnings.simplefilter("ignore")
    backend = Functions(lambda op: pool, driver(), "old CANN")
    assert [check(backend, "adaptive_max_pool3d(f32[1,2,2,2], 1)").status for _ in range(2)] == ["fallback"] * 2


@pytest.mark.parametrize(("compatible", "dtype"), [("0", "int8"), ("1", "int32")])
@in_child
def test_index_dtypes_are_reported_and_the_gradients_pass(compatible, dtype):
    os.environ["TORCH_NPU_USE_COMPATIBLE_IMPL"] = compatible
    backend = driver()
    assert f"torch.{dtype}," in check(backend, "grad(max_pool2d(f32[1,2,6,6], 2, return_indices=True))").reason
    assert "torch.int32," in check(backend, "grad(max_pool3d(f32[1,2,4,4], 2, return_indices=True))").reason
    assert check(backend, "grad(max_pool2d(f32[1,2,6,6], 2))").status == "pass"


@in_child
def test_float64_is_tried_where_the_vendor_lists_it():
    backend = driver()
    assert check(backend, "grad(pad(f64[2,3], (1,1)))").status == "pass"
    assert check(backend, "conv1d(f64[1,1,3], f64[1,1,1])").status == "unsupported"


@in_child
def test_a_closed_queue_fails_the_probe_though_it_synchronises():
    os.environ["TASK_QUEUE_ENABLE"] = "2"
    backend = driver()
    assert backend.is_sound()
    assert check(backend, "max_pool2d(i8[1,1,6,6], 2)").status == "unsupported"
    backend.synchronize()
    assert not backend.is_sound()


@in_child
def test_a_cast_hides_no_error_that_closed_the_queue():
    backend = driver()
    tensor = backend.place(torch.ones(2, 2))
    state.queue_is_closed = True
    with pytest.raises(RuntimeError, match="cannot hold"):
        backend.cast(tensor, "ndc1hwc0")


@in_child
def test_the_hosts_allocator_is_left_alone_on_a_device():
    calls = []
    dirt._mallopt = lambda option, value: calls.append(value)
    assert check(driver(), "pad(f32[2], (1,1))").status == "pass"
    assert not any(calls)


@pytest.mark.sim
def test_refusals_through_the_queue_spoil_no_other_case(tmp_path):
    line = "max_pool2d(T[1,c,6,6], 2) for c in (1, 2, 3) for T in (i8, f32, f16)"
    done = opconform(
        tmp_path, "run", line, "--backend", "sim:Ascend910B1", env={**os.environ, "TASK_QUEUE_ENABLE": "2"}
    )
    info = stored(tmp_path, "run.json")
    assert (done.returncode, info["counts"]) == (0, {"pass": 6, "unsupported": 3}), done.stdout
    assert info["switches"]["TASK_QUEUE_ENABLE"] == "2"


@pytest.mark.sim
def test_compiling_and_a_slow_start_are_no_hang(tmp_path):
    source = """
    from opconform.simulator import Settings, install
    install(Settings(chip="Ascend910A", quirks=True, start_seconds=2, compile_seconds=2))
    DEVICE, avg_pool2d = "npu", F.avg_pool2d
    """
    opconform(
        tmp_path, "run", "avg_pool2d(f32[1,1,4,4], 2)", "--backend", write_kernels(tmp_path, source), "--timeout", 1
    )
    assert results(tmp_path)[0]["status"] == "pass"
