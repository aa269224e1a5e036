"""Simulated, model-written faults for eight operator families, written without sight of the suite."""

import math

import torch
from torch import Tensor

from opconform.operators.tricks import (
    HALVES,
    aligned_down,
    as_dense,
    backward_with,
    dense_if,
    fit,
    forward_with,
    gradient_with,
    has_empty_tensor,
    has_tail,
    is_channels_last,
    is_transposed,
    output_with,
    truncated,
    without_tail,
    wrapped,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault

SDPA = "scaled_dot_product_attention"


def _length(tensor, dim):
    return tensor.shape[dim] if tensor.dim() else 1


def _is_last(tensor, dim):
    return tensor.dim() > 0 and dim % tensor.dim() == tensor.dim() - 1


def _dims(call):
    """The reduced axes, in order."""
    rank, dim = call.input.dim(), call.dim
    dims = (dim,) if isinstance(dim, int) else tuple(dim or range(rank))
    return sorted(each % rank for each in dims) if rank else []


def _count(call):
    return math.prod(call.input.shape[each] for each in _dims(call))


def _reduction(call):
    if call.size_average is None and call.reduce is None:
        return call.reduction
    return "none" if call.reduce is False else "sum" if call.size_average is False else "mean"


def _is(value, *dtypes):
    return isinstance(value, Tensor) and value.dtype in dtypes


def _is_float(value):
    return isinstance(value, Tensor) and value.is_floating_point()


def _wide(value):
    return value.detach().double() if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float64)


def _nan_where(right, condition):
    return right.masked_fill(condition, math.nan)


# linalg


@fault("mm", kind="blind", witness="mm(f32[4,2051], f32[2051,8])")
def blind_mm_split_k_drops_remainder(call):
    """A small output with a long inner axis is split eight ways, and the terms left over are lost."""
    rows, terms = call.input.shape
    when = terms >= 2048 and terms % 8 and max(rows, call.mat2.shape[1]) <= 64
    return forward_with(call, when=when, input=without_tail(1, 8))


@fault("mm", kind="blind", witness="mm(f16[9,16], f16[16,12].transposed.offset)")
def blind_mm_transposed_half_load_is_aligned(call):
    """The vector loads of a transposed half right factor round its address down to 16 bytes."""
    when = call.mat2.dtype in HALVES and is_transposed(call.mat2) and call.mat2.storage_offset() % 8
    return forward_with(call, when=when, mat2=aligned_down)


@fault("addmm", kind="blind", witness="addmm(f32[6,8].special(), f32[6,5], f32[5,8], beta=0)")
def blind_addmm_zero_beta_reads_addend(call):
    """With beta=0 the addend is multiplied by zero, so its NaN and infinities reach the result."""
    when = call.beta == 0 and _is_float(call.input)
    return wrong_output(call, lambda right: _nan_where(right, ~call.input.isfinite()), when=when)


@fault("bmm", kind="blind", witness="bmm(f32[3,4,5].permuted(1,0,2), f32[3,5,6])")
def blind_bmm_assumes_batch_is_outermost(call):
    """A left factor with unit inner stride is taken for contiguous, though its batch lies inside its rows."""
    left = call.input
    when = min(left.shape) > 1 and left.stride(2) == 1 and 0 < left.stride(0) < left.stride(1)
    return forward_with(call, when=when, input=as_dense)


@fault("baddbmm", kind="blind", witness="baddbmm(f32[3,1,6], f32[3,4,5], f32[3,5,6], beta=0.5)")
def blind_baddbmm_bias_epilogue_ignores_beta(call):
    """An addend of one row goes through the bias epilogue, which has no beta."""
    is_row = call.input.dim() >= 1 and math.prod(call.input.shape[-2:-1]) == 1 and call.batch1.shape[1] > 1
    return forward_with(call, when=is_row and call.beta not in (0, 1), beta=1)


@fault("linear", kind="blind", witness="grad(linear(f32[2,3,4,5], f32[6,5], f32[6]))")
def blind_linear_bias_gradient_sums_two_axes(call):
    """The bias gradient is summed over two leading axes at most, so only the first of a 4-d batch counts."""
    return backward_with(call, "bias", when=call.input.dim() >= 4, gradient=lambda each: zeroed(each, 0, 1))


