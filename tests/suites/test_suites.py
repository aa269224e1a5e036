import itertools
import os
import random
from collections import defaultdict

import pytest
from cli_tools import opconform, results

from opconform.cases.names import parameter_of
from opconform.cases.vocabulary import DTYPES, LAYOUTS, NPU_FORMATS
from opconform.declaration.features import extents
from opconform.declaration.registry import OPERATORS
from opconform.operators.covering import cover
from opconform.suites.targets import Selection, load_target


def cases(suite, *ops):
    return [case for case, _ in load_target(suite, Selection.parse(ops, None))]


@pytest.fixture(scope="module")
def standard():
    return [call for case in cases("standard") for call in case.calls]


@pytest.mark.parametrize("strength", [1, 2, 3])
def test_covering_array_has_every_combination_in_few_rows(strength):
    axes = {name: range(count) for name, count in zip("abcdefg", (2, 5, 3, 4, 2, 3, 3))}
    rows = list(cover(axes, strength, random.Random(0)))
    for names in itertools.combinations(axes, strength):
        assert {tuple(row[name] for name in names) for row in rows} == set(itertools.product(*map(axes.get, names)))
    assert len(rows) <= 2 * (5, 20, 60)[strength - 1]


def test_standard_has_every_operator_dtype_and_layout_on_every_tensor(standard):
    layouts, ranks = defaultdict(set), defaultdict(int)
    for call in (call for call in standard if not call.rejects):
        for name, tensor in call.all_tensors.items():
            place = call.op, parameter_of(name)
            layouts[place].add(tensor.layout)
            ranks[place] = max(ranks[place], len(tensor.shape))
    assert {op for op, _ in layouts} == set(OPERATORS)
    assert {call.input.dtype for call in standard} == set(DTYPES)
    assert set().union(*layouts.values()) >= {*LAYOUTS, *NPU_FORMATS}
    missing = {}
    for (op, name), found in layouts.items():
        is_written = name == "out" or name == OPERATORS[op].destination({})
        is_vector = name == "bias" or (OPERATORS[op].family, name) == ("norm", "weight")
        if not (is_written or OPERATORS[op].original or name.startswith("direction.")):
            rank = 1 if is_vector else ranks[op, name]
            found |= {"channels_last"} if rank == 3 and "transposed" in found else set()  # the same strides
            missing[op, name] = {each for each, least in LAYOUTS.items() if least <= rank} - found
    assert {place: each for place, each in missing.items() if each} == {}


@pytest.mark.parametrize(
    ("op", "axis"),
    [
        ("conv2d", "input channels"),
        ("conv3d", "output channels"),
        ("avg_pool3d", "batch"),
        ("pad", "channels"),
        ("group_norm", "width"),
        ("grid_sample", "output height"),
    ],
)
def test_standard_straddles_each_limit(standard, op, axis):
    sizes = {extents(call).get(axis) for call in standard if call.op == op}
    assert sizes >= {2**power + step for power in (*range(3, 12), 15, 16) for step in (-1, 0, 1)}


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("conv2d", {"stride": 2, "padding": 3}),
        ("conv_transpose2d", {"stride": 4}),
        ("max_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("adaptive_avg_pool2d", {"output_size": 7}),
        ("pixel_unshuffle", {"downscale_factor": 8}),
    ],
)
def test_standard_runs_a_real_layer_on_each_path_with_few_and_many_channels(standard, op, arguments):
    reached = {
        (DTYPES[call.input.dtype].size, call.input.layout, call.input.shape[1] % 16 == 0)
        for call in standard
        if call.op == op and call.grad and arguments.items() <= call.args.items()
    }
    assert reached >= set(itertools.product((2, 4), ("contiguous", "channels_last"), (False, True)))


def test_filter_changes_no_case_and_full_contains_standard():
    some = cases("standard", "avg_pool1d")
    assert some == [case for case in cases("standard", "avg_*") if case.last.op == "avg_pool1d"]
    assert set(some) < set(cases("full", "avg_pool1d"))


def test_suite_is_the_same_in_every_process(tmp_path):
    environments = [{**os.environ, "PYTHONHASHSEED": n, "XDG_CACHE_HOME": str(tmp_path / n)} for n in "12"]
    lists = [opconform(tmp_path, "list", "--op", "group_norm", env=env).stdout for env in environments]
    assert lists[0] == lists[1] != ""


def test_huge_passes_two_to_the_31_in_each_family():
    import math

    calls = [case.last for case in cases("huge")]
    assert all(max(call.input.numel, math.prod(call.output_shape)) > 2**31 for call in calls)
    assert {OPERATORS[call.op].family for call in calls} == {"conv", "pool", "pad", "norm", "vision"}


def test_torch_npu_suite_has_the_thirty_large_group_norms():
    large = [case.last.input for case in cases("torch-npu", "group_norm") if case.last.args["num_groups"] == 32]
    assert (len(large), round(sum(tensor.numel for tensor in large) / 1e9, 2)) == (30, 1.12)


def test_fuzz_draws_the_same_valid_cases_for_a_seed(tmp_path):
    for out in "ab":
        done = opconform(
            tmp_path, "fuzz", "--backend", "sim:pad-gather", "--time", "2s", "--seed", 5, "--jobs", 1, "--out", out
        )
        assert done.returncode == 0, done.stdout
    first, second = ([each["case"] for each in results(tmp_path, out)] for out in "ab")
    count = min(len(first), len(second))
    assert first[:count] == second[:count] != []
