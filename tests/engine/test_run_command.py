import os
import resource
import signal
import xml.etree.ElementTree as ET
from pathlib import Path

import psutil
import pytest
from cli_tools import opconform, results, start, statuses, stored, wait_for, write_kernels

PADS = "pad(f32[n], (1,1)) for n in range(1, {})"
MISBEHAVING = """
import ctypes
spoilt = False

def pad(x, p):
    global spoilt
    n = len(x)
    if spoilt:
        raise RuntimeError("an earlier error is sticky")
    if n == 2:
        ctypes.string_at(0)
    if n == 4:
        os._exit(0)
    if n == 6:
        sys.exit(3)
    if n == 8:
        time.sleep(1000)
    if n == 10:
        os.write(1, b"flood" * 2_000_000)
    if n == 12:
        return {"not": "a tensor"}
    if n == 14:
        spoilt = True
        raise ValueError("<b>]]>\\x00\\x1b[31m[red]\\ud800")
    if n == 16:
        raise NotImplementedError("no such size")
    return F.pad(x, p)
"""


def test_misbehaving_kernel_costs_only_its_own_case(tmp_path):
    done = opconform(
        tmp_path,
        "run",
        PADS.format(18),
        "--backend",
        write_kernels(tmp_path, MISBEHAVING),
        "--timeout",
        3,
        "--no-shrink",
    )
    special = {2: "crash", 4: "crash", 6: "crash", 8: "timeout", 12: "wrong", 14: "error", 16: "unsupported"}
    assert statuses(tmp_path) == {f"pad(f32[{n}], (1,1))": special.get(n, "pass") for n in range(1, 18)}
    assert done.returncode == 1
    assert "SIGSEGV" in done.stdout
    assert "opconform run 'pad(f32[2], (1,1))' --backend kernels.py" in done.stdout
    assert "flood" not in done.stdout + done.stderr
    assert "\x1b" not in done.stdout
    assert "[red]" in done.stdout
    assert len(ET.parse(tmp_path / "opconform-results" / "junit.xml").findall(".//testcase")) == 17