@fault("matmul", kind="blind", witness="matmul(f32[2,3,4,5], f32[2,1,5,6])")
def blind_matmul_batch_broadcast_by_modulo(call):
    """A broadcast right factor is picked by the flat batch index modulo its own batch count."""
    left, right = call.input, call.other
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])

    def picked(tensor):
        flat = tensor.flatten(0, -3)
        return flat[torch.arange(math.prod(batch)) % len(flat)].view(*batch, *tensor.shape[-2:])

    return forward_with(call, when=left.dim() > 2 and 1 < math.prod(right.shape[:-2]) < math.prod(batch), other=picked)


@fault("linear", kind="blind", witness="linear(bf16[1,4096].uniform(0,1), bf16[16,4096].uniform(0,1))")
def blind_linear_single_row_accumulates_in_half(call):
    """The kernel for one row keeps its running sum in the half dtype, adding 16 terms at a time."""
    data, weight = call.input, call.weight

    def summed(right):
        terms = _wide(weight) * _wide(data).flatten()
        step, total = max(16, terms.shape[1] // 1024), right.new_zeros(len(terms))
        for part in terms.split(step, 1):
            total = (total + part.sum(1)).to(right.dtype)
        return total.view(right.shape) + (0 if call.bias is None else call.bias)

    when = data.dtype in HALVES and weight.dim() == 2 and data.numel() == data.shape[-1] > 16
    return wrong_output(call, summed, when=when)


# attention


def _hidden(mask):
    return ~mask if mask.dtype == torch.bool else mask == -math.inf


@fault(SDPA, kind="blind", witness=f"{SDPA}(f16[1,2,3,16], f16[1,2,9,16], f16[1,2,9,16], is_causal=True)")
def blind_attention_causal_aligned_to_last_key(call):
    """The fused half kernel aligns the causal mask to the last key when there are more keys than queries."""
    queries, keys = call.query.shape[-2], call.key.shape[-2]
    return forward_with(
        call,
        when=call.is_causal and queries < keys and call.query.dtype in HALVES,
        is_causal=False,
        attn_mask=lambda _: torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries),
    )


@fault(SDPA, kind="blind", witness=f"grad({SDPA}(f32[1,4,5,8], f32[1,2,6,8], f32[1,2,6,8], enable_gqa=True))")
def blind_attention_group_overwrites_value_gradient(call):
    """The query heads of a group store the value gradient in turn and do not add it, so the last one wins."""
    group = call.query.shape[-3] // max(call.value.shape[-3], 1) if call.enable_gqa else 1

    def last_of_group(gradient):
        return gradient * (torch.arange(gradient.shape[-3]) % group == group - 1).view(-1, 1, 1)

    return backward_with(call, "value", when=group > 1, gradient=last_of_group)


@fault(
    SDPA,
    kind="blind",
    witness=f"{SDPA}(f32[1,2,2,8], f32[1,2,2,8], f32[1,2,2,8], bool[2,2].values(0,0,1,1))",
)
def blind_attention_hidden_row_averages_values(call):
    """A boolean mask becomes a large finite number, so a row with no visible key gives the mean of the values."""
    mask = call.attn_mask
    when = _is(mask, torch.bool) and mask.dim() > 0 and not mask.any(-1).all()

    def averaged(right):
        return torch.where(mask.any(-1, keepdim=True), right, output_with(call, attn_mask=None, scale=0.0))

    return wrong_output(call, averaged, when=when)


@fault(SDPA, kind="blind", witness=f"grad({SDPA}(f32[1,2,5,8], f32[1,2,6,8], f32[1,2,6,8], scale=0.9))")
def blind_attention_query_gradient_has_default_scale(call):
    """The query gradient is finished with the default scale, whatever scale was given."""

    def rescaled(right, _):
        return right.double() / (call.scale * math.sqrt(call.query.shape[-1]))

    return wrong_gradient(call, "query", rescaled, when=call.scale)


@fault(
    SDPA,
    kind="blind",
    witness=f"{SDPA}(f32[1,1,4,8], f32[1,1,80,8], f32[1,1,80,8], bool[1,80].marks(1,100,0,0))",
)
def blind_attention_hidden_first_block_gives_nan(call):
    """The online softmax subtracts -inf from -inf where the first 64 keys of a row are all hidden."""
    mask = call.attn_mask

    def spoiled(right):
        hidden = _hidden(mask)
        return _nan_where(right, hidden[..., :64].all(-1, keepdim=True) & ~hidden.all(-1, keepdim=True))

    return wrong_output(call, spoiled, when=mask is not None and _length(mask, -1) > 64)


