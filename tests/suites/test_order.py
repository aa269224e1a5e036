"""The order in which generated cases run, and the cache that keeps it."""

import os
from collections import Counter

import pytest
from cli_tools import opconform, results

from opconform.language import parse_case
from opconform.runs.plan import Plan
from opconform.suites.order import best_first
from opconform.suites.targets import Selection, load_target
from opconform.suites.traits import traits

OPS = ("avg_pool2d", "softmax", "mm", "gather")
FILTER = ("--op", ",".join(OPS))


def listed(folder, *words, **options):
    done = opconform(folder, "list", *words, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def standard(tmp_path_factory):
    return listed(tmp_path_factory.mktemp("order"), "standard", *FILTER)


def test_ordering_loses_no_case_and_smoke_comes_first(tmp_path, standard):
    assert sorted(standard) == sorted(case.id for case, _ in load_target("standard", Selection.parse(OPS, None)))
    smoke = listed(tmp_path, "smoke", *FILTER)
    assert standard[: len(smoke)] == smoke
    assert {parse_case(line).last.op for line in smoke[: len(OPS)]} == set(OPS)


def test_a_filter_keeps_the_order(tmp_path, standard):
    assert listed(tmp_path, "--op", "mm") == [line for line in standard if parse_case(line).last.op == "mm"]


def test_the_first_tenth_has_a_tenth_of_each_operator_and_nearly_every_trait(standard):
    cases = list(map(parse_case, standard))
    first = cases[: len(cases) // 10]
    counts, first_counts = (Counter(case.last.op for case in each) for each in (cases, first))
    for op in OPS:
        assert 0.08 < first_counts[op] / counts[op] < 0.12
        every, early = ({t for case in each if case.last.op == op for t in traits(case)} for each in (cases, first))
        assert len(early) > 0.85 * len(every)
        late = {value for name, value in every - early if name in ("dtype", "backward", "input layout")}
        assert late <= ({"i64", "bool"} if op == "softmax" else set())  # it takes those only through a cast


def test_a_new_trait_goes_before_a_repeat_and_a_cheap_case_before_a_costly_one():
    lines = ["relu(f32[3,5])", "relu(f32[5,3])", "relu(f16[3,5])", "relu(f16[5,3])"]
    assert best_first(list(map(parse_case, lines)), [1, 1, 2, 1], fixed=1)[:2] == [0, 3]


def test_one_worker_runs_the_cases_as_they_are_listed(tmp_path):
    words = ("--op", "mm,softmax", "--dtype", "f16")
    assert opconform(tmp_path, "run", *words, "--backend", "sim", "--jobs", 1).returncode == 0
    assert [each["case"] for each in results(tmp_path)] == listed(tmp_path, *words)


def test_shards_share_out_the_cases_and_keep_their_order(standard):
    shards = []
    for number in (1, 2):
        plan = Plan()
        plan.add_suite("standard", Selection.parse(OPS, None))
        plan.keep_shard(number, 2)
        shards.append([task.case().id for task in plan.tasks()])
        assert shards[-1] == list(filter(set(shards[-1]).__contains__, standard))
    assert sorted(shards[0] + shards[1]) == sorted(standard)


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path):
    def with_cache(name):
        return listed(tmp_path, "--op", "mm", env={**os.environ, "XDG_CACHE_HOME": str(tmp_path / name)})

    made = with_cache("cache")
    [kept] = tmp_path.glob("cache/opconform/suites-*/*")
    whole, written = kept.read_bytes(), kept.stat().st_mtime_ns
    assert (with_cache("cache"), kept.stat().st_mtime_ns) == (made, written)
    kept.write_bytes(whole[: len(whole) // 2])
    assert (with_cache("cache"), len(kept.read_bytes()) > len(whole) // 2) == (made, True)
    (tmp_path / "a file").touch()
    assert with_cache("a file") == made
