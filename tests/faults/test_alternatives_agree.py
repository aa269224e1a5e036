"""Each alternative computes what torch does, so an alarm on one of them is the judge's mistake."""

import math
import random
import re

import pytest
import torch
from derivatives import second_derivatives

from opconform.declaration.registry import get_operator
from opconform.faults.library import alternatives, correct_kernel
from opconform.operators import algorithms

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

#: The operators with windows, whose arguments are drawn here. `test_every_operator.py` has the others' alternatives.
DRAWN = re.compile(r"conv|(avg|max)_pool|grid|interpolate|upsample|pad|group_norm|pixel_")
VARIANTS = {variant.name: variant for variant in alternatives() if all(map(DRAWN.search, variant.ops))}
each_variant = pytest.mark.parametrize("name", VARIANTS)
DRAWS = 150


def several(rng, rank, *choices):
    return rng.choice(choices) if rng.random() < 0.4 else tuple(rng.choices(choices, k=rank))


def data(*shape):
    values = torch.randn(shape, dtype=torch.float64)
    return values.mT.contiguous().mT if len(shape) > 2 and shape[-1] % 2 else values


def image(rng, channels, rank, unbatched=True):
    batch = rng.choice([(1,), (2,), (3,), () if unbatched else (2,)]) if rng.random() < 0.97 else (0,)
    return data(*batch, channels, *rng.choices((1, 2, 5, 7, 8, 11), k=rank))


def conv_arguments(rng, op):
    rank = rng.choice((2, 3)) if op == "npu_convolution" else int(op[-2])
    groups, channels, filters = rng.choices((1, 2, 3), k=3)
    args = {"input": image(rng, groups * channels, rank), "groups": groups, "padding": several(rng, rank, 0, 1, 2)}
    kernel = (3,) * rank
    if rng.random() < 0.6:
        kernel = rng.choices((1, 2, 3, 4), k=rank)
        args.update(stride=several(rng, rank, 1, 1, 2, 3), dilation=several(rng, rank, 1, 1, 2))
    if "transpose" in op:
        args.update(weight=data(groups * channels, filters, *kernel), output_padding=several(rng, rank, 0, 0, 1))
    else:
        args.update(weight=data(groups * filters, channels, *kernel))
        if op != "npu_convolution" and rng.random() < 0.3:
            args["padding"] = rng.choice(("same", "valid"))
    return {**args, "bias": rng.choice((None, data(groups * filters)))}


def pool_arguments(rng, op):
    rank = int(op[-2])
    args = {"input": image(rng, 2, rank)}
    if "max" in op:
        args["return_indices"] = rng.random() < 0.4
    if "adaptive" in op:
        return {**args, "output_size": several(rng, rank, 1, 2, 3, 7, 13)}
    args.update(kernel_size=several(rng, rank, 1, 2, 3, 4), padding=several(rng, rank, 0, 0, 1))
    args.update(stride=rng.choice((None, several(rng, rank, 1, 2, 3))), ceil_mode=rng.random() < 0.5)
    if "max" in op:
        # torch's backward writes out of bounds for a window that misses the input, which takes padding and dilation
        return {**args, "dilation": several(rng, rank, 1, 2) if args["padding"] == 0 else 1}
    args["count_include_pad"] = rng.random() < 0.5
    return {**args, "divisor_override": rng.choice((None, None, 3, -2))} if rank > 1 else args


def resize_arguments(rng, op):
    rank = 2 if op == "upsample_bilinear" else rng.choice((1, 2, 2, 3))
    args = {"input": image(rng, 2, rank, unbatched=False)}
    if rng.random() < 0.5:
        args["size"] = several(rng, rank, 1, 2, 4, 8, 16)  # no nearest coordinate is rounded
    else:
        args["scale_factor"] = several(rng, rank, 0.5, 0.737, 1.0, 1.613, 2.0)
    if op in ("interpolate", "upsample"):
        weighted = [("linear", "bilinear", "trilinear")[rank - 1]] * 2 + ["bicubic", "lanczos"] * (rank == 2)
        args["mode"] = rng.choice(["nearest", "nearest-exact", "area", *weighted])
        if args["mode"] in weighted:
            args["align_corners"] = rng.random() < 0.4
            if op == "interpolate":
                args["antialias"] = rank == 2 and rng.random() < 0.6
                args["recompute_scale_factor"] = "size" not in args and rng.random() < 0.3
                if args["antialias"] and (get_operator(op).output_shape({"size": None, **args})[-1] == 1):
                    args["antialias"] = False  # torch is wrong there; see test_antialiases_into_a_single_column
    return args