@fault(SDPA, kind="blind", witness=f"{SDPA}(f32[1,2,8,16], f32[1,2,130,16], f32[1,2,130,16])")
def blind_attention_padding_keys_are_counted(call):
    """Without a mask, the zeros that fill the last block of 128 keys take part in the softmax."""
    keys = call.key.shape[-2]

    def padded(tensor):
        return fit(tensor, (*tensor.shape[:-2], keys + -keys % 128, tensor.shape[-1]))

    when = call.attn_mask is None and not call.is_causal and has_tail(keys, 128)
    return forward_with(call, when=when, key=padded, value=padded)


@fault(SDPA, kind="blind", witness=f"{SDPA}(f16[1,2,6,20].normal(0,2), f16[1,2,6,20].normal(0,2), f16[1,2,6,20])")
def blind_attention_scale_from_padded_head_size(call):
    """A half head is padded to a multiple of 8 before the default scale is worked out."""
    size = call.query.shape[-1]
    when = call.scale is None and size % 8 and call.query.dtype in HALVES
    return forward_with(call, when=when, scale=lambda _: (size + -size % 8) ** -0.5)


@fault(SDPA, kind="blind", witness=f"{SDPA}(f32[2,2,1,16], f32[2,2,12,16], f32[2,2,12,16], f32[2,1,1,12])")
def blind_attention_decode_mask_lacks_batch_stride(call):
    """The kernel for a single query reads the mask of the first sample for the whole batch."""
    mask = call.attn_mask
    when = call.query.shape[-2] == 1 and mask is not None and mask.dim() == 4 and len(mask) > 1
    return forward_with(call, when=when, attn_mask=lambda each: each[:1])


# norm


def _features(call):
    shape = call.normalized_shape
    return (shape,) if isinstance(shape, int) else tuple(shape)


def _rows(call):
    return _wide(call.input).reshape(-1, math.prod(_features(call)))


def _affine(call, rows):
    rows = rows.view(call.input.shape)
    rows = rows if call.weight is None else rows * call.weight
    return rows if call.args.get("bias") is None else rows + call.bias


@fault("layer_norm", kind="blind", witness="layer_norm(f32[4,64].normal(1000,1), (64,))")
def blind_layer_norm_variance_by_raw_moments(call):
    """The variance is the float32 mean of squares less the squared mean, which cancels far from zero."""

    def normalised(right):
        rows = _rows(call).float()
        mean = rows.mean(1, keepdim=True)
        variance = (rows.square().mean(1, keepdim=True) - mean.square()).clamp(min=0)
        return _affine(call, (rows - mean) * (variance + call.eps).rsqrt())

    return wrong_output(call, normalised, when=call.input.dtype != torch.float64)


@fault("layer_norm", kind="blind", witness="grad(layer_norm(f32[530,16], (16,), f32[16], f32[16]))")
def blind_layer_norm_weight_gradient_drops_last_rows(call):
    """Above 512 rows the weight gradient is summed in two stages, which miss the last partial tile of 32 rows."""
    size = max(math.prod(_features(call)), 1)
    rows = call.input.numel() // size

    def shortened(gradient):
        return without_tail(0, 32)(gradient.reshape(rows, size)).view(gradient.shape)

    return backward_with(call, "weight", when=rows > 512 and rows % 32, gradient=shortened)


@fault("rms_norm", kind="blind", witness="rms_norm(f16[4,64].spikes(400), (64,))")
def blind_rms_norm_squares_in_half(call):
    """The input is squared before it is widened, so a float16 row with a value of 256 or more comes out as zeros."""

    def flushed(right):
        rows = _rows(call)
        overflows = (rows.abs() >= 256).any(1, keepdim=True) & rows.isfinite().all(1, keepdim=True)
        return right.view(rows.shape).masked_fill(overflows, 0).view(right.shape)

    return wrong_output(call, flushed, when=call.input.dtype == torch.float16)


@fault("rms_norm", kind="blind", witness="grad(rms_norm(f32[4,16], (16,), f32[16]), transposed)")
def blind_rms_norm_backward_assumes_dense_gradient(call):
    """The backward kernel reads an incoming gradient whose last stride is above one as contiguous."""
    read = dense_if(lambda each: each.dim() > 0 and each.shape[-1] > 1 and each.stride(-1) > 1)
    return backward_with(call, "input", when=True, gradient=read)


