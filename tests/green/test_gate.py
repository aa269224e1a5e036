"""A backend with four faults, the file that `expect` writes for it, and each way in which it can get worse."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cli_tools import opconform, stored, write_kernels

from opconform.errors import UsageError
from opconform.expectations.file import Expectations
from opconform.language import parse_case
from opconform.results.model import Result, Status, Symptom

SAMPLE = Path(__file__).parents[1] / "samples" / "expectations_2.toml"
CASES = """\
grad(avg_pool2d(T[2,c,n,n], k, ceil_mode=m)) TYPES for c in (2,3) for n in (7,8) for k in (2,3) for m in (False,True)
grad(conv2d(T[2,c,n,n], T[3,c,k,k], stride=s)) TYPES for c in (3,16,17,20) for n in (5,6) for k in (1,3) for s in (1,2)
grad(pad(T[2,3,n,5], (p,1,0,2), mode=m)) TYPES for n in (4,5) for p in (1,2) for m in ('constant','reflect','replicate')
grad(group_norm(T[2,4,n], g)) TYPES for n in (5,9,30) for g in (1,2,4)
grad(pixel_shuffle(T[n,36,2,3], f)) TYPES for n in (1,2) for f in (2,3)
""".replace("TYPES", "for T in (f32,f16)")
KERNELS = """
WORSE = os.environ.get("WORSE")

def avg_pool2d(x, size, ceil_mode=False):
    y = F.avg_pool2d(x.double(), size, ceil_mode=ceil_mode)
    if ceil_mode and x.shape[-1] % size or WORSE == "a new fault beside it" and ceil_mode:
        y = y * 0.5
    return y.to(x.dtype)

def conv2d(x, weight, stride=1):
    kept = 16 if x.shape[1] > 16 else 1 if WORSE == "a new fault in the same operator" and stride == 2 else None
    return F.conv2d(x[:, :kept].double(), weight[:, :kept].double(), stride=stride).to(x.dtype)

def pad(x, widths, mode="constant"):
    if mode == "replicate":
        raise RuntimeError("illegal memory access" if WORSE == "another exception" else f"no tiling for {x.numel()}")
    return F.pad(x.double(), widths, mode).to(x.dtype)

def group_norm(x, groups):
    factor = {"a slight error becomes gross": 1.9, "a slight error becomes NaN": float("nan")}.get(WORSE, 1.002)
    return (F.group_norm(x.double(), groups) * (factor if x.dtype == torch.float32 else 1)).to(x.dtype)

if WORSE != "an operator is gone":
    def pixel_shuffle(x, factor):
        if WORSE == "a dtype is gone" and x.dtype == torch.float16:
            raise NotImplementedError
        return F.pixel_shuffle(x.detach() if WORSE == "a backward pass is gone" else x, factor)
