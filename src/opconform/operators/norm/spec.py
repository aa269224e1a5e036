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

OPERATORS = [GROUP_NORM]