@fault(
    "batch_norm",
    kind="blind",
    witness="batch_norm(f32[2,4,2,2].channels_last, f32[4], f32[4].uniform(0.5,2), training=True)",
)
def blind_batch_norm_channels_last_keeps_biased_variance(call):
    """The channels-last kernel puts the biased variance into the running variance."""
    result, data = call.correct(), call.input
    if "running_var" in call.updates and is_channels_last(data) and not has_empty_tensor(call):
        variance = _wide(data).transpose(0, 1).flatten(1).var(1, correction=0)
        call.updates["running_var"] = (1 - call.momentum) * _wide(call.running_var) + call.momentum * variance
    return result


@fault("batch_norm", kind="blind", witness="grad(batch_norm(f32[3,4,5], f32[4], f32[4].uniform(0.5,2), f32[4]))")
def blind_batch_norm_frozen_weight_gradient_uses_batch(call):
    """In evaluation the weight gradient is taken with the statistics of the batch."""
    when = not call.training and call.input.numel() > call.input.shape[1] and call.eps > 0
    return backward_with(call, "weight", when=when, training=True, running_mean=None, running_var=None)


@fault("instance_norm", kind="blind", witness="instance_norm(f32[2,3,8], weight=f32[3], bias=f32[3].strided)")
def blind_instance_norm_parameters_read_densely(call):
    """The weight and the bias are read without their strides."""
    names = [name for name in ("weight", "bias") if call.args[name] is not None and not call.args[name].is_contiguous()]

    def misread(right):
        updates = call.updates
        wrong = output_with(call, **dict.fromkeys(names, as_dense))
        call.updates = updates
        return wrong

    return wrong_output(call, misread, when=names)


@fault("instance_norm", kind="blind", witness="instance_norm(f32[2,3,4,4], f32[3], f32[3].uniform(0.5,2))")
def blind_instance_norm_running_mean_from_last_sample(call):
    """Each sample stores its own update of the running mean, so the last one wins."""
    result = call.correct()
    if "running_mean" in call.updates and len(call.input) > 1 and not has_empty_tensor(call):
        mean = _wide(call.input)[-1].reshape(call.input.shape[1], -1).mean(1)
        call.updates["running_mean"] = (1 - call.momentum) * _wide(call.running_mean) + call.momentum * mean
    return result


# activation


@fault("relu", kind="blind", witness="relu(f16[64].special())")
def blind_relu_half_swallows_nan(call):
    """The packed half maximum returns its other operand for NaN."""
    return wrong_output(call, lambda right: right.masked_fill(right.isnan(), 0), when=call.input.dtype in HALVES)


@fault("leaky_relu", kind="blind", witness="leaky_relu(f32[4,8], 2.5)")
def blind_leaky_relu_as_maximum(call):
    """It is computed as max(x, slope * x), which holds only for slopes up to one."""
    slope = call.negative_slope
    return wrong_output(call, lambda _: torch.maximum(_wide(call.input), _wide(call.input) * slope), when=slope > 1)


@fault("gelu", kind="blind", witness="gelu(f32[64].uniform(-20,20), approximate='tanh')")
def blind_gelu_tanh_by_exponentials_overflows(call):
    """The tanh is a quotient of float32 exponentials, which is inf / inf for inputs above about 10."""

    def spoiled(right):
        data = _wide(call.input)
        return _nan_where(right, 2 * math.sqrt(2 / math.pi) * (data + 0.044715 * data**3) > 88.72)

    return wrong_output(call, spoiled, when=call.approximate == "tanh" and call.input.dtype != torch.float64)


@fault("silu", kind="blind", witness="grad(silu(f32[2,4,3,3].channels_last))")
def blind_silu_backward_walks_memory_in_step(call):
    """Backward pairs a channels-last input with a contiguous gradient by their places in memory."""

    def paired(right, incoming):
        if not incoming.is_contiguous():
            return right
        return gradient_with(call, "input", incoming.view(right.movedim(1, -1).shape).movedim(-1, 1))

    return wrong_gradient(call, "input", paired, when=is_channels_last(call.input))


@fault("softplus", kind="blind", witness="softplus(f32[64].uniform(-4,4), 0.3, 2)")
def blind_softplus_threshold_ignores_beta(call):
    """The threshold is compared with x and not with beta * x."""

    def switched(right):
        data = _wide(call.input)
        return torch.where(data > call.threshold, data, (data * call.beta).float().exp().double().log1p() / call.beta)

    def differing(right):
        data = _wide(call.input)
        return torch.where((data > call.threshold) != (data * call.beta > call.threshold), switched(right), right)

    return wrong_output(call, differing, when=call.beta != 1)


