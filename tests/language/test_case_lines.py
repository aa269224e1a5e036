import contextlib
import itertools

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from opconform.cases.vocabulary import FLOATS, LAYOUTS, NPU_FORMATS
from opconform.errors import CaseError
from opconform.language import parse_case, parse_line
from opconform.suites.generate import fresh_cases


@pytest.mark.parametrize(
    ("spelling", "canonical"),
    [
        (
            "conv2d(HALF[2,3,8,8], weight=float16[4,3,3,3], stride=(2,2), groups=1)",
            "conv2d(f16[2,3,8,8], f16[4,3,3,3], stride=2)",
        ),
        ("conv1d(f32[1,1,4], f32[1,1,2], None, [2])", "conv1d(f32[1,1,4], f32[1,1,2], stride=2)"),
        ("max_pool2d(f32[1,2,6,6].contiguous.uniform(-1.0,1), (2,2), 2)", "max_pool2d(f32[1,2,6,6], 2)"),
        ("pad(f32[2,3].ints(0,1).transposed, [1,2], 'constant', 0.0)", "pad(f32[2,3].transposed.ints(0,1), (1,2))"),
        ("pad(i8[3].uniform(-128,127), (1,1), value=2.0)", "pad(i8[3], (1,1), value=2)"),
        ("pad(f32[3], (1,1), value=-0.0)", "pad(f32[3], (1,1), value=-0.0)"),
        ("pad(f32[3].values(nan,-inf), (1,1), value=-inf)", "pad(f32[3].values(nan,-inf), (1,1), value=-inf)"),
        ("group_norm(f32[2,4], 2, None, f32[4], 1e-5)", "group_norm(f32[2,4], 2, bias=f32[4])"),
        ("grid_sample(f32[1,1,2,2], f32[1,1,1,2], align_corners=False)", "grid_sample(f32[1,1,2,2], f32[1,1,1,2])"),
        ("interpolate(f32[1,1,2,2], None, (2.0,2))", "interpolate(f32[1,1,2,2], scale_factor=2)"),
        ("grad(pad(f32[2,3], (1,1)), contiguous, wrt=('input',))", "grad(pad(f32[2,3], (1,1)))"),
        ("grad(pad(f32[2,3], (1,1)), ints(0,1), transposed)", "grad(pad(f32[2,3], (1,1)), transposed.ints(0,1))"),
        ("pad(f32[2], (1,1)) ;pad(f32[3], (1,1));  # two", "pad(f32[2], (1,1)); pad(f32[3], (1,1))"),
        ("constant_pad_nd(f32[()], ())", "constant_pad_nd(f32[()], ())"),
    ],
)
def test_spellings_have_one_id_that_reads_back(spelling, canonical):
    assert parse_case(spelling).id == canonical
    assert parse_case(canonical).id == canonical


def test_grid_has_tuple_targets_ranges_arithmetic_and_a_condition():
    line = "pad(T[2**n+1].L, p) for T, p in ((f16,(1,2)), (i8,(0,1))) for n in range(1,4) if n != 2 for L in (offset,)"
    assert [case.id for case in parse_line(line)] == [
        "pad(f16[3].offset, (1,2))",
        "pad(f16[9].offset, (1,2))",
        "pad(i8[3].offset, (0,1))",
        "pad(i8[9].offset, (0,1))",
    ]


