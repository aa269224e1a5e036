from pathlib import Path

import pytest

from opconform.errors import UsageError
from opconform.expectations.file import Expectations, append_entries
from opconform.language import parse_case
from opconform.results.model import Result, Status, Symptom

SAMPLE = Path(__file__).parents[1] / "samples" / "expectations_1.toml"
TAIL = "grad(avg_pool2d(f16[1,17,4,4].channels_last, 2, stride=1, ceil_mode=True))"


def known(expectations, line, status=Status.WRONG, tensor="input"):
    result = Result.of(
        parse_case(line), status, symptom=Symptom.VALUES if status is Status.WRONG else None, tensor=tensor
    )
    expectations.mark(result)
    return result.known


def test_format_1_matches_by_structure():
    sample = Expectations(SAMPLE)
    assert known(sample, TAIL) == known(sample, TAIL.replace("f16[1,17", "bf16[3,40")) == "the channel tail"
    for old, new in [
        ("17", "32"),
        ("17", "15"),
        ("f16", "f32"),
        (".channels_last", ""),
        ("True", "False"),
        ("stride=1", "stride=2"),
        ("avg", "max"),
    ]:
        assert known(sample, TAIL.replace(old, new)) is None, new
    assert known(sample, TAIL, Status.CRASH) is None
    assert known(sample, TAIL, tensor="output") is None
    assert sample.stale({"avg_pool2d", "pad"}) == [f"{SAMPLE}:13 (one case)"]
    assert known(sample, "pad(f32[2], (1,1))", Status.CRASH) == "one case"
    assert sample.stale({"avg_pool2d", "pad"}) == []


def test_output_sizes_match_however_the_call_gives_them(tmp_path):
    path = tmp_path / "e.toml"
    append_entries(path, [{"where": {"output height": 8}, "status": "wrong", "reason": "eight"}])
    for line in ("interpolate({}, scale_factor=0.5)", "avg_pool2d({}, 2)", "conv2d({}, f32[1,1,9,1])"):
        assert known(Expectations(path), line.format("f32[1,1,16,4]")) == "eight"
        assert known(Expectations(path), line.format("f32[1,1,18,16]")) is None


def test_an_entry_is_reached_by_a_checked_case_that_it_is_about():
    sample = Expectations(SAMPLE)
    both = [f"{SAMPLE}:3 (the channel tail)", f"{SAMPLE}:13 (one case)"]
    known(sample, TAIL.replace("17", "32"), Status.PASS)
    known(sample, "pad(f32[3], (1,1))", Status.PASS)
    known(sample, TAIL, Status.UNSUPPORTED)
    assert sample.unreached() == both
    assert known(sample, f"{TAIL}; pad(f32[2], (1,1))", Status.PASS) is None
    assert sample.unreached() == both[1:]
    known(sample, "pad(f32[2], (1,1))", Status.PASS)
    assert sample.unreached() == [] and sample.stale({"avg_pool2d", "pad"}) == both


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dtype =", "dtyp =", ":3: unknown key 'dtyp'; did you mean dtype?"),
        ("ceil_mode", "ciel_mode", "did you mean ceil_mode?"),
        ("min =", "least =", "unknown condition 'least'"),
        ('"crash"', '"pass"', ":13: unknown status 'pass'"),
        ('reason = "one case"', "", "needs a reason"),
        ("version = 1", "version = 3", "format version 3"),
        ("[[expect]]", "[[expect]", "not valid TOML"),
    ],
)
def test_mistake_is_named(tmp_path, old, new, message):
    (tmp_path / "e.toml").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(UsageError) as error:
        Expectations(tmp_path / "e.toml")
    assert message in str(error.value)


def test_appending_keeps_the_file_and_any_text(tmp_path):
    path, reason = tmp_path / "e.toml", 'a "quote"\n[[expect]]\x00\x7f\\ é'
    path.write_bytes(("# mine\r\n" + SAMPLE.read_text()).encode("utf-16"))
    append_entries(path, [{"op": "pad", "status": "wrong", "where": {"input layout": ["offset"]}, "reason": reason}])
    assert path.read_text(encoding="utf-8").startswith("# mine\n")
    assert known(Expectations(path), "pad(f32[2].offset, (1,1))") == reason
    assert known(Expectations(path), TAIL) == "the channel tail"