"""
REGRESSIONS = [
    "a new fault beside it",
    "a new fault in the same operator",
    "a slight error becomes gross",
    "a slight error becomes NaN",
    "another exception",
    "an operator is gone",
    "a dtype is gone",
    "a backward pass is gone",
]
RUN = ("run", "all.cases", "--backend", "kernels.py", "-j1", "--no-shrink")
GATED = (*RUN, "--expect", "expectations.toml")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    (folder / "all.cases").write_text(CASES)
    write_kernels(folder, KERNELS)
    assert opconform(folder, *RUN, "--out", "first").returncode == 1
    assert opconform(folder, "expect", "first").returncode == 0
    return folder


def worse(how):
    return {**os.environ, "WORSE": how}


def test_four_faults_take_few_entries(recorded):
    assert 4 <= len(Expectations(recorded / "expectations.toml").patterns) <= 8


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_same_backend_is_green(recorded, seed):
    done = opconform(recorded, *GATED, "--seed", seed)
    assert done.returncode == 0, done.stdout
    assert not stored(recorded, "run.json").get("stale_expectations")


@pytest.mark.parametrize("how", REGRESSIONS)
def test_a_regression_is_red_in_every_gate(recorded, how):
    assert opconform(recorded, *GATED, "--out", "now", env=worse(how)).returncode == 1
    assert opconform(recorded, "report", "now", "--gate").returncode == 1
    assert opconform(recorded, "diff", "first", "now", "--gate").returncode == 1


def test_lost_support_is_red_across_shards_and_in_pytest(recorded):
    env = worse("a backward pass is gone")
    for shard in (1, 2):
        opconform(recorded, *GATED, "--shard", f"{shard}/2", "--out", f"shard{shard}", env=env)
    assert opconform(recorded, "report", "shard1", "shard2", "--gate", "--out", "merged").returncode == 1
    (recorded / "pytest.ini").touch()
    options = ["--opconform-backend", "kernels.py", "--opconform-expect", "expectations.toml"]
    command = [sys.executable, "-m", "pytest", "all.cases", *options]
    codes = [subprocess.run(command, cwd=recorded, env=each, capture_output=True).returncode for each in (env, None)]
    assert codes == [1, 0]


def test_expect_says_what_it_accepts(recorded):
    env = worse("an operator is gone")
    shutil.copy(recorded / "expectations.toml", recorded / "later.toml")
    opconform(recorded, *RUN, "--out", "later", env=env)
    assert "Accepted: pixel_shuffle" in opconform(recorded, "expect", "later", "-o", "later.toml").stdout
    assert opconform(recorded, *RUN, "--expect", "later.toml", env=env).returncode == 0


def test_measuring_gives_a_file_of_format_1_its_limits(recorded):
    entries = '# mine\nversion = 1\n[[expect]]\nop = "group_norm"\nstatus = "wrong"\nreason = "a ticket"\n'
    (recorded / "old.toml").write_text(entries)
    command, env = (*RUN, "--op", "group_norm", "--expect", "old.toml"), worse("a slight error becomes gross")
    assert opconform(recorded, *command, env=env).returncode == 0
    opconform(recorded, "expect", "first", "-o", "old.toml", "--measure")
    assert (recorded / "old.toml").read_text().startswith("# mine\nversion = 2\n")
    assert [opconform(recorded, *command, env=each).returncode for each in (env, None)] == [1, 0]


def test_format_2_limits_the_size_and_the_text_of_a_failure():
    sample = Expectations(SAMPLE)
    for error in (0.005, 0.5, 0.6):
        case = parse_case("avg_pool2d(f32[1,3,4,4], 2)")
        sample.mark(Result.of(case, Status.WRONG, symptom=Symptom.VALUES, tensor="output", error=error))
    assert [(each.key, each.recorded, each.found) for each in sample.tallies(0)[:2]] == [
        ("cases", 3, 3),
        ("worse", 1, 2),
    ]
    texts = [f"RuntimeError: size {size} is not implemented here: code {code}" for size, code in ((8, 507), (9, 161))]
    assert [sample.mark(Result.of(parse_case("pad(f32[2], (1,1))"), Status.ERROR, each)) for each in texts] == [1, None]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_error = 0.01", 'max_error = "1%"', ":3: max_error takes a number"),
        ("max_error = 0.01\n", "", ":3: worse counts the failures above max_error"),
        ("cases = 3", 'cases = "pad(f32[2], (1,1))"', "a case line goes under `case`"),
        ('"4 of 5"', '"5 of 4"', "avg_pool2d.forward.f32 takes a count"),
        ("[checked]", '[[expect]]\nstatus = "wrong"\nreason = "x"\n[checked]', ":20: this entry would match every"),
    ],
)
def test_a_mistake_in_format_2_names_its_entry(tmp_path, old, new, message):
    (tmp_path / "e.toml").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(UsageError) as error:
        Expectations(tmp_path / "e.toml")
    assert message in str(error.value)