def test_grid_covers_a_whole_sequence():
    cases = parse_line("pad(f32[n], (1,1)); pad(f32[n], (2,0)) for n in (2, 3)")
    assert [[call.input.shape for call in case.calls] for case in cases] == [[(2,), (2,)], [(3,), (3,)]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv2(f32[1,1,2,2], f32[1,1,1,1])", "did you mean conv"),
        ("max_pool2d(f32[1,1,2,2], 2, strides=1)", "did you mean stride"),
        ("max_pool2d(f32[1,1,2,2].chanels_last, 2)", "did you mean channels_last"),
        ("max_pool2d(f32[1,1,2,2], 2, ceil_mode=true)", "did you mean True"),
        ("max_pool2d(f32[1,1,2,2])", "needs kernel_size"),
        ("max_pool2d(f32[1,1,2,2], 2.5)", "whole number"),
        ("pad(f32[2].cropped.strided, (1,1))", "one layout"),
        ("pad(f32[2].contiguous.strided, (1,1))", "one layout"),
        ("pad(f32[2].special().ints(0,1), (1,1))", "one fill"),
        ("pad(f32[2,2].channels_last, (1,1))", "needs rank 3"),
        ("pad(u8[2].ints(-1,1), (1,1))", "outside the range of u8"),
        ("pad(f32[-2], (1,1))", "whole numbers from 0"),
        ("grad(pad(i32[2], (1,1)))", "floating-point"),
        ("pad(f32[2], (1,1)) for n in (1, 2)", "never used"),
        ("pad(f32[a,b], (1,1)) for a in range(9999) for b in range(9999)", "grid is too large"),
        ("pad(f32[a], (1,1)) for a in range(10**18)", "grid is too large"),
        ("pad(f32[a,b], (1,1)) for a in range(9999) for b in range(a) if b < 0", "grid is too large"),
        ("pad(f32[9**9**9], (1,1))", "limit"),
        ("pad(f32[2], (1,)*10**15)", "limit"),
        ("pad(f32[2], (10**15,0))", "too large"),
        ("pad(f32[10**9,10**9], (1,1))", "too large"),
        ("pad(f32[1//0], (1,1))", "by zero"),
        ("pad(f32[2], " + "(" * 50 + ")" * 51, "nested too deeply"),
        ("pad(f32[" + "-" * 9000 + "2], (1,1))", "nested too deeply"),
        ("pad(f32[2].values(" + "1," * 20000 + "), (1,1))", "too long"),
        ("pad(f32[2], (1,1)", "never closed"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_line_names_its_cause(line, message):
    with pytest.raises(CaseError, match=message):
        list(parse_line(line))


@pytest.mark.parametrize(
    "code",
    [
        "open({0!r}, 'w')",
        "__import__('pathlib').Path({0!r}).touch()",
        "(lambda: open({0!r}, 'w'))()",
        "f'{{open({0!r}, \"w\")}}'",
    ],
)
def test_nothing_is_executed(tmp_path, code):
    code = code.format(str(tmp_path / "made"))
    for line in (code, f"pad(f32[2], (1,1), value={code})", f"pad(f32[n], (1,1)) for n in {code}"):
        with pytest.raises(CaseError):
            list(parse_line(line))
    assert not (tmp_path / "made").exists()


@seed(1)
@settings(max_examples=25, deadline=None, database=None)
@given(st.integers(0, 10**6))
def test_any_generated_case_reads_back(number):
    for case in itertools.islice(fresh_cases(number), 20):
        again = parse_case(case.id)
        assert again.id == case.id
        assert again.last.output_shape == case.last.output_shape


@seed(2)
@settings(max_examples=200, deadline=None, database=None)
@given(
    st.sampled_from(FLOATS),
    st.lists(st.integers(0, 9), min_size=3, max_size=5),
    st.sampled_from([*LAYOUTS, *NPU_FORMATS]),
    st.lists(st.floats(width=16), min_size=1, max_size=4),
)
def test_layout_and_fill_commute(dtype, shape, layout, values):
    fill = f"values({', '.join(map(repr, values))})"
    first = parse_case(f"pad({dtype}{shape}.{layout}.{fill}, (1,1))")
    assert first == parse_case(f"pad(pad=[1, 1], input={dtype.upper()}{shape}.{fill}.{layout})") == parse_case(first.id)


NAMES = "pad grad rejects repeat conv2d interpolate f32 u8 for n in range if nan None strides values size"
WORDS = [*NAMES.split(), *"[](),.;=*-02", "**", "1e999", "'x'"]


@seed(3)
@settings(max_examples=600, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 70), st.integers(0, 4), st.sampled_from(WORDS) | st.text(max_size=2)), max_size=3)
)
def test_damaged_line_is_read_or_refused(edits):
    line = "grad(interpolate(f32[1,2,n].strides(9,3,1), scale_factor=1.5), offset) for n in range(2,4)"
    for at, length, word in edits:
        line = line[:at] + word + line[at + length :]
    with contextlib.suppress(CaseError):
        assert all(parse_case(case.id) == case for case in itertools.islice(parse_line(line), 5))


@pytest.mark.parametrize(
    ("pasted", "hint"),
    [
        ("F.conv2d(f32[1,3,8,8], torch.float16[4,3,3,3].float())", "`conv2d(f32[1,3,8,8], f32[4,3,3,3])`"),
        ("y = torch.nn.functional.avg_pool2d(torch.randn(1,3,8,8).half().cuda(), 2)", "`avg_pool2d(f16[1,3,8,8], 2)`"),
        ("avg_pool2d(f32(1,3,8,8), 2).sum().backward()", "`grad(avg_pool2d(f32[1,3,8,8], 2))`"),
        ("pad(f32[3], (1,1), value=float('-inf'))", "`pad(f32[3], (1,1), value=-inf)`"),
        ("pad(torch.randint(0, 10, (3,), dtype=torch.int32), (1,1))", "`pad(i32[3].ints(0,9), (1,1))`"),
        ("F.pad(f32[n], (1,1)) for n in (2, 3)", "`pad(f32[n], (1, 1)) for n in (2, 3)`"),
        ("F.conv2d(x, w)", "unknown name 'x'; write a tensor as a dtype and a shape"),
    ],
)
def test_a_line_of_torch_code_gets_the_case_line_that_was_meant(pasted, hint):
    with pytest.raises(CaseError) as error:
        list(parse_line(pasted))
    assert hint in str(error.value)