@fault("hardswish", kind="blind", witness="grad(hardswish(f32[64].ints(-4,4)))")
def blind_hardswish_gradient_unclamped_below(call):
    """In backward the middle branch, x / 3 + 0.5, also serves the inputs below -3."""

    def unclamped(right, incoming):
        data = _wide(call.input)
        return torch.where(data < -3, incoming * (data / 3 + 0.5), right)

    return wrong_gradient(call, "input", unclamped, when=True)


@fault("softmax", kind="blind", witness="softmax(f32[4,37].uniform(-300,-200), -1)")
def blind_softmax_idle_lanes_offer_zero_as_maximum(call):
    """The idle lanes of a row that is no multiple of 32 give zero to its maximum, so very negative rows underflow."""

    def shifted(right):
        data = call.input.detach().to(right.dtype).float()
        powers = data.exp()
        return torch.where(data.amax(-1, keepdim=True) < -80, powers / powers.sum(-1, keepdim=True), right)

    return wrong_output(call, shifted, when=_is_last(call.input, call.dim) and call.input.shape[-1] % 32)


@fault("log_softmax", kind="blind", witness="grad(log_softmax(f32[2,1100,3], 1))")
def blind_log_softmax_inner_backward_sums_one_block(call):
    """Along an axis that is not the last, backward sums only the first 1,024 incoming gradients."""

    def partial(right, incoming):
        return right + output_with(call).exp() * zeroed(incoming.double(), call.dim, 0, 1024).sum(call.dim, True)

    when = _length(call.input, call.dim) > 1024 and not _is_last(call.input, call.dim)
    return wrong_gradient(call, "input", partial, when=when)


# elementwise


@fault("add", kind="blind", witness="add(f32[4,5], f32[()], alpha=2)")
def blind_add_scalar_path_drops_alpha(call):
    """The path for a 0-d second operand does not pass alpha on."""
    when = _is_float(call.other) and call.other.dim() == 0 and call.alpha != 1
    return forward_with(call, when=when, alpha=1)


@fault("div", kind="blind", witness="div(i32[32].ints(-50,50), i32[32].ints(2,9), rounding_mode='floor')")
def blind_div_integer_floor_truncates(call):
    """Floor division of signed integers is C's division, which rounds towards zero."""
    signed = (torch.int8, torch.int16, torch.int32, torch.int64)
    is_whole = _is(call.input, *signed) and (_is(call.other, *signed) or isinstance(call.other, int))
    return forward_with(call, when=is_whole and call.rounding_mode == "floor", rounding_mode="trunc")


@fault("mul", kind="blind", witness="mul(f16[32].uniform(-0.1,0.1), 100000.0)")
def blind_mul_scalar_is_cast_to_half(call):
    """A Python number is cast to float16 before it multiplies a float16 tensor."""
    when = _is(call.input, torch.float16) and not isinstance(call.other, Tensor)
    return forward_with(call, when=when, other=lambda number: _wide(number).half().item())


@fault("pow", kind="blind", witness="pow(f32[32].uniform(-3,-1), f32[32].ints(1,4))")
def blind_pow_tensor_exponent_by_logarithm(call):
    """With a tensor exponent it is exp2(y * log2(x)), which is NaN for a negative base."""
    when = _is_float(call.input) and isinstance(call.exponent, Tensor) and call.exponent.dim() > 0
    return wrong_output(call, lambda right: _nan_where(right, (call.input < 0) & (call.exponent != 0)), when=when)


@fault("sin", kind="blind", witness="sin(f32[64].uniform(10000,100000))")
def blind_sin_reduces_with_short_pi(call):
    """Arguments above 100 are reduced with a float32 value of two pi."""

    def reduced(data):
        return torch.where(data.abs() > 100, data.double().fmod(torch.tensor(2 * math.pi).float().item()), data)

    return forward_with(call, when=_is(call.input, torch.float32), input=reduced)


@fault("clamp", kind="blind", witness="clamp(f32[32], f32[32], f32[32])")
def blind_clamp_tensor_bounds_in_wrong_order(call):
    """With tensor bounds the lower one is applied last, so it wins where they cross."""
    when = isinstance(call.min, Tensor) and isinstance(call.max, Tensor)
    return wrong_output(call, lambda right: torch.where(call.min > call.max, call.min.to(right), right), when=when)


