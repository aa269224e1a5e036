import pytest
import torch

from opconform.language import parse_case
from opconform.numerics.compare import Mismatch
from opconform.triage.looks import looks, where

RIGHT = torch.rand(2, 3, 5, 6, generator=torch.Generator().manual_seed(0)) + 1


@pytest.mark.parametrize(
    ("got", "words"),
    [
        (RIGHT * 0, "zeros"),
        (RIGHT * torch.nan, "NaN from finite inputs"),
        (RIGHT.roll(1, 3), "shifted by 1 along dimension 3"),
        (RIGHT.flip(2), "the right values, permuted"),
        (RIGHT * 0.75, "scaled by 0.75"),
        (RIGHT + 0.5, "off by a constant 0.5"),
        (torch.full((RIGHT.numel() * 4,), 0x7F, dtype=torch.uint8).view(torch.float32).view_as(RIGHT), "never written"),
        (RIGHT.square(), "None"),
    ],
)
def test_looks(got, words):
    mismatch = Mismatch(got, RIGHT.double(), torch.zeros_like(RIGHT), got != RIGHT)
    assert str(looks(mismatch, parse_case("pad(f32[2,3,5,6], ())").last)).startswith(words)


def test_where():
    wrong = torch.zeros(2, 20, 5, 6, dtype=torch.bool)
    wrong[:, 16:] = True
    assert where(wrong) == "only at the tail from index 16 of dimension 1"
    wrong[:] = True
    wrong[..., 1:-1, 1:-1] = False
    assert where(wrong) == "on the border of each plane"
    assert where(torch.arange(24).view(2, 3, 4) >= 7) == "every element from flat index 7 on"
