from pathlib import Path

import pytest

from opconform.errors import CaseError
from opconform.language import read_cases

TEXT = (
    "# café (it's a comment\npad(f32[2,3],\n    (1,1),  # ) inside\n    mode='reflect')\n\nmax_pool1d(f16[1,2,6], 2)\n"
)
IDS = ["pad(f32[2,3], (1,1), mode='reflect')", "max_pool1d(f16[1,2,6], 2)"]
SAVED = {
    "utf-8": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be without a mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "cp1252": TEXT.replace(", ", ",\xa0").encode("cp1252"),
    "gbk": TEXT.replace("café", "卷积").encode("gbk"),
    "gbk with full-width commas": TEXT.replace("café", "卷积").replace(", ", "\uff0c").encode("gbk"),
    "indented": TEXT.replace("\n", "\n\t ").encode(),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
    "upper case": TEXT.replace("f32", "F32").replace("f16", "FLOAT16").encode(),
    "curly quotes": TEXT.replace("'reflect'", "\u2018reflect\u2019").encode(),
    "full-width comma": TEXT.replace(", 2", "\uff0c2").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "a.cases").write_bytes(SAVED[form])
    found = [(case.id, origin) for case, origin in read_cases(tmp_path / "a.cases", "a.cases")]
    assert found == list(zip(IDS, ["a.cases:2", "a.cases:6"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "padd(f32[2], (1,1))", "a.cases:7: unknown operator"),
        (TEXT + "pad(f32[2], (1,1)\npad(f32[2], (1,1))", "a.cases:7: a bracket"),
        ("# opconform cases, format 2\n", "a.cases:1: format 2 is newer"),
    ],
)
def test_error_names_file_and_line(tmp_path, text, message):
    (tmp_path / "a.cases").write_bytes(text.encode())
    with pytest.raises(CaseError, match=message):
        list(read_cases(tmp_path / "a.cases", "a.cases"))


def test_format_1_keeps_its_ids():
    path = Path(__file__).parents[1] / "samples" / "format_1.cases"
    assert [case.id for case, _ in read_cases(path)] == path.read_text().splitlines()[1:]