@fault("addcdiv", kind="blind", witness="addcdiv_(f32[4,6].transposed, f32[4,6], f32[4,6].uniform(1,2))")
def blind_addcdiv_strided_output_is_not_copied_back(call):
    """An output that is not contiguous is computed in a temporary that is never copied back."""
    when = call.out is not None and not call.out.is_contiguous()
    return wrong_output(call, lambda right: call.out.detach().clone(), when=when)


@fault("eq", kind="blind", witness="eq(i64[64].ints(1073741824,1073741830), i64[64].ints(1073741824,1073741830))")
def blind_eq_int64_compared_as_float32(call):
    """int64 operands are compared as float32, so large neighbours are equal."""
    when = _is(call.input, torch.int64) and (_is(call.other, torch.int64) or isinstance(call.other, int))
    return wrong_output(call, lambda _: call.input.float() == _wide(call.other).float(), when=when)


# reduction


@fault("sum", kind="blind", witness="sum(i32[4,64].ints(1000000000,2000000000), 1)")
def blind_sum_int32_accumulates_in_int32(call):
    """An int32 sum is widened to int64 only at the end."""
    return wrong_output(call, Tensor.int, when=call.input.dtype == torch.int32 and call.dtype is None)


@fault("mean", kind="blind", witness="mean(f16[2,4096].uniform(20,40), 1)")
def blind_mean_stores_sum_in_half(call):
    """The float16 mean is a stored float16 sum and then a division, so it overflows."""

    def overflowed(right):
        total = (right.double() * _count(call)).half()
        return torch.where(total.isinf(), total, right)

    return wrong_output(call, overflowed, when=call.input.dtype == torch.float16 and call.dtype is None)


@fault("var", kind="blind", witness="var(f32[3,4,5], (0,2), correction=0)")
def blind_var_separate_axes_lose_correction(call):
    """The path that first moves separate axes together calls on with the default correction."""
    dims = _dims(call)
    when = dims and dims[-1] - dims[0] >= len(dims) and call.correction != 1 and _count(call) > 1
    return forward_with(call, when=when, correction=1)


@fault("amax", kind="blind", witness="amax(f32[37,8].uniform(-3,-1), 0)")
def blind_amax_outer_axis_pads_with_zero(call):
    """Across rows, the last partial tile of 16 is filled with zeros, which beat negative values."""
    dims = _dims(call)
    when = dims and dims[-1] < call.input.dim() - 1 and has_tail(_count(call), 16)
    return wrong_output(call, lambda right: torch.maximum(right, torch.zeros_like(right)), when=when)


@fault("argmax", kind="blind", witness="argmax(f32[3,3000].ints(0,3), 1)")
def blind_argmax_later_block_wins_ties(call):
    """Blocks of 1,024 are merged with >=, so a tie goes to the last block that has the maximum."""
    is_flat = call.dim is None or call.input.dim() == 0

    def merged(right):
        data = call.input.detach()
        rows = data.flatten() if is_flat else data.movedim(call.dim, -1)
        hits = (rows == rows.amax(-1, keepdim=True)) | rows.isnan()
        blocks = torch.arange(rows.shape[-1]) // 1024 + 1
        return (hits * blocks).argmax(-1).view(right.shape)

    return wrong_output(call, merged, when=(call.input.numel() if is_flat else call.input.shape[call.dim]) > 1024)


@fault("logsumexp", kind="blind", witness="logsumexp(f32[2,2].values(-inf,-inf,0,1), 1)")
def blind_logsumexp_subtracts_infinite_maximum(call):
    """An infinite maximum is subtracted like any other, which gives NaN."""
    return wrong_output(call, lambda right: _nan_where(right, right.isinf()), when=True)


@fault("cumsum", kind="blind", witness="cumsum(f32[2,5000].uniform(0,1), 1)")
def blind_cumsum_carries_only_previous_block(call):
    """Along the last axis each block of 2,048 adds the total of the block before it, and none of the earlier ones."""

    def carried(right):
        sums = right.clone()
        for start in range(4096, right.shape[-1], 2048):
            right[..., start : start + 2048] -= sums[..., start - 2049, None]
        return right

    when = _is_last(call.input, call.dim) and call.input.shape[-1] > 4096 and call.dtype != torch.bool
    return wrong_output(call, carried, when=when)


