"""Results folders made without running a kernel, and the command line to read them with."""

import json
import subprocess
import sys
from pathlib import Path

from opconform.reports.write import write_reports
from opconform.results.findings import Finding, Picture
from opconform.results.folder import ResultsFolder
from opconform.results.model import Result, Status, Worst
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary

HOSTILE = (
    "</script><script>window.hacked=1</script><!--<script> <img src=x onerror='window.hacked=1'> \"&amp; ]]> "
    "a|b \\| `c` **d** _e_ [f](g) {{ 7*7 }}\n# h\x1b[31m\x00\ud800 é"
)
HOSTILE_SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\x00", "\\x00").replace("\ud800", "\\ud800")


def line(number, op="avg_pool2d", dtype="f32", layout="contiguous"):
    return f"{op}({dtype}[1,{number},4,4]{'' if layout == 'contiguous' else '.' + layout}, 2)"


def result(number, status="pass", op="avg_pool2d", dtype="f32", layout="contiguous", **details):
    details = {"case": line(number, op, dtype, layout), "reason": None if status == "pass" else "why", **details}
    return Result(status=Status(status), op=op, dtype=dtype, layout=layout, **details)


def finding(members, smallest=1, **details):
    failure = result(smallest, "wrong", worst=Worst((0, 0, 3, 5), float("nan"), 4.0, 0.001))
    picture = Picture([0, 0, 2, 4], [1, 1, 4, 6], [[1, 2], [0, "nan"]], [[1, 2], [-3, 4]], [[0, 0.5], [3000, "inf"]])
    defaults = {"case": failure.case, "result": failure, "summary": "the last row is wrong", "picture": picture}
    return Finding(cases=len(members), members=[each.case for each in members], **(defaults | details))


def store(path, results, findings=(), scripts=None, **facts):
    """What a run leaves behind."""
    facts = {"backend": "cpu", "device": "cpu (test)", "planned": len(results), "complete": True, **facts}
    info, folder = RunInfo(**facts), ResultsFolder(path)
    path.mkdir()
    folder.start(info)
    folder.write_results(results)
    folder.write_findings(findings)
    for name, text in (scripts or {}).items():
        with folder.replacing(name) as file:
            file.write(text)
    write_reports(folder, info, Summary(results))
    return path


def hostile_run(path):
    text = HOSTILE
    failure = result(1, "error", op=text, dtype=text, layout=text, case=text, reason=text, mode=text)
    results = [
        failure,
        result(2, "unsupported", reason=text),
        result(3, "wrong", known=text),
        result(4, case=f"x{text}", closeness=0.5),
        result(5, "crash", reason=text),
    ]
    words = {"needs": [text], "irrelevant": [text], "where": text, "looks": text, "notes": [text]}
    findings = [finding([failure], case=text, result=failure, summary=text, repro="javascript:hacked=1//.py", **words)]
    facts = {"backend": text, "device": text, "command": text, "started": text, "versions": {text: text}}
    return store(path, results, findings, allow=[text], rerun_options=[text], stale_expectations=[text], **facts)


def opconform(*args, cwd=None, python=()):
    command = [sys.executable, *python, "-m", "opconform", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=120)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def read_json(path):
    return json.loads(Path(path).read_text())
