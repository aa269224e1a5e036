import json
import shutil
from pathlib import Path

import pytest
from reports.report_samples import finding, opconform, read_json, result, store

from opconform.results.folder import ResultsFolder

REPORTS = ("report.html", "summary.md", "junit.xml")
SCRIPT = "repro/avg_pool2d_0123abcd.py"


def shard(tmp_path, number, count=2, results=None, name=None, **facts):
    results = [result(number * 10), result(number * 10 + 1)] if results is None else results
    return store(tmp_path / (name or f"shard{number}"), results, shard=[number, count], **facts)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def test_rebuilding_gives_the_same_files_and_only_the_gate_fails(tmp_path):
    failure = result(2, "wrong")
    run = store(tmp_path / "run", [result(1), failure], [finding([failure])])
    before = contents(run)
    for name in REPORTS:
        (run / name).unlink()
    done = opconform("report", run)
    assert (done.returncode, "does not conform" in done.stdout) == (0, True)
    assert contents(run) == before
    assert opconform("report", run, "--gate").returncode == 1


def test_a_stored_folder_of_format_1_is_read(tmp_path):
    sample = Path(__file__).with_name("format_1")
    assert opconform("report", sample, "--out", tmp_path / "out", "--gate").returncode == 1
    assert "max_pool2d" in (tmp_path / "out/report.html").read_text()
    assert opconform("diff", sample, tmp_path / "out").returncode == 0


@pytest.mark.parametrize("command", ["report", "diff"])
def test_no_heavy_library_is_imported(tmp_path, command):
    done = opconform(command, *[store(tmp_path / "run", [result(1)])] * 2, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "opconform.results.folder" in imported
    assert not imported & {"torch", "numpy", "rich.console"}


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("run.json", None, "it has no run.json"),
        ("run.json", lambda text: text[:40], "truncated"),
        ("run.json", lambda text: '{"name": "other"}', "another program"),
        ("run.json", lambda text: json.dumps(json.loads(text) | {"format_version": 99}), "upgrade opconform"),
        ("run.json", lambda text: json.dumps(json.loads(text) | {"seed": "0"}), "got `str` - at `$.seed`"),
        ("results.jsonl", None, "cannot read"),
        ("results.jsonl", lambda text: "oops\n" + text, "results.jsonl:1"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, name, damage, message):
    good, bad = store(tmp_path / "good", [result(1)]), store(tmp_path / "bad", [result(1)])
    if damage:
        (bad / name).write_text(damage((bad / name).read_text()))
    else:
        (bad / name).unlink()
    before = contents(good)
    for done in (opconform("report", bad, "--out", good), opconform("diff", good, bad)):
        assert done.returncode == 2 and message in done.stderr
    assert contents(good) == before


def test_a_half_written_last_line_is_skipped_with_one_warning(tmp_path):
    run = store(tmp_path / "run", [result(1), result(2)])
    whole = (run / "results.jsonl").read_text()
    (run / "results.jsonl").write_text(whole + '{"case": "av')
    done = opconform("report", run)
    assert (done.returncode, done.stderr.count("half-written")) == (0, 1)
    (run / "results.jsonl").write_text(whole[:-20])
    done = opconform("report", run)
    assert done.returncode == 2 and "holds 1 of 2" in done.stdout
    assert "No verdict" in (run / "report.html").read_text()


def test_shards_make_a_whole_folder_and_one_given_twice_counts_once(tmp_path):
    one = shard(tmp_path, 1, backend="npu:0", stale_expectations=["a", "b"], unreached_expectations=["c", "d"])
    two = shard(tmp_path, 2, backend="npu:1", stale_expectations=["b", "c"], unreached_expectations=["d"])
    copy = shutil.copytree(one, tmp_path / "copy")
    done = opconform("report", two, one, copy, two, "--out", tmp_path / "all", "--gate")
    assert done.returncode == 0 and "given twice" in done.stderr
    info = ResultsFolder(tmp_path / "all").info()
    assert (info.shard, info.planned, info.counts, info.backend) == (None, 4, {"pass": 4}, "npu:0,npu:1")
    assert (info.stale_expectations, info.unreached_expectations) == (["b", "c"], ["d"])
    assert set(contents(tmp_path / "all")) == {"run.json", "results.jsonl", "findings.json", *REPORTS}
    assert (tmp_path / "all/junit.xml").read_text().count("<testcase") == 4


def test_a_retried_shard_does_not_hide_its_failure(tmp_path):
    folders = [shard(tmp_path, 1), shard(tmp_path, 1, results=[result(10, "wrong"), result(11)], name="flaky")]
    assert opconform("report", *folders, shard(tmp_path, 2), "--out", tmp_path / "all", "--gate").returncode == 1


def test_missing_shards_are_named_and_can_be_added_later(tmp_path):
    one, two, three, four = (shard(tmp_path, number, 4) for number in range(1, 5))
    some = tmp_path / "some"
    done = opconform("report", one, three, "--out", some)
    assert done.returncode == 2
    for text in (done.stdout, (some / "report.html").read_text(), (some / "summary.md").read_text()):
        assert "Missing: shards 2, 4." in text and "conforms" not in text
    alone = opconform("report", one)
    assert alone.returncode == 2 and "shards 2, 3, 4" in alone.stdout
    assert opconform("report", some, one, two, four, "--out", tmp_path / "all").returncode == 0
    assert read_json(tmp_path / "all/run.json")["counts"] == {"pass": 8}


def test_an_interrupted_shard_is_named(tmp_path):
    folders = shard(tmp_path, 1), shard(tmp_path, 2, planned=5, complete=False)
    done = opconform("report", *folders, "--out", tmp_path / "all")
    assert done.returncode == 2 and "shard2 is incomplete" in done.stderr


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"seed": 1}, "seed"),
        ({"backend": "npu"}, "backend"),
        ({"count": 3}, "number of shards"),
        ({"fingerprints": {"cases": "other"}}, "suite"),
    ],
)
def test_parts_of_different_runs_are_refused(tmp_path, facts, message):
    done = opconform("report", shard(tmp_path, 1), shard(tmp_path, 2, **facts), "--out", tmp_path / "all")
    assert done.returncode == 2 and "not parts of one run" in done.stderr and message in done.stderr
    assert not (tmp_path / "all").exists()


