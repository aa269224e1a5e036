import xml.etree.ElementTree as ET

import pytest
from cli_tools import opconform, results, statuses, stored
from device_tools import pads, run_on, starts

WRONG_IF_EVEN = "def pad(x, p):\n    return F.pad(x, p) + (len(x) % 2 == 0)"
POOLS = "max_pool1d(f32[1,n], 1) for n in range(1, 30)"


def test_max_failures_stops_shrinks_and_resumes(tmp_path):
    done = run_on(tmp_path, WRONG_IF_EVEN, pads(41), "--max-failures", 3)
    assert (done.returncode, stored(tmp_path, "run.json")["counts"]) == (1, {"pass": 3, "wrong": 3})
    assert "6 of 40 cases ran (15%). Left out: 34 by --max-failures 3." in done.stdout
    assert stored(tmp_path, "findings.json")[0]["repro"]
    done = run_on(tmp_path, WRONG_IF_EVEN, pads(41), "--resume", "--no-shrink")
    assert len(results(tmp_path)) == len(statuses(tmp_path)) == 40
    assert "partial" not in done.stdout and stored(tmp_path, "run.json")["complete"]


def test_max_failures_counts_no_inherited_failure(tmp_path):
    (tmp_path / "old.py").write_text("import torch.nn.functional as F\n" + WRONG_IF_EVEN)
    done = run_on(tmp_path, WRONG_IF_EVEN + " + (len(x) == 15)", pads(41), "--max-failures", 1, "--baseline", "old.py")
    assert done.returncode == 1 and results(tmp_path)[-1]["case"] == "pad(f32[15], (1,1))"


def test_time_reaches_every_operator_cuts_off_a_hang_and_gives_a_partial_verdict(tmp_path):
    source = "max_pool1d = F.max_pool1d\ndef pad(x, p):\n    time.sleep(999 * (len(x) == 4))\n    return F.pad(x, p)"
    done = run_on(tmp_path, source, pads(30), POOLS, "--time", "3s", "-j1")
    assert done.returncode == 0 and "6 of 58 cases ran (10.3%). Left out: 52 by --time 3s." in done.stdout
    assert "pad(f32[4], (1,1)) had run for" in done.stderr
    assert {each["op"] for each in results(tmp_path)} == {"pad", "max_pool1d"}
    gate = opconform(tmp_path, "report", "opconform-results", "--gate")
    assert gate.returncode == 0 and "partial" in gate.stdout
    for name in ("summary.md", "report.html"):
        assert "The run is partial" in (tmp_path / "opconform-results" / name).read_text()
    junit = ET.parse(tmp_path / "opconform-results" / "junit.xml").getroot()
    assert (junit.get("tests"), junit.get("skipped"), junit.get("errors")) == ("7", "1", "0")


def test_max_elements_counts_results_too_and_shards_add_up(tmp_path):
    for number in (1, 2):
        options = ("--max-elements", 10, "--shard", f"{number}/2", "--out", number)
        opconform(tmp_path, "run", pads(21), "max_pool1d(f32[1,11], 1)", "--backend", "cpu", *options)
    merged = opconform(tmp_path, "report", 1, 2, "--out", "all", "--gate")
    assert merged.returncode == 0 and "Left out: 13 by --max-elements 10. No case of max_pool1d ran." in merged.stdout
    journal = tmp_path / "all" / "results.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[1:]))
    assert opconform(tmp_path, "report", "all", "--gate").returncode == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--time=soon", "--time: 'soon' is not a length of time"),
        ("--time=0m", "--time must be above 0"),
        ("--max-failures=0", "--max-failures must be above 0"),
        ("--max-elements=-1", "--max-elements must be above 0"),
        ("--max-elements=2", "nothing to check"),
        ("--time=0.00000001", "Nothing was checked"),
    ],
)
def test_bad_limits_exit_with_2(tmp_path, option, message):
    done = opconform(tmp_path, "run", pads(5), "--backend", "cpu", option)
    assert (done.returncode, message in done.stdout + done.stderr) == (2, True), done.stderr


def test_an_operator_that_always_hangs_is_given_up_and_the_others_are_checked(tmp_path):
    source = """
    max_pool1d = F.max_pool1d
    def pad(x, p):
        time.sleep(0 if os.path.exists("well") else 999)
        return F.pad(x, p)
    """
    done = run_on(tmp_path, source, pads(101), POOLS, "--timeout", 0.5, "-j1", "--no-shrink")
    assert (done.returncode, stored(tmp_path, "run.json")["counts"]) == (1, {"pass": 29, "timeout": 10})
    assert "Left out: 90 of pad, where nearly every case hung or crashed" in done.stdout
    (tmp_path / "well").touch()
    run_on(tmp_path, source, pads(101), POOLS, "--resume", "--no-shrink")
    assert stored(tmp_path, "run.json")["counts"] == {"pass": 119, "timeout": 10}


@pytest.mark.parametrize("crashing", ["len(x) <= 25", "len(x) > 75"])
def test_a_long_run_of_crashes_is_not_nearly_every_case(tmp_path, crashing):
    run_on(tmp_path, f"def pad(x, p):\n    if {crashing}: os.abort()\n    return F.pad(x, p)", pads(101), "--no-shrink")
    assert stored(tmp_path, "run.json")["counts"] == {"pass": 75, "crash": 25}


def test_an_operator_that_was_given_up_is_shrunk_in_few_starts(tmp_path):
    lines = "avg_pool2d(f16[2,c,9,8].channels_last, k, 2) for c in range(1, 21) for k in (2, 3)"
    run_on(tmp_path, "def avg_pool2d(*args, **kwargs): os.abort()", lines, "-j1")
    [finding] = stored(tmp_path, "findings.json")
    assert (finding["case"], finding["cases"], bool(finding["repro"])) == ("avg_pool2d(f32[1,1,1,1], 1)", 20, True)
    assert starts(tmp_path) <= 20 + 12