def grid_arguments(rng, op):
    rank, aligned = rng.choice((2, 2, 3)), rng.random() < 0.5
    x = image(rng, 2, rank, unbatched=False)
    if op == "affine_grid":
        return {"theta": data(len(x), rank, rank + 1), "size": tuple(x.shape), "align_corners": aligned}
    grid = data(len(x), *rng.choices((1, 3, 4), k=rank), rank) * rng.choice((0.5, 3))
    mode, padding = rng.choice(("nearest", "bilinear", "bicubic")), rng.choice(("zeros", "border", "reflection"))
    return {"input": x, "grid": grid, "mode": mode, "padding_mode": padding, "align_corners": aligned}


def pad_arguments(rng, op):
    rank, mode = rng.choice((1, 2, 3)), rng.choice(("constant", "reflect", "replicate", "circular"))
    x = data(2, 2, *rng.choices((4, 5, 7), k=rank))
    args = {"input": x, "pad": tuple(rng.choices((-1, 0, 1, 2, 3), k=2 * rank))}
    return {**args, "mode": mode} if op == "pad" and mode != "constant" else {**args, "value": rng.choice((0, 3))}


def norm_arguments(rng, op):
    groups, width = rng.choice((1, 2, 3)), rng.choice((3, 4))
    affine = {name: rng.choice((None, data(groups * width))) for name in ("weight", "bias")}
    x = image(rng, groups * width, rng.randrange(4), unbatched=False)
    return {"input": x + 1, "num_groups": groups, **affine, "eps": rng.choice((1e-3, 0.5))}


def shuffle_arguments(rng, op):
    factor, batch = rng.choice((1, 2, 3)), rng.choice(((), (2,), (2, 3)))
    if op == "pixel_shuffle":
        return {"input": data(*batch, 2 * factor**2, 3, 2), "upscale_factor": factor}
    return {"input": data(*batch, 2, 3 * factor, 2 * factor), "downscale_factor": factor}


ARGUMENTS = {
    "conv": conv_arguments,
    "pool": pool_arguments,
    "grid": grid_arguments,
    "interpolate": resize_arguments,
    "upsample": resize_arguments,
    "pad": pad_arguments,
    "group_norm": norm_arguments,
    "shuffle": shuffle_arguments,
}


def calls(name, count):
    rng = random.Random(name)
    torch.manual_seed(0)
    for _ in range(count):
        op = rng.choice(VARIANTS[name].ops)
        yield op, next(draw for word, draw in ARGUMENTS.items() if word in op)(rng, op)


def converted(args, dtype):
    return {key: value.to(dtype) if torch.is_tensor(value) else value for key, value in args.items()}


def outcome(kernel, args, backward=True):
    """The outputs, then the gradients."""
    leaves = {key: value.detach().requires_grad_(backward) for key, value in args.items() if torch.is_tensor(value)}
    result = kernel(**{**args, **leaves})
    outputs = list(result) if isinstance(result, tuple) else [result]
    if not backward or not outputs[0].numel():
        return outputs
    gradient = torch.arange(outputs[0].numel()).sin().reshape(outputs[0].shape).to(outputs[0].dtype)
    return [*outputs, *torch.autograd.grad(outputs[0], list(leaves.values()), gradient)]


def compare(name, op, args, tolerance, backward=True, keep=None):
    """Whether torch accepts the call. The alternative must then agree, and otherwise raise as well."""
    kernel = VARIANTS[name].kernels()[op]
    try:
        expected = outcome(correct_kernel(op), args, backward)
    except (RuntimeError, ValueError) as refusal:
        with pytest.raises(type(refusal)):
            outcome(kernel, args, backward)
        return False
    shown = {key: tuple(value.shape) if torch.is_tensor(value) else value for key, value in args.items()}
    torch.testing.assert_close(
        outcome(kernel, args, backward)[:keep],
        expected[:keep],
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda message: f"{op} {shown}: {message}",
    )
    return True


@each_variant
def test_agrees_with_torch_in_float64_by_its_own_algorithm(name, monkeypatch):
    declined = []
    monkeypatch.setattr(algorithms.NotApplicable, "__init__", lambda self: declined.append(self))
    accepted = sum(compare(name, op, args, 1e-10) for op, args in calls(name, DRAWS))
    assert accepted - len(declined) >= DRAWS // 6


@each_variant
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float16, 1e-2)], ids=["f32", "f16"])
def test_stays_close_in_lower_precision(name, dtype, tolerance):
    backward = dtype == torch.float32 or "max-pool" not in name  # halves have ties
    keep = None if backward else 1
    assert sum(compare(name, op, converted(args, dtype), tolerance, backward, keep) for op, args in calls(name, 20))


@each_variant
def test_keeps_non_finite_inputs_where_torch_does(name):
    for count, (op, args) in enumerate(calls(name, 20)):
        if "input" in args:
            x = args["input"]
            args["input"] = x.masked_fill(torch.rand(x.shape) < 0.03, (math.nan, math.inf, -math.inf)[count % 3])
        compare(name, op, args, 1e-10, backward=False, keep=1)


