"""Losses."""

from __future__ import annotations

from functools import reduce

from opconform.cases.model import Arguments, Shape
from opconform.declaration import Choice, Computed, Fill, Flag, Integer, Number, Output, Param, Reduced, Tensor
from opconform.declaration.promotion import dtype_name, promote_types
from opconform.operators.loss.declared import ClassLoss, Loss, has_probabilities, reduction_of

REDUCTIONS = ("mean", "none", "sum")
WEIGHTS = Fill("uniform", (0.25, 2))
_REDUCTION = Choice(REDUCTIONS, "mean")


def _losses(*groups: str) -> Computed:
    """The axes of the output: those of the samples, unless they are reduced."""

    def sizes(args: Arguments, axes: dict[str, Shape]) -> Shape:
        return tuple(size for name in groups for size in axes[name]) if reduction_of(args) == "none" else ()

    return Computed(sizes)


def _promoted(args: Arguments) -> str:
    """The tensors have been given one rank, so a 0-d one counts like any other."""
    return reduce(
        promote_types, (dtype_name(args[name]) for name in ("input", "target", "weight") if args[name] is not None)
    )


def _class_loss(name: str, **more: Param) -> ClassLoss:
    return ClassLoss(
        name,
        params={
            "input": Tensor("*batch classes *space"),
            "target": Tensor("*batch *space"),
            "weight": Tensor("classes", default=None, fill=WEIGHTS, differentiable=False),
            "size_average": Flag(None),
            "ignore_index": Integer(-100, least=0),
            "reduce": Flag(None),
            "reduction": _REDUCTION,
            **more,
        },
        results={
            "output": Output(
                "*losses", lambda args: _promoted(args) if has_probabilities(args) else args["input"].dtype
            )
        },
        axes={
            "batch": Reduced(ranks=lambda args: int(len(args["input"].shape) > 1)),
            "classes": Reduced(),
            "space": Reduced(ranks=lambda args: max(len(args["input"].shape) - 2, 0)),
            "losses": _losses("batch", "space"),
        },
    )


CROSS_ENTROPY = _class_loss("cross_entropy", label_smoothing=Number(0, choices=(0.1, 0.5, 1.0)))
NLL_LOSS = _class_loss("nll_loss")

MSE_LOSS = Loss(
    "mse_loss",
    params={
        "input": Tensor("*elements", broadcasts=True),
        "target": Tensor("*elements", broadcasts=True),
        "size_average": Flag(None),
        "reduce": Flag(None),
        "reduction": _REDUCTION,
        "weight": Tensor("*elements", default=None, broadcasts=True, fill=WEIGHTS, differentiable=False),
    },
    results={"output": Output("*losses", _promoted)},
    axes={"elements": Reduced(ranks=(2, 1, 4, 3, 0)), "losses": _losses("elements")},
)

BINARY_CROSS_ENTROPY = Loss(
    "binary_cross_entropy_with_logits",
    params={
        "input": Tensor("*elements"),
        "target": Tensor("*elements"),
        "weight": Tensor("*elements", default=None, broadcasts=True, fill=WEIGHTS, differentiable=False),
        "size_average": Flag(None),
        "reduce": Flag(None),
        "reduction": _REDUCTION,
        "pos_weight": Tensor("*elements", default=None, broadcasts=True, fill=WEIGHTS, differentiable=False),
    },
    # torch builds the result in place, in a tensor that it derives from the target.
    results={"output": Output("*losses", lambda args: args["target"].dtype)},
    axes={"elements": Reduced(ranks=(2, 1, 4, 3, 0)), "losses": _losses("elements")},
)

OPERATORS = [CROSS_ENTROPY, NLL_LOSS, MSE_LOSS, BINARY_CROSS_ENTROPY]
