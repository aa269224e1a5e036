"""Simulated, model-written faults of convolution, pooling and image operators, written without sight of the suite."""

import math

import torch
import torch.nn.functional as F

from opconform.operators.tricks import (
    HALVES,
    aligned_down,
    as_dense,
    backward_with,
    fit,
    forward_with,
    gradient_with,
    has_empty_tensor,
    has_tail,
    is_channels_last,
    is_transposed,
    output_with,
    without_tail,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


def _strides(call, rank):
    """A pool's strides, which default to its kernel."""
    return call.each("kernel_size" if call.stride in (None, (), []) else "stride", rank)


def _pads(call, rank):
    """A convolution's padding, with zeros for a named one."""
    return (0,) * rank if isinstance(call.padding, str) else call.each("padding", rank)


def _with_indices(call, change, when):
    """The right values, and the indices after `change`."""
    result = call.correct()
    if not when or not isinstance(result, tuple) or has_empty_tensor(call) or result[1].numel() == 0:
        return result
    return result[0], change(result[1]).contiguous()


# Convolutions


@fault("conv1d", kind="blind", witness="conv1d(f32[2,3,12], f32[4,3,4], padding='same')")
def blind_conv1d_same_pads_left_first(call):
    """With padding='same', the odd element of padding goes before the data instead of after it."""
    total = call.each("dilation", 1)[0] * (call.weight.shape[-1] - 1)
    sides = (total - total // 2, total // 2)
    when = call.padding == "same" and total % 2 == 1
    return forward_with(call, when=when, input=lambda x: F.pad(x, sides), padding=0)


@fault("conv1d", kind="blind", witness="conv1d(f32[1,1,66000], f32[1,1,3])")
def blind_conv1d_long_rows_end_at_65536(call):
    """The launch covers at most 65,536 output positions, and the rest stay zero."""
    return wrong_output(call, lambda y: zeroed(y, -1, 65536), when=True)


@fault("conv1d", kind="blind", witness="grad(conv1d(f32[2,3,10], f32[4,3,3]), transposed)")
def blind_conv1d_weight_gradient_assumes_dense_gradient(call):
    """The weight's gradient reads a length-major incoming gradient as if it were contiguous."""
    return backward_with(call, "weight", when=True, gradient=lambda g: as_dense(g) if is_transposed(g) else g)


@fault("conv2d", kind="blind", witness="conv2d(f32[1,3,8,8], f32[6,1,3,3], groups=3)")
def blind_conv2d_depthwise_multiplier_channel_order(call):
    """The depthwise kernel finds the input channel by remainder, not by quotient, which matters with a multiplier."""
    groups, filters = call.groups, call.weight.shape[0]

    def spoil(_):
        picked = call.input.detach().index_select(-3, torch.arange(filters, device=call.input.device) % groups)
        return output_with(call, input=picked, groups=filters)

    return wrong_output(call, spoil, when=groups > 1 and call.weight.shape[1] == 1 and filters > groups)


@fault("conv2d", kind="blind", witness="conv2d(f16[1,12,6,6].channels_last, f16[8,12,3,3])")
def blind_conv2d_nhwc_half_drops_channel_tail(call):
    """The 16-bit channels-last kernel loads eight input channels at a time and skips the remainder."""
    x = call.input
    when = x.dtype in HALVES and x.dim() == 4 and is_channels_last(x) and call.groups == 1 and has_tail(x.shape[1], 8)
    return forward_with(call, when=when, input=without_tail(1, 8))


@fault("conv2d", kind="blind", witness="conv2d(f32[1,4,5,5], f32[3,4,1,1], f32[3], padding=1)")
def blind_conv2d_pointwise_border_lacks_bias(call):
    """A padded 1x1 convolution is a matrix product followed by zero padding, so the border has no bias."""
    ph, pw = _pads(call, 2)
    when = call.weight.shape[2:] == (1, 1) and call.each("stride", 2) == (1, 1) and call.bias is not None and ph + pw
    return wrong_output(call, lambda _: F.pad(output_with(call, padding=0), (pw, pw, ph, ph)), when=when)


@fault("conv2d", kind="blind", witness="grad(conv2d(f32[1,2,11,11], f32[3,2,3,3], stride=2, dilation=2))")
def blind_conv2d_strided_dilated_input_gradient(call):
    """The input's gradient for a strided convolution, computed phase by phase, ignores the dilation."""
    when = any(s > 1 and d > 1 for s, d in zip(call.each("stride", 2), call.each("dilation", 2)))
    return backward_with(call, "input", when=when, dilation=1)


@fault("conv2d", kind="blind", witness="conv2d(f32[1,16,9,9], f32[16,16,3,3], padding=1)")
def blind_conv2d_winograd_partial_tile(call):
    """The Winograd path for 3x3 filters and 16 or more channels does not store the half tile of an odd width."""
    is_plain = call.each("stride", 2) == call.each("dilation", 2) == (1, 1) and call.groups == 1
    when = is_plain and call.weight.shape[2:] == (3, 3) and min(call.weight.shape[:2]) >= 16
    return wrong_output(call, without_tail(-1, 2), when=when)


@fault("conv2d", kind="blind", witness="conv2d(f32[1,4,6,6], f32[5,4,3,3].channels_last)")
def blind_conv2d_weight_format_follows_input(call):
    """A channels-last weight is read as contiguous if the input is contiguous."""
    return forward_with(call, when=call.input.is_contiguous() and is_channels_last(call.weight), weight=as_dense)


@fault("conv3d", kind="blind", witness="conv3d(f32[1,2,5,6,6], f32[3,2,3,3,3], padding=(0,1,1))")
def blind_conv3d_depth_offset_uses_height_padding(call):
    """The first depth of a window is computed with the height's padding."""
    pd, ph, pw = _pads(call, 3)
    moved = (0, 0, 0, 0, ph, 2 * pd)
    return forward_with(call, when=pd != ph, input=lambda x: F.pad(x, moved), padding=(0, ph, pw))


@fault("conv3d", kind="blind", witness="grad(conv3d(bf16[2,2,10,10,10], bf16[3,2,1,1,1], bf16[3]), uniform(0,1))")
def blind_conv3d_bias_gradient_atomics_in_half(call):
    """The bias's gradient is added up in the 16-bit output, one row of the incoming gradient at a time."""

    def summed(right, incoming):
        rows = incoming.float().sum(-1).movedim(-3, 0).flatten(1)
        total = torch.zeros_like(right)
        for row in rows.split(math.ceil(rows.shape[1] / 2048), 1):
            total = total + row.sum(1).to(right.dtype)
        return total

    return wrong_gradient(call, "bias", summed, when=call.input.dtype in HALVES)


@fault("conv_transpose1d", kind="blind", witness="conv_transpose1d(f32[1,2,6], f32[2,3,3], None, 2, 1, 1)")
def blind_conv_transpose1d_output_padding_is_appended(call):
    """The output padding is filled with the bias alone, although with padding some taps reach it."""
    extra = call.each("output_padding", 1)[0]

    def spoil(y):
        y[..., -extra:] = 0 if call.bias is None else call.bias.detach()[:, None]
        return y

    return wrong_output(call, spoil, when=extra > 0 and _pads(call, 1)[0] > 0)


@fault("conv_transpose2d", kind="blind", witness="conv_transpose2d(f32[1,4,4,4], f32[4,3,3,3], f32[6], groups=2)")
def blind_conv_transpose2d_groups_share_first_bias(call):
    """The bias pointer does not advance from group to group."""
    when = call.groups > 1 and call.bias is not None
    return forward_with(call, when=when, bias=lambda b: b[: call.weight.shape[1]].repeat(call.groups))


@fault("conv_transpose2d", kind="blind", witness="conv_transpose2d(f32[1,2,4,4], f32[2,3,2,2], f32[3], stride=3)")
def blind_conv_transpose2d_empty_phases_lack_bias(call):
    """With a stride larger than the kernel, the phases without taps are skipped and so get no bias."""

    def spoil(y):
        ones = {"input": torch.ones_like, "weight": torch.ones_like}
        return y.masked_fill(output_with(call, bias=None, **ones) == 0, 0)

    has_gaps = any(s > k for s, k in zip(call.each("stride", 2), call.weight.shape[2:]))
    return wrong_output(call, spoil, when=has_gaps and call.bias is not None)


@fault("conv_transpose3d", kind="blind", witness="grad(conv_transpose3d(f32[1,2,3,3,3], f32[2,2,2,2,2], dilation=2))")
def blind_conv_transpose3d_weight_gradient_depth_dilation(call):
    """The weight's gradient gathers along the depth without dilation."""
    dd, dh, dw = call.each("dilation", 3)
    pd, ph, pw = _pads(call, 3)
    _, eh, ew = call.each("output_padding", 3)

    def spoil(_, incoming):
        whole = F.pad(incoming, (0, 0, 0, 0, pd, pd))
        changes = {"dilation": (1, dh, dw), "padding": (0, ph, pw), "output_padding": (0, eh, ew)}
        return gradient_with(call, "weight", whole, **changes)

    return wrong_gradient(call, "weight", spoil, when=dd > 1)


# Pools


@fault("avg_pool1d", kind="blind", witness="avg_pool1d(f32[1,2,8], 3, 2, ceil_mode=True)")
def blind_avg_pool1d_overhang_counts_in_divisor(call):
    """With ceil_mode and count_include_pad, a window that overhangs the padding is divided by the whole kernel."""
    kernel, stride, padding = call.each("kernel_size", 1)[0], _strides(call, 1)[0], call.each("padding", 1)[0]

    def spoil(y):
        inside = min(kernel, call.input.shape[-1] + 2 * padding - (y.shape[-1] - 1) * stride)
        if inside < kernel:
            y[..., -1] = (y[..., -1].double() * inside / kernel).to(y.dtype)
        return y

    return wrong_output(call, spoil, when=call.ceil_mode and call.count_include_pad)


@fault("avg_pool2d", kind="blind", witness="grad(avg_pool2d(f32[1,3,6,6].channels_last, 3, 1, 1, False, False))")
def blind_avg_pool2d_nhwc_backward_counts_padding(call):
    """The channels-last backward kernel always counts the padding."""
    when = call.input.dim() == 4 and is_channels_last(call.input) and not call.count_include_pad
    return backward_with(call, "input", when=when, count_include_pad=True)


@fault("avg_pool2d", kind="blind", witness="avg_pool2d(f32[2,3,4,4], 4, divisor_override=3)")
def blind_avg_pool2d_global_path_ignores_divisor(call):
    """A window as large as the image is sent to a mean, which knows no divisor_override."""
    is_global = call.each("kernel_size", 2) == tuple(call.input.shape[-2:]) and call.each("padding", 2) == (0, 0)
    return forward_with(call, when=is_global and call.divisor_override is not None, divisor_override=None)


@fault("avg_pool3d", kind="blind", witness="grad(avg_pool3d(f32[1,2,6,4,4], (3,2,2), (1,2,2)))")
def blind_avg_pool3d_backward_overlap_test_omits_depth(call):
    """Backward stores instead of adding if windows do not overlap in height and width, whatever the depth does."""
    kernel, stride = call.each("kernel_size", 3), _strides(call, 3)

    def spoil(right, incoming):
        classes = math.ceil(kernel[0] / stride[0])
        windows = torch.arange(incoming.shape[-3], device=right.device)
        depths = torch.arange(right.shape[-3], device=right.device) + call.each("padding", 3)[0]
        last = (depths // stride[0]).clamp(max=incoming.shape[-3] - 1)
        total = torch.zeros_like(right)
        for each in range(min(classes, incoming.shape[-3])):
            part = gradient_with(call, "input", incoming.masked_fill((windows % classes != each)[:, None, None], 0))
            total = torch.where((last % classes == each)[:, None, None], part.to(right.dtype), total)
        return total

    when = stride[0] < kernel[0] and stride[1] >= kernel[1] and stride[2] >= kernel[2]
    return wrong_gradient(call, "input", spoil, when=when)


@fault("max_pool1d", kind="blind", witness="max_pool1d(f32[1,2,12].spikes(nan), 3, 1)")
def blind_max_pool1d_values_only_path_skips_nan(call):
    """Without indices the maximum is taken with fmax, which skips NaN."""
    when = not call.return_indices and call.input.isnan().any()
    return forward_with(call, when=when, input=lambda x: x.masked_fill(x.isnan(), -math.inf))


@fault("max_pool2d", kind="blind", witness="max_pool2d(f32[1,2,5,5].uniform(-2,-1), 2, ceil_mode=True)")
def blind_max_pool2d_ceil_overhang_is_zero(call):
    """What ceil_mode adds beyond the padding is filled with zeros, which beat negative values."""

    def spoil(y):
        rows, columns = output_shape_without_ceil()
        y[..., rows:, :].clamp_(min=0)
        y[..., columns:].clamp_(min=0)
        return y

    def output_shape_without_ceil():
        window = (call.each(name, 2) for name in ("kernel_size", "padding", "dilation"))
        axes = zip(call.input.shape[-2:], _strides(call, 2), *window)
        return [max(0, (n + 2 * p - d * (k - 1) - 1) // s + 1) for n, s, k, p, d in axes]

    return wrong_output(call, spoil, when=call.ceil_mode)


@fault("max_pool2d", kind="blind", witness="max_pool2d(f16[1,1,64,64], 2, return_indices=True)")
def blind_max_pool2d_indices_pass_through_half(call):
    """With float16 data the indices travel in a float16 register, so those above 2,048 are rounded."""
    last = math.prod(call.input.shape[-2:]) - 1
    when = call.input.dtype == torch.float16
    return _with_indices(call, lambda i: i.half().float().clamp(max=last).long(), when)


@fault("max_pool2d", kind="blind", witness="grad(max_pool2d(f32[1,2,6,6].ints(0,1), 2))")
def blind_max_pool2d_backward_feeds_every_tie(call):
    """For windows that tile the image, backward compares with the maximum, so every tied element gets the gradient."""
    kh, kw = call.each("kernel_size", 2)

    def spoil(right, incoming):
        def spread(y):
            return fit(y.repeat_interleave(kh, -2).repeat_interleave(kw, -1), right.shape)

        is_maximum = call.input.detach().double() == spread(output_with(call))
        return torch.where(is_maximum, spread(incoming), right)

    tiles = _strides(call, 2) == (kh, kw) and call.each("padding", 2) == (0, 0) and call.each("dilation", 2) == (1, 1)
    return wrong_gradient(call, "input", spoil, when=tiles)


@fault("max_pool3d", kind="blind", witness="max_pool3d(f32[1,2,4,4,6], 2, return_indices=True)")
def blind_max_pool3d_index_plane_is_width_squared(call):
    """The returned index takes a depth plane to hold width times width elements."""
    height, width = call.input.shape[-2:]
    plane = height * width
    return _with_indices(call, lambda i: i // plane * width * width + i % plane, height != width)


@fault("adaptive_avg_pool1d", kind="blind", witness="adaptive_avg_pool1d(f32[1,2,10], 4)")
def blind_adaptive_avg_pool1d_fixed_window(call):
    """Shrinking is lowered to a pool with one kernel and stride, which is right only for some lengths."""
    length, count = call.input.shape[-1], call.each("output_size", 1)[0]

    def spoil(_):
        stride = length // count
        return F.avg_pool1d(call.input.detach().double(), length - (count - 1) * stride, stride)

    return wrong_output(call, spoil, when=0 < count < length and length % count)


@fault("adaptive_avg_pool2d", kind="blind", witness="adaptive_avg_pool2d(f16[1,2,64,64].uniform(20,40), 1)")
def blind_adaptive_avg_pool2d_global_sum_overflows(call):
    """Global pooling stores its sum as float16 before it divides, so a large sum becomes infinite."""

    def spoil(y):
        total = call.input.detach().double().sum((-2, -1), keepdim=True).half()
        return torch.where(total.isinf(), total, y)

    return wrong_output(call, spoil, when=call.input.dtype == torch.float16 and call.each("output_size", 2) == (1, 1))


@fault("adaptive_avg_pool3d", kind="blind", witness="grad(adaptive_avg_pool3d(f32[1,2,2,4,4], (5,2,2)))")
def blind_adaptive_avg_pool3d_backward_two_windows(call):
    """Backward lets a depth belong to at most two windows, which is too few when the output is the larger."""
    depth = call.input.shape[-3]

    def spoil(right, incoming):
        count = incoming.shape[-3]
        if count <= depth:
            return right
        for at in range(depth):
            kept = zeroed(incoming, -3, at * count // depth + 2)
            right[..., at, :, :] = gradient_with(call, "input", kept)[..., at, :, :]
        return right

    return wrong_gradient(call, "input", spoil, when=True)


@fault("adaptive_max_pool3d", kind="blind", witness="adaptive_max_pool3d(f32[1,2,4,4,4].values(-inf), 2)")
def blind_adaptive_max_pool3d_starts_at_lowest_finite(call):
    """The running maximum starts at the lowest finite number, which a window of minus infinity returns."""
    when = call.input.is_floating_point()
    return wrong_output(call, lambda y: y.masked_fill(y == -math.inf, torch.finfo(y.dtype).min), when=when)


@fault("lp_pool2d", kind="blind", witness="lp_pool2d(f32[1,2,4,4].uniform(0.5,2), 1.5, 2)")
def blind_lp_pool2d_norm_type_is_an_integer(call):
    """The exponent is passed as an integer attribute."""
    p = call.norm_type
    return forward_with(call, when=math.isfinite(p) and p > 1 and p != int(p), norm_type=lambda p: float(int(p)))


@fault(
    "max_unpool2d",
    kind="blind",
    witness="max_unpool2d(f32[1,1,2,2], i64[1,1,2,2].values(0,2,10,13), 2, None, 0, (5,5))",
)
def blind_max_unpool2d_decodes_with_default_width(call):
    """An index is split into row and column by the default output width, even if output_size gives another."""
    kernel, stride, padding = call.each("kernel_size", 2)[1], _strides(call, 2)[1], call.each("padding", 2)[1]
    width = (call.input.shape[-1] - 1) * stride - 2 * padding + kernel

    def spoil(y):
        if width < 1 or width == y.shape[-1]:
            return y
        flat = y.flatten(-2)
        rows = math.ceil(flat.shape[-1] / width)
        return fit(F.pad(flat, (0, rows * width - flat.shape[-1])).unflatten(-1, (rows, width)), y.shape)

    return wrong_output(call, spoil, when=call.output_size is not None)


# Padding


@fault("pad", kind="blind", witness="pad(f32[2,3,5,5], (1,1,-1,2), value=1.5)")
def blind_pad_value_lost_when_also_cropping(call):
    """A constant pad that also crops takes a path that fills with zero."""
    when = call.mode == "constant" and call.value and min(call.pad, default=0) < 0
    return forward_with(call, when=when, value=None)


@fault("pad", kind="blind", witness="grad(pad(f32[1,2,5], (3,3), mode='reflect'))")
def blind_pad_reflect_backward_takes_one_mirror(call):
    """Backward adds the left mirror or else the right one, although an element can lie in both."""
    width = call.input.shape[-1] if call.input.dim() else 0
    left, right = (*call.pad, 0, 0)[:2]
    first, last = max(1, width - 1 - right), min(left, width - 2)
    end = left + 2 * (width - 1)
    when = call.mode == "reflect" and min(left, right) > 0 and first <= last
    return backward_with(call, "input", when=when, gradient=lambda g: zeroed(g, -1, end - last, end - first + 1))


@fault("pad", kind="blind", witness="pad(f32[1,2,4,5], (1,1,2,1), mode='circular')")
def blind_pad_circular_leaves_corners(call):
    """Circular padding copies each edge from the input, so the corners of the last two axes stay zero."""

    def spoil(y):
        left, _, top, _ = call.pad[:4]
        rows = torch.arange(y.shape[-2], device=y.device)[:, None] - top
        columns = torch.arange(y.shape[-1], device=y.device) - left
        height, width = call.input.shape[-2:]
        corner = ((rows < 0) | (rows >= height)) & ((columns < 0) | (columns >= width))
        return torch.where(corner, torch.zeros_like(y), y)

    return wrong_output(call, spoil, when=call.mode == "circular" and len(call.pad) >= 4)


@fault("pad", kind="blind", witness="pad(i64[1,2,5], (1,2), mode='replicate')")
def blind_pad_replicate_wide_integers_via_float(call):
    """Replicate padding has no integer kernel, so integers go through float32."""
    when = call.mode == "replicate" and call.input.dtype in (torch.int32, torch.int64)
    return wrong_output(call, lambda y: y.float(), when=when)


# Group normalisation


@fault("group_norm", kind="blind", witness="group_norm(f32[2,4,8,8].channels_last.normal(1000,1), 2)")
def blind_group_norm_nhwc_variance_by_squares(call):
    """The channels-last kernel takes the variance as the mean square less the squared mean, in float32."""
    x = call.input.detach()

    def spoil(_):
        groups = x.float().reshape(x.shape[0], call.num_groups, -1)
        mean = groups.mean(-1, keepdim=True)
        variance = (groups.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
        y = ((groups - mean) * (variance + call.eps).rsqrt()).reshape(x.shape[0], x.shape[1], -1)
        y = y if call.weight is None else y * call.weight.detach().float()[:, None]
        y = y if call.bias is None else y + call.bias.detach().float()[:, None]
        return y.reshape(x.shape)

    return wrong_output(call, spoil, when=is_channels_last(x) and x.dtype != torch.float64)


@fault("group_norm", kind="blind", witness="grad(group_norm(f32[130,4,3], 2, f32[4], f32[4]))")
def blind_group_norm_large_batch_weight_gradient(call):
    """Above 128 samples the weight's gradient comes from a tiled kernel that omits the last partial tile of 32."""
    batch = call.input.shape[0]
    return backward_with(call, "weight", when=batch > 128 and batch % 32, gradient=without_tail(0, 32))


@fault("group_norm", kind="blind", witness="group_norm(f16[2,4,3,3], 2, f16[4], f16[4])")
def blind_group_norm_half_pairs_straddle_channels(call):
    """The 16-bit kernel applies one channel's weight and bias to a pair of elements, even if a plane is odd."""
    x = call.input
    plane = math.prod(x.shape[2:])

    def spoil(y):
        shifted = {name: lambda t: None if t is None else t.roll(1) for name in ("weight", "bias")}
        other = output_with(call, **shifted).to(y.dtype).reshape(x.shape[0], call.num_groups, -1, plane)
        y.view(other.shape)[:, :, 1::2, 0] = other[:, :, 1::2, 0]
        return y

    is_paired = plane % 2 == 1 and plane > 1 and x.shape[1] // call.num_groups % 2 == 0
    when = x.dtype in HALVES and x.is_contiguous() and is_paired and call.weight is not None
    return wrong_output(call, spoil, when=when)


# Resizing and sampling


@fault("interpolate", kind="blind", witness="interpolate(f32[1,2,5,5], scale_factor=1.7, mode='bilinear')")
def blind_interpolate_bilinear_recomputes_scale(call):
    """Bilinear resizing takes its scale from the sizes, even when scale_factor was given."""

    def spoil(y):
        return output_with(call, size=tuple(y.shape[2:]), scale_factor=None, recompute_scale_factor=None)

    return wrong_output(call, spoil, when=call.mode == "bilinear" and call.scale_factor is not None)


@fault("interpolate", kind="blind", witness="grad(interpolate(f32[1,2,5,5], (8,7), mode='nearest-exact'))")
def blind_interpolate_nearest_exact_backward_is_nearest(call):
    """The backward pass of nearest-exact uses the index rule of nearest."""
    return backward_with(call, "input", when=call.mode == "nearest-exact", mode="nearest")


@fault("interpolate", kind="blind", witness="interpolate(f32[1,1,12,4], (4,8), mode='bicubic', antialias=True)")
def blind_interpolate_antialias_needs_both_axes_to_shrink(call):
    """Antialiasing is switched off unless both axes shrink."""

    def spoil(y):
        shrinks = all(new < old for new, old in zip(y.shape[2:], call.input.shape[2:]))
        return y if shrinks else output_with(call, antialias=False)

    return wrong_output(call, spoil, when=call.antialias and call.input.is_floating_point())


@fault("interpolate", kind="blind", witness="interpolate(f32[1,2,5,5], (1,4), mode='bilinear', align_corners=True)")
def blind_interpolate_aligned_single_output_takes_centre(call):
    """With align_corners, an axis resized to one element samples the centre instead of the first element."""

    def spoil(y):
        x = call.input.detach().double()
        for axis in range(2, y.dim()):
            if y.shape[axis] == 1:
                size = x.shape[axis]
                x = ((x.narrow(axis, (size - 1) // 2, 1) + x.narrow(axis, size // 2, 1)) / 2).expand_as(x)
        return output_with(call, input=x) if 1 in y.shape[2:] else y

    is_linear = call.mode in ("linear", "bilinear", "trilinear") and not call.antialias
    return wrong_output(call, spoil, when=is_linear and call.align_corners and call.input.is_floating_point())


@fault(
    "grid_sample",
    kind="blind",
    witness="grid_sample(f32[1,2,5,5], f32[1,3,3,2].values(-0.75,0.25,0.75), 'nearest', align_corners=True)",
)
def blind_grid_sample_nearest_rounds_ties_up(call):
    """Nearest sampling rounds a coordinate halfway between pixels up, not to the even one."""

    def nudged(grid):
        grid = grid.double()
        sizes = grid.new_tensor(call.input.shape[:1:-1])
        at = (grid + 1) / 2 * (sizes - 1) if call.align_corners else ((grid + 1) * sizes - 1) / 2
        return torch.where(at - at.floor() == 0.5, grid + 0.5 / sizes, grid)

    return forward_with(call, when=call.mode == "nearest", grid=nudged)


@fault(
    "grid_sample",
    kind="blind",
    witness="grid_sample(f32[1,2,5,5], f32[1,4,4,2].uniform(-6,6), 'bilinear', 'reflection')",
)
def blind_grid_sample_reflects_only_once(call):
    """A coordinate is reflected once and then clamped, which is wrong more than an image away."""
    when = call.padding_mode == "reflection" and (call.grid.abs() > 3).any()
    return forward_with(call, when=when, grid=lambda grid: grid.clamp(-3, 3))


@fault("grid_sample", kind="blind", witness="grad(grid_sample(f32[1,40,4,4], f32[1,3,3,2]))")
def blind_grid_sample_grid_gradient_one_warp_of_channels(call):
    """The grid's gradient is reduced over one warp, so channels after the 32nd add nothing."""
    return backward_with(call, "grid", when=call.input.shape[1] > 32, gradient=lambda g: zeroed(g, 1, 32))


@fault("affine_grid", kind="blind", witness="affine_grid(f32[2,3,4], (2,1,3,4,5), False)")
def blind_affine_grid_depth_always_aligned(call):
    """For volumes, the depth coordinate runs from -1 to 1 whatever align_corners says."""

    def stretched(theta):
        return theta.double() * theta.new_tensor([1, 1, call.size[2] / (call.size[2] - 1), 1], dtype=torch.float64)

    when = len(call.size) == 5 and call.size[2] > 1 and not call.align_corners
    return forward_with(call, when=when, theta=stretched)


# Moving data


@fault("pixel_shuffle", kind="blind", witness="pixel_shuffle(f32[1,8,3,3].channels_last, 2)")
def blind_pixel_shuffle_nhwc_depth_first_order(call):
    """The channels-last kernel splits channels as (row, column, channel), not as (channel, row, column)."""
    block = call.upscale_factor**2
    when = call.input.dim() == 4 and is_channels_last(call.input)
    return forward_with(call, when=when, input=lambda x: x.unflatten(1, (block, -1)).transpose(1, 2).flatten(1, 2))


@fault("channel_shuffle", kind="blind", witness="grad(channel_shuffle(f32[1,6,2,2], 2))")
def blind_channel_shuffle_backward_repeats_shuffle(call):
    """Backward applies the same shuffle again, not its inverse."""

    def spoil(_, incoming):
        return incoming.unflatten(1, (call.groups, -1)).transpose(1, 2).flatten(1, 2)

    return wrong_gradient(call, "input", spoil, when=True)


@fault("unfold", kind="blind", witness="unfold(f32[1,2,5,5].offset, 2)")
def blind_unfold_vector_loads_align_down(call):
    """Vector loads of a contiguous input drop the low bits of its address."""
    return forward_with(call, when=call.input.is_contiguous() and call.input.storage_offset(), input=aligned_down)


@fault("fold", kind="blind", witness="fold(f32[1,8,12], (5,6), 2, dilation=(2,2))")
def blind_fold_dilated_taps_lack_divisibility_test(call):
    """The gather along the width does not test that a distance is a multiple of the dilation."""
    dilation, kernel = call.each("dilation", 2)[1], call.each("kernel_size", 2)[1]

    def spoil(y):
        taps = torch.arange(call.input.shape[-2], device=y.device)[:, None] % kernel
        inner = output_with(call, input=lambda x: x.masked_fill(taps == kernel - 1, 0))
        return y + sum(fit(F.pad(inner, (shift, 0)), y.shape) for shift in range(1, dilation))

    return wrong_output(call, spoil, when=dilation > 1 and kernel > 1 and call.input.is_floating_point())


@fault("pixel_unshuffle", kind="blind", witness="pixel_unshuffle(f32[2,3,1,4,4], 2)")
def blind_pixel_unshuffle_one_batch_axis(call):
    """With several batch axes, the launch takes only the first for the batch and the remaining samples stay zero."""

    def spoil(y):
        return zeroed(y.flatten(0, -4), 0, y.shape[0]).view(y.shape)

    return wrong_output(call, spoil, when=call.input.dim() > 4)
