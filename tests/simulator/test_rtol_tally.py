import math

import pytest
import torch

from opconform.numerics.rtol import BLOCK_ELEMENTS, RtolTally


def failure(expected, got):
    tally = RtolTally(1e-4, 1e-3)
    tally.add(expected, got)
    return tally.failure()


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 100), (torch.float16, 1000), (torch.bfloat16, 0)])
def test_the_share_of_outliers_is_counted_over_all_blocks(dtype, allowed):
    expected = torch.ones(1, 1000, 1000, dtype=dtype)
    assert expected.numel() > BLOCK_ELEMENTS
    got = expected.clone()
    got[0, 0, :allowed] = 2
    assert failure(expected, got) is None
    got[0, -1, -1] = 2
    assert failure(expected.mT, got.mT)


def test_parts_count_as_one_result():
    tally = RtolTally()
    tally.add(torch.ones(1), torch.zeros(1))
    assert "1 have an absolute error" in tally.failure()
    tally.add(torch.ones(20_000), torch.ones(20_000))
    assert tally.failure() is None


@pytest.mark.parametrize(
    ("expected", "got", "passes"),
    [
        ([1e-6], [5e-5], True),
        ([1e6], [1e6 + 50], True),
        ([1e-6, 1e6], [5e-5, 1e6 + 50], False),  # the two counts need not be of the same elements
        ([100_000], [100_001], True),
        ([100], [101], False),
        ([math.nan, 1], [math.nan, 1], True),
        ([math.nan, 1], [1, math.nan], False),
        ([math.inf], [math.inf], False),
        ([True], [False], False),
        ([1.0], [1], False),
        ([1.0], [[1.0]], False),
        (1.0, 1.0, True),
        ([], [], True),
    ],
)
def test_the_rule(expected, got, passes):
    assert (failure(torch.tensor(expected), torch.tensor(got)) is None) == passes