def test_crash_that_needs_an_earlier_case_fails_the_run_and_blames_the_pair(tmp_path):
    kernels = write_kernels(
        tmp_path,
        "seen = set()\ndef pad(x, p):\n    seen.add(len(x))\n    if len(seen) > 1: os.abort()\n    return F.pad(x, p)",
    )
    assert opconform(tmp_path, "run", PADS.format(3), "--backend", kernels, "--no-shrink").returncode == 1
    first, second = "pad(f32[1], (1,1))", "pad(f32[2], (1,1))"
    assert statuses(tmp_path) == {first: "pass", second: "pass", f"{first}; {second}": "crash"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bad.cases"], "bad.cases:2: unknown operator 'padd'; did you mean pad?"),
        (["rejected.cases"], "rejected.cases:2: conv1d(f32[1,2,4], f32[1,3,2])\n  invalid: the CPU rejects"),
        (["vast.cases"], "vast.cases:2: the case is too large"),
        (["smok"], "did you mean smoke?"),
        (["smoke", "--op", "conv9d"], "no operator or family matches"),
        (["pad(f32[2], (1,1))", "--dtype", "f16"], "nothing to check"),
        (["pad(f32[2], (1,1))", "--allow", "tf31"], "did you mean tf32?"),
        (["pad(f32[2], (1,1))", "--backend", "cpuu"], "did you mean cpu?"),
        (["pad(f32[2], (1,1))", "--backend", "npu"], "torch_npu is not installed"),
        ([PADS.format(50), "--backend", "broken.py"], "broken.py:4: cannot be imported: ZeroDivisionError"),
        ([PADS.format(5), "--backend", "empty.py"], "Nothing was checked"),
        (["pad(f32[2], (1,1))", "--out", "theirs"], "will not overwrite"),
        (["smoke", "--shard", "0/2"], "--shard takes I/N"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_exits_with_2_and_says_why_once(tmp_path, arguments, message):
    lines = {
        "bad": "padd(f32[2], (1,1))",
        "rejected": "conv1d(f32[1,2,4], f32[1,3,2])",
        "vast": "pad(f64[10**6,10**6], (1,1))",
    }
    for name, line in lines.items():
        (tmp_path / f"{name}.cases").write_text(f"pad(f32[2], (1,1))\n{line}\n")
    write_kernels(tmp_path, "1 / 0", "broken.py")
    write_kernels(tmp_path, "", "empty.py")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "report.html").write_text("mine")
    done = opconform(tmp_path, "run", "--backend", "cpu", *arguments)
    assert (done.returncode, (done.stdout + done.stderr).count(message)) == (2, 1), done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert (tmp_path / "theirs" / "report.html").read_text() == "mine"


@pytest.mark.sim
def test_broken_torch_npu_is_named_and_other_backends_work(tmp_path):
    site = tmp_path / "site"
    (site / "torch_npu-1.dist-info").mkdir(parents=True)
    (site / "torch_npu-1.dist-info" / "METADATA").write_text("Name: torch_npu\nVersion: 1\n")
    (site / "torch_npu-1.dist-info" / "entry_points.txt").write_text(
        "[torch.backends]\ntorch_npu = torch_npu:_autoload\n"
    )
    (site / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    named = opconform(tmp_path, "run", PADS.format(3), "--backend", "npu", env=env)
    assert named.returncode == 2
    assert "libhccl.so" in named.stderr
    assert "CANN" in named.stderr
    simulated = opconform(tmp_path, "run", "pad(f32[1,2,3,3].nc1hwc0, (1,1))", "--backend", "sim", env=env)
    assert simulated.returncode == 0, simulated.stderr
    assert "The NPU was simulated" in simulated.stdout
    assert results(tmp_path)[0]["formats"] == {"input": "nc1hwc0"}
    info = stored(tmp_path, "run.json")
    assert (info["simulated"], info["switches"]["allow_hf32"]) == (True, False)


def test_entry_point_backend_gets_its_argument_on_each_device(tmp_path):
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info" / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (tmp_path / "plug-1.dist-info" / "entry_points.txt").write_text("[opconform.backends]\nplug = plug:Plug\n")
    (tmp_path / "plug.py").write_text(
        "from opconform.backends.base import Backend\n"
        "class Plug(Backend):\n"
        "    def __init__(self, argument): self.name = argument\n"
        "    def run(self, call, arguments):\n"
        "        open(f'used-{self.name}', 'w').close()\n"
        "        return super().run(call, arguments)\n"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    done = opconform(tmp_path, "run", PADS.format(900), "--backend", "plug:0,plug:1", "--jobs", 1, env=env)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("used-*")) == ["used-0", "used-1"]


STALLING = """
def pad(x, p):
    while len(x) == 20 and not os.path.exists("go"):
        open("stalled", "w").close()
        time.sleep(0.05)
    return F.pad(x, p)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_stopped_run_leaves_no_process_and_resumes(tmp_path, how):
    arguments = ("run", PADS.format(40), "--backend", write_kernels(tmp_path, STALLING))
    journal = tmp_path / "opconform-results" / "results.jsonl"
    process = start(
        tmp_path, *arguments, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_for(lambda: (tmp_path / "stalled").exists() and journal.read_text().count("\n") == 19)
    assert "another run is using" in opconform(tmp_path, *arguments).stderr
    family = psutil.Process(process.pid).children(recursive=True)
    (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
    output = process.communicate()[0]
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
    if how == signal.SIGINT:
        assert (process.returncode, "Traceback" in output) == (130, False)
        assert stored(tmp_path, "run.json")["counts"] == {"pass": 19}
    with journal.open("a") as file:
        file.write('{"case": "pad(f32[20], (1,')
    (tmp_path / "go").touch()
    assert "another seed" in opconform(tmp_path, *arguments, "--resume", "--seed", 1).stderr
    assert opconform(tmp_path, *arguments, "--resume").returncode == 0
    assert sorted(each["case"] for each in results(tmp_path)) == sorted(f"pad(f32[{n}], (1,1))" for n in range(1, 40))


def test_check_strides_is_recorded_and_a_resumed_run_must_keep_it(tmp_path):
    arguments = "run", PADS.format(3), "--backend", "cpu"
    assert opconform(tmp_path, *arguments, "--check-strides").returncode == 0
    assert stored(tmp_path, "run.json")["rerun_options"] == ["--check-strides"]
    assert "another way of judging" in opconform(tmp_path, *arguments, "--resume").stderr
    (tmp_path / "opconform.toml").write_text("check-strides = true")
    assert "another way of judging" in opconform(tmp_path, *arguments, "--resume", "--no-check-strides").stderr
    assert opconform(tmp_path, *arguments, "--resume").returncode == 0


def test_resume_refuses_other_cases_or_a_changed_helper_module(tmp_path):
    (tmp_path / "helper.py").write_text("from torch.nn.functional import pad")
    backend = ("--backend", write_kernels(tmp_path, "from helper import pad"))
    assert opconform(tmp_path, "run", PADS.format(3), *backend).returncode == 0
    assert "another suite" in opconform(tmp_path, "run", PADS.format(4), *backend, "--resume").stderr
    (tmp_path / "helper.py").write_text("from torch.nn.functional import pad  # changed")
    assert "another kernels file" in opconform(tmp_path, "run", PADS.format(3), *backend, "--resume").stderr
    assert len(results(tmp_path)) == 2


def test_full_disk_leaves_a_readable_journal(tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    arguments = ("run", PADS.format(400), "--backend", "cpu")
    done = opconform(tmp_path, *arguments, preexec_fn=small_disk, env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"})
    assert (done.returncode, "cannot write to" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert 0 < len(results(tmp_path)) < 399
    assert opconform(tmp_path, *arguments, "--resume").returncode == 0
    assert len(results(tmp_path)) == len(statuses(tmp_path)) == 399


def test_verdicts_do_not_depend_on_jobs_or_shards(tmp_path):
    arguments = ("run", "smoke", "--op", "pool", "--backend", "cpu", "--no-shrink")

    def verdicts(out):
        return {each["case"]: (each["status"], each.get("worst")) for each in results(tmp_path, out)}

    opconform(tmp_path, *arguments, "--jobs", 1, "--out", "whole")
    for number in (1, 2):
        opconform(tmp_path, *arguments, "--jobs", 3, "--shard", f"{number}/2", "--out", f"part{number}")
    assert not verdicts("part1").keys() & verdicts("part2").keys()
    assert verdicts("part1") | verdicts("part2") == verdicts("whole")
    assert len(verdicts("whole")) > 50


def test_case_too_large_for_the_machine_is_skipped_and_counted(tmp_path):
    done = opconform(
        tmp_path, "run", "pad(f32[2], (1,1))", "pad(f64[10**6,10**6], (1,1))", "--backend", "cpu", "--skip-oversized"
    )
    assert done.returncode == 0
    assert stored(tmp_path, "run.json")["counts"] == {"pass": 1, "skipped": 1}
    assert "too large: it needs about" in done.stdout


def test_project_defaults(tmp_path):
    (tmp_path / "my.cases").write_text("pad(f32[2], (1,1))\nmax_pool1d(f32[1,4], 2)\n")
    (tmp_path / "pyproject.toml").write_text('[tool.opconform]\ntargets = ["my.cases"]\nop = "pool"\n')
    (tmp_path / "below").mkdir()
    assert opconform(tmp_path / "below", "list").stdout == "max_pool1d(f32[1,4], 2)\n"
    assert opconform(tmp_path, "list", "--op", "pad").stdout == "pad(f32[2], (1,1))\n"
    (tmp_path / "opconform.toml").write_text("timeot = 3\n")
    assert "opconform.toml: unknown key 'timeot'; did you mean timeout?" in opconform(tmp_path, "list").stderr


def test_readme_example_is_found(tmp_path):
    kernels = Path(__file__).parents[2] / "examples" / "buggy_kernels.py"
    assert opconform(tmp_path, "run", "--backend", kernels, "--op", "conv2d").returncode == 1
    [finding] = stored(tmp_path, "findings.json")
    assert finding["case"] == "conv2d(f32[1,17,1,1], f32[1,17,1,1])"
    assert finding["needs"] == ["input channels above 16 and not a multiple of 16"]
