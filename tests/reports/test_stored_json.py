"""What the readers of a results folder accept, and what they say of the rest."""

import json
import math

import pytest
from report_samples import HOSTILE, finding, read_json, result, store

from opconform.errors import UsageError
from opconform.results.folder import ResultsFolder
from opconform.results.model import Worst

LATER = {"added_later": {"by": ["a newer version"]}}


@pytest.fixture
def folder(tmp_path):
    failure = result(1, "wrong", worst=Worst((0,), 1.5, 2.5, 0.1))
    return ResultsFolder(store(tmp_path / "run", [failure], [finding([failure])]))


def refusal(read):
    with pytest.raises(UsageError) as error:
        read()
    return str(error.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"wrong": "3"}, "$.wrong"),
        ({"status": "fine"}, "$.status"),
        ({"error": "large"}, "$.error"),
        ({"also": [1]}, "$.also[0]"),
        ({"worst": {"index": [0], "got": None, "expected": 1, "bound": 0}}, "$.worst.got"),
        ({"case": ""}, "`case`"),
    ],
)
def test_a_damaged_result_is_named_by_file_line_and_key(folder, change, named):
    journal = folder.path / "results.jsonl"
    good = journal.read_text()
    journal.write_text(f"{good}{json.dumps(json.loads(good) | change)}\n{good}")
    message = refusal(lambda: list(folder.results()))
    assert message.startswith(f"{journal}:2: ") and named in message


@pytest.mark.parametrize(
    "change", [{"shard": [1]}, {"left_out": {"--time": "3"}}, {"tallies": [{}]}, {"expected_support": {"pad": [1, 0]}}]
)
def test_a_damaged_run_is_named_by_file_and_key(folder, change):
    path = folder.path / "run.json"
    path.write_text(json.dumps(read_json(path) | change))
    message = refusal(folder.info)
    assert message.startswith(f"{path} is damaged") and f"$.{next(iter(change))}" in message


def test_a_damaged_finding_is_named_by_file_position_and_key(folder):
    path = folder.path / "findings.json"
    [good], [bad] = read_json(path), read_json(path)
    bad["picture"]["got"][1][0] = "zero"
    path.write_text(json.dumps([good, bad]))
    message = refusal(folder.findings)
    assert message.startswith(f"{path} is damaged") and "$[1].picture.got[1][0]" in message


def test_the_keys_of_later_versions_are_ignored(folder):
    before = repr((folder.info(), list(folder.results()), folder.findings()))
    run, line, [entry] = (read_json(folder.path / name) for name in ("run.json", "results.jsonl", "findings.json"))
    for each in (run, line, line["worst"], entry, entry["result"], entry["picture"]):
        each.update(LATER)
    for name, data in {"run.json": run, "results.jsonl": line, "findings.json": [entry]}.items():
        (folder.path / name).write_text(json.dumps(data))
    assert repr((folder.info(), list(folder.results()), folder.findings())) == before


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 2**62 + 1, True, 0.1])
def test_every_element_and_any_text_reads_back_as_it_was(folder, value):
    failure = result(1, "wrong", reason=HOSTILE, worst=Worst((0,), value, value, math.inf), error=math.inf)
    folder.write_results([failure])
    folder.write_findings([finding([failure], result=failure, worst_result=failure)])
    [entry] = folder.findings()
    assert list(map(repr, [*folder.results(), entry.result, entry.worst_result])) == [repr(failure)] * 3