def test_two_whole_runs_are_refused(tmp_path):
    runs = [store(tmp_path / day, [result(1)], started=day) for day in ("monday", "tuesday")]
    assert "two whole runs" in opconform("report", *runs, "--out", tmp_path / "all").stderr


def test_merging_overwrites_no_shard_and_no_run_that_was_not_named(tmp_path):
    one, two, earlier = shard(tmp_path, 1), shard(tmp_path, 2), store(tmp_path / "opconform-results", [result(1)])
    before = contents(one), contents(earlier)
    assert opconform("report", one, two, "--out", one).returncode == 2
    assert opconform("report", one, two, cwd=tmp_path).returncode == 2
    assert (contents(one), contents(earlier)) == before


def test_equal_findings_become_one_and_scripts_travel(tmp_path):
    a, b, c, d, e = (result(number, "wrong") for number in range(20, 25))
    (tmp_path / "private.py").write_text("not a script of the run")
    first = [finding([a], repro=SCRIPT, patterns=[{"op": "x"}]), finding([b], 17, needs=["channels above 16"])]
    second = [
        finding([c], patterns=[{"op": "x"}, {"op": "y"}]),
        finding([d], 170, needs=["channels above 16"], repro="../private.py"),
        finding([e], 3, repro=SCRIPT),
    ]
    one = shard(tmp_path, 1, results=[a, b], findings=first, scripts={SCRIPT: "print(1)"})
    two = shard(tmp_path, 2, results=[c, d, e], findings=second, scripts={SCRIPT: "print(2)"})
    done = opconform("report", one, two, "--out", tmp_path / "all")
    assert done.returncode == 0 and "no readable script ../private.py" in done.stderr
    same, alike, other = ResultsFolder(tmp_path / "all").findings()
    assert (same.cases, same.members, same.patterns) == (2, [a.case, c.case], [{"op": "x"}, {"op": "y"}])
    assert (alike.cases, alike.case, alike.repro) == (2, first[1].case, None)
    assert [(tmp_path / "all" / each.repro).read_text() for each in (same, other)] == ["print(1)", "print(2)"]
