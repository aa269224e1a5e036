"""Normalisations."""

from opconform.declaration import (
    FLOATS,
    Independent,
    Number,
    Operator,
    Output,
    Reduced,
    SameAs,
    Size,
    Sizes,
    Tensor,
    Windowed,
)
from opconform.declaration.operator import SUM_DATA

NORM_DATA = (*SUM_DATA, "near eps", "constant")
#: Under autocast a half input meets float32 parameters.
NORM_DTYPES: dict[str, tuple[str, ...] | SameAs] = {"T": FLOATS, "W": SameAs("T", or_for_halves="f32")}

GROUP_NORM = Operator(
    "group_norm",
    params={
        "input": Tensor("batch (num_groups channels_per_group) *space"),
        "num_groups": Size("num_groups"),
        "weight": Tensor("(num_groups channels_per_group)", "W", default=None),
        "bias": Tensor("(num_groups channels_per_group)", "W", default=None),
        "eps": Number(1e-5, choices=(1e-3, 0.5, 1e-9)),
    },
    results={"output": Output("batch (num_groups channels_per_group) *space")},
    axes={"batch": Independent(), "num_groups": Independent(), "channels_per_group": Reduced(), "space": Windowed()},
    dtypes=NORM_DTYPES,
    data=NORM_DATA,
)

LAYER_NORM = Operator(
    "layer_norm",
    params={
        "input": Tensor("*rows *features"),
        "normalized_shape": Sizes("*features", lenient=True),
        "weight": Tensor("*features", "W", default=None),
        "bias": Tensor("*features", "W", default=None),
        "eps": Number(1e-5, choices=(1e-3, 0.5, 1e-9)),
    },
    results={"output": Output("*rows *features")},
    axes={
        "rows": Independent(ranks=(2, 1, 0, 3)),
        "features": Reduced(ranks=(1, 2, 3), usual=(64, 384, 768, 1024, 4096)),
    },
    dtypes=NORM_DTYPES,
    data=NORM_DATA,
)

OPERATORS = [GROUP_NORM, LAYER_NORM]