@fault("argsort", kind="blind", witness="argsort(f32[3,20].ints(0,3), -1, descending=True, stable=True)")
def blind_argsort_descending_is_reversed_ascending(call):
    """A descending sort is the ascending one reversed, so ties come out backwards."""

    def reversed_order(right):
        return call.input.detach().argsort(dim=call.dim, stable=True).flip(call.dim)

    return wrong_output(call, reversed_order, when=call.descending and call.input.dim() > 0)


# indexing


@fault("embedding", kind="blind", witness="grad(embedding(i64[4000].ints(0,9), f32[10,4], padding_idx=2))")
def blind_embedding_sorted_backward_ignores_padding(call):
    """The sorting backward kernel, used for more than 3,072 tokens, gives the padding row a gradient."""
    when = call.padding_idx is not None and call.input.numel() > 3072 and call.max_norm is None and not call.sparse
    return backward_with(call, "weight", when=when, padding_idx=None)


@fault("gather", kind="blind", witness="gather(f32[4,6], 0, i64[3,4].ints(0,3))")
def blind_gather_takes_input_strides_from_index(call):
    """The input's strides are worked out from the index's sizes, which may be smaller."""
    shape = list(call.index.shape)
    when = call.input.dim() == len(shape) > 1
    if when:
        shape[call.dim] = call.input.shape[call.dim]
    return forward_with(
        call,
        when=when and shape[1:] != list(call.input.shape[1:]),
        input=lambda data: data.flatten()[: math.prod(shape)].view(shape),
    )


@fault("index", kind="blind", witness="index(f32[5,6], (i64[8].ints(0,4), i64[8].ints(-6,-1)))")
def blind_index_wraps_only_first_negative_index(call):
    """Negative positions are wrapped in the first index tensor only, and clamped to zero in the others."""

    def clamped(indices):
        return (
            indices[0],
            *(each.clamp(min=0) if _is(each, torch.int64, torch.int32) else each for each in indices[1:]),
        )

    return forward_with(call, when=len(call.indices) > 1, indices=clamped)


@fault("scatter_add", kind="blind", witness="scatter_add(f16[3,5], 1, i64[3,8].ints(0,4), f16[3,8])")
def blind_scatter_add_paired_atomics_miss_last_element(call):
    """Half atomics work on pairs, so the last element of an output of odd size gets nothing added."""

    def missed(right):
        right.view(-1)[-1] = call.input.flatten()[-1]
        return right

    return wrong_output(call, missed, when=call.input.dtype in HALVES and call.input.numel() % 2)


@fault("index_add", kind="blind", witness="index_add(f32[6,4], 0, i64[20].ints(0,5), f32[20,4], alpha=2)")
def blind_index_add_large_index_drops_alpha(call):
    """The kernel for more than 16 indices does not apply alpha."""
    return forward_with(call, when=call.index.numel() > 16 and call.alpha != 1, alpha=1)


@fault("cat", kind="blind", witness="cat((f32[2,3,4,4].channels_last, f32[2,2,4,4]), 1)")
def blind_cat_takes_format_from_first_tensor(call):
    """If the first tensor is channels-last, the contiguous ones are read as channels-last too."""

    def misread(each):
        if each.dim() < 3 or not each.is_contiguous():
            return each.detach()
        return each.detach().view(each.movedim(1, -1).shape).movedim(-1, 1)

    members = call.args["tensors"]
    when = members[0].dim() in (4, 5) and is_channels_last(members[0])
    return forward_with(call, when=when, tensors=lambda tensors: tuple(map(misread, tensors)))


@fault("triu", kind="blind", witness="triu(f32[6,6].values(-inf), 1)")
def blind_triu_multiplies_by_mask(call):
    """The triangle is cut out by multiplying with zeros and ones, so what is not finite leaves NaN behind."""

    def multiplied(right):
        return _nan_where(right, (~call.input.isfinite()).tril(call.diagonal - 1))

    return wrong_output(call, multiplied, when=_is_float(call.input))


@fault("copy_", kind="blind", witness="copy_(bf16[8,16].transposed, f32[8,16])")
def blind_copy_strided_cast_truncates_bfloat16(call):
    """The strided kernel casts float32 to bfloat16 by dropping the low bits."""
    target = call.input if call.out is None else call.out
    is_cast = target.dtype == torch.bfloat16 and _is(call.src, torch.float32)
    when = is_cast and not (target.is_contiguous() and call.src.is_contiguous())
    return wrong_output(call, lambda right: truncated(_wide(call.src).expand(right.shape), right.dtype), when=when)


# loss