@pytest.mark.parametrize("name", ["max-pool-last-tie", "pad-gather", "shuffle-slices", "resize-nearest-integer"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=["u8", "i64"])
def test_moves_integers_exactly(name, dtype):
    for op, args in calls(name, 30):
        args["input"] = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, args["input"].shape, dtype=dtype)
        compare(name, op, args, 0, backward=False, keep=1)


@pytest.mark.parametrize("name", ["pad-gather", "shuffle-slices"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.float8_e5m2], ids=["bool", "e4m3", "e5m2"])
def test_moves_booleans_and_float8_exactly(name, dtype):
    compared = 0
    for op, args in calls(name, 30):
        args["input"] = args["input"].clamp(min=0).to(dtype)
        try:
            expected = getattr(torch.nn.functional, op, torch.constant_pad_nd)(**args)
        except RuntimeError:
            continue
        for kernel in (VARIANTS[name].kernels()[op], correct_kernel(op)):
            got = kernel(**args)
            assert (got.dtype, got.float().tolist()) == (dtype, expected.float().tolist())
        compared += 1
    if not compared:
        pytest.skip("this torch has no such kernel")


@pytest.mark.parametrize("name", [name for name in VARIANTS if name.startswith("group-norm")])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def test_takes_a_half_input_with_float32_parameters(name, dtype):
    torch.manual_seed(0)
    args = {"input": torch.randn(2, 6, 5).to(dtype), "num_groups": 3, "weight": torch.randn(6), "bias": torch.randn(6)}
    got = outcome(VARIANTS[name].kernels()["group_norm"], args)
    assert [each.dtype for each in got] == [dtype, dtype, torch.float32, torch.float32]
    torch.testing.assert_close(got, outcome(correct_kernel("group_norm"), args))


@each_variant
def test_has_torchs_second_derivatives(name):
    compared = 0
    for op, args in calls(name, 30):
        try:
            expected = second_derivatives(correct_kernel(op), args)
        except (RuntimeError, ValueError):
            continue
        torch.testing.assert_close(second_derivatives(VARIANTS[name].kernels()[op], args), expected)
        compared += 1
    if not compared and name == "grid-sample-gather":
        pytest.skip("this torch has no second derivative of grid_sample")
    assert compared >= 5


@pytest.mark.parametrize("name", ["resize-matrices", "resize-lerp"])
def test_rounds_resized_bytes(name):
    x = torch.randint(256, (2, 3, 7, 9), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    got = VARIANTS[name].kernels()["interpolate"](x, (11, 5), mode="bilinear")
    assert got.dtype == torch.uint8
    assert (got - correct_kernel("interpolate")(x.double(), (11, 5), mode="bilinear")).abs().max() < 0.501


@pytest.mark.parametrize(
    ("name", "shares"), [("max-pool-last-tie", [0, 0, 1, 0]), ("max-pool-shared-ties", [0.5, 0, 0.5, 0])]
)
def test_ties_go_another_way_than_in_torch(name, shares):
    x = torch.tensor([[2.0, 1, 2, 0]], requires_grad=True)
    VARIANTS[name].kernels()["max_pool1d"](x, 4).sum().backward()
    assert x.grad.tolist() == [shares]


def test_antialiases_into_a_single_column():
    """torch's CPU kernel repeats its first row here, so the expected values are written out."""
    ramp = torch.arange(4.0).reshape(1, 1, 4, 1)
    got = VARIANTS["resize-matrices"].kernels()["interpolate"](ramp, (8, 1), mode="bilinear", antialias=True)
    assert got.flatten().tolist() == [0, 0.25, 0.75, 1.25, 1.75, 2.25, 2.75, 3]


def test_a_sum_in_order_rounds_after_every_term():
    assert algorithms.sum_in_order(torch.tensor([2.0**24, 1, 1, 1, 1]), 0).item() == 2**24


def test_a_transform_does_not_spread_an_infinite_gradient():
    x, gradient = torch.ones(1, 1, 8, requires_grad=True), torch.tensor([[[math.inf, 0, 0, 0, 0, 0, 1]]])
    VARIANTS["conv-fft"].kernels()["conv1d"](x, torch.ones(1, 1, 2)).backward(gradient)
    assert x.grad.flatten().tolist() == [math.inf, math.inf, 0, 0, 0, 0, 1, 1]


def test_refuses_mixed_dtypes_as_torch_does():
    with pytest.raises(RuntimeError):
        VARIANTS["conv-im2col"].kernels()["conv1d"](torch.ones(1, 1, 4), torch.ones(1, 1, 2).half())
