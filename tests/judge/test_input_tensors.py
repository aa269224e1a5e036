import pytest
import torch

from opconform.cases.model import TensorSpec
from opconform.cases.vocabulary import LAYOUTS
from opconform.language import parse_case
from opconform.tensors import fills
from opconform.tensors.buffers import checksum, make_tensor
from opconform.tensors.values import TORCH_DTYPES


def host(text, seed=0):
    return make_tensor(parse_case(f"constant_pad_nd({text}, ())").last.input, seed)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 1), (1, 3, 1, 1), (2, 3, 1, 4, 5)])
def test_channels_last_has_torchs_own_strides(shape):
    form = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    assert host(f"f32{list(shape)}.channels_last").values.stride() == torch.empty(shape, memory_format=form).stride()


@pytest.mark.parametrize("shape", [[2, 3, 4, 5], [3, 5, 170, 130]], ids=["small", "in blocks"])
@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each not in ("expanded", "broadcast")])
def test_layouts_hold_the_same_values_among_poison(shape, layout):
    tensor = host(f"f32{shape}.{layout}")
    assert torch.equal(tensor.values, host(f"f32{shape}").values)
    assert int(tensor.buffer.isnan().sum()) == len(tensor.buffer) - tensor.values.numel() > 0


def test_values_are_those_of_the_first_release():
    assert host("i32[4].ints(0,999)", 7).values.tolist() == [615, 892, 721, 286]
    assert host("f16[3]", 7).values.tolist() == [0.06982421875, -0.6025390625, 0.318359375]


def test_fills():
    assert set(host("f32[200].ints(-1,1)").values.tolist()) == {-1, 0, 1}
    assert host("i8[5].values(1,2)").values.tolist() == [1, 2, 1, 2, 1]
    assert host("i64[200]").values.abs().max() > 2**62
    special = host("f16[40].special()").values
    assert all(test.any() for test in (special.isnan(), special.isposinf(), special.isneginf(), special == 0))
    assert ((special != 0) & (special.abs() < torch.finfo(torch.float16).tiny)).any()


def test_checksum_sees_one_change_and_a_swap():
    buffer = torch.rand(100_003)
    before = checksum(buffer)
    for places in ([5, 7], [5, 5 + 2042], [100_001, 100_002]):
        swapped = buffer.clone()
        swapped[places] = buffer[places[::-1]]
        assert checksum(swapped) != before
    assert checksum(buffer.clone()) == before


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_the_default_fill_has_the_values_that_scripts_draw(dtype):
    spec = TensorSpec(dtype, (1000,))
    quoted = fills.uniform(1000, TORCH_DTYPES[dtype], torch.Generator().manual_seed(5), -1, 1)
    assert torch.equal(make_tensor(spec, 5).values, quoted)