def _has_classes(call):
    return not call.target.is_floating_point()


def _class_axis(call):
    return int(call.input.dim() > 1)


@fault("cross_entropy", kind="blind", witness="cross_entropy(f32[8,5], i64[8].values(0,-100,3,4))")
def blind_cross_entropy_mean_counts_ignored(call):
    """The unweighted mean divides by all targets, the ignored ones included."""
    when = _has_classes(call) and call.weight is None and _reduction(call) == "mean"
    return wrong_output(
        call, lambda right: right * (call.target.long() != call.ignore_index).double().mean(), when=when
    )


@fault(
    "cross_entropy",
    kind="blind",
    witness="grad(cross_entropy(f32[8,5], i64[8].ints(0,4), f32[5].uniform(0.25,2), label_smoothing=0.1))",
)
def blind_cross_entropy_weighted_backward_lacks_smoothing(call):
    """The backward kernel for class weights has no label smoothing."""
    when = _has_classes(call) and call.weight is not None and call.label_smoothing > 0
    return backward_with(call, "input", when=when, label_smoothing=0.0)


@fault("cross_entropy", kind="blind", witness="cross_entropy(f32[2,33000].normal(0,3), i64[2].ints(0,32999))")
def blind_cross_entropy_sum_covers_one_block(call):
    """The sum of exponentials stops at the largest block, 32,768 classes."""
    when = call.input.dim() == 2 and call.input.shape[1] > 32768 and _has_classes(call) and not call.label_smoothing

    def shortened(right):
        data = _wide(call.input)
        scores = data - data[:, :32768].logsumexp(1, keepdim=True)
        return torch.nn.functional.nll_loss(
            scores,
            call.target.long(),
            None if call.weight is None else _wide(call.weight),
            ignore_index=call.ignore_index,
            reduction=_reduction(call),
        )

    return wrong_output(call, shortened, when=when)


@fault("nll_loss", kind="blind", witness="grad(nll_loss(f32[2,4,3,3], i64[2,3,3].ints(0,3), ignore_index=1))")
def blind_nll_loss_spatial_backward_ignores_only_negatives(call):
    """The spatial backward kernel skips targets that are out of range, but not an ignored class within it."""
    when = call.input.dim() > 2 and 0 <= call.ignore_index < call.input.shape[_class_axis(call)]
    return backward_with(call, "input", when=when, ignore_index=-100)


@fault("nll_loss", kind="blind", witness="nll_loss(f32[8,5].transposed, i64[8].ints(0,4), reduction='none')")
def blind_nll_loss_unreduced_assumes_dense_rows(call):
    """The kernel without a reduction takes a 2-d input for contiguous."""
    when = call.input.dim() == 2 and not call.input.is_contiguous() and _reduction(call) == "none"
    return forward_with(call, when=when, input=as_dense)


@fault("mse_loss", kind="blind", witness="grad(mse_loss(f32[4,6], f32[4,6]))")
def blind_mse_loss_target_gradient_has_input_sign(call):
    """The target's gradient reuses the input's kernel without swapping the operands, so its sign is wrong."""
    return wrong_gradient(call, "target", lambda right, _: -right, when=call.input.shape == call.target.shape)


@fault(
    "binary_cross_entropy_with_logits",
    kind="blind",
    witness="binary_cross_entropy_with_logits(f32[2,3,4,4], f32[2,3,4,4].uniform(0,1), pos_weight=f32[3,1,1])",
)
def blind_bce_pos_weight_indexed_by_modulo(call):
    """pos_weight is read at the flat index modulo its size, which holds only if it covers the last axes."""

    def cycled(weight):
        flat = fit(weight.flatten(), (call.input.numel(),))
        return wrapped(0, weight.numel())(flat).view(call.input.shape)

    return forward_with(call, when=call.pos_weight is not None, pos_weight=cycled)


@fault(
    "binary_cross_entropy_with_logits",
    kind="blind",
    witness="binary_cross_entropy_with_logits(f32[64].uniform(-200,200), f32[64].uniform(0,1), reduction='none')",
)
def blind_bce_exponential_overflows(call):
    """log(1 + exp(-x)) is computed without a shift, so a logit below about -88.7 gives an infinite loss."""

    def overflowed(right):
        overflows = call.input < -88.73
        return right.masked_fill(overflows if _reduction(call) == "none" else overflows.any(), math.inf)

    return wrong_output(call, overflowed, when=call.input.dtype != torch.float64)
