"""torch's other names for the losses. Below `torch.nn.functional`, a reduction is a number."""

from __future__ import annotations

from typing import Any

from opconform.operators.spellings import Found, Spellings, bound

MEAN = 1


def _reduction(code: int) -> str:
    if code not in range(3):
        raise TypeError("no such reduction")
    return ("none", "mean", "sum")[code]


def _cross_entropy(
    self: Any,
    target: Any,
    weight: Any = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Found:
    options = {"ignore_index": ignore_index, "reduction": _reduction(reduction), "label_smoothing": label_smoothing}
    return bound("cross_entropy", self, target, weight, **options)


def _nll_loss(self: Any, target: Any, weight: Any = None, reduction: int = MEAN, ignore_index: int = -100) -> Found:
    return bound("nll_loss", self, target, weight, ignore_index=ignore_index, reduction=_reduction(reduction))


def _mse_loss(self: Any, target: Any, reduction: int = MEAN) -> Found:
    return bound("mse_loss", self, target, reduction=_reduction(reduction))


def _binary(self: Any, target: Any, weight: Any = None, pos_weight: Any = None, reduction: int = MEAN) -> Found:
    options = {"reduction": _reduction(reduction), "pos_weight": pos_weight}
    return bound("binary_cross_entropy_with_logits", self, target, weight, **options)


SPELLINGS = Spellings(
    native={
        "cross_entropy_loss": _cross_entropy,
        **dict.fromkeys(("nll_loss", "nll_loss2d", "nll_loss_nd"), _nll_loss),
        "mse_loss": _mse_loss,
        "binary_cross_entropy_with_logits": _binary,
    },
    with_extras=dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll_loss),
)
