"""Normalisations."""

from opconform.declaration import (
    FLOATS,
    Flag,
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
from opconform.operators.norm.running import RunningNorm, Statistic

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

RMS_NORM = Operator(
    "rms_norm",
    params={
        "input": Tensor("*rows *features"),
        "normalized_shape": Sizes("*features"),
        "weight": Tensor("*features", "W", default=None),
        "eps": Number(None, choices=(1e-6, 1e-5, 0.5)),
    },
    results={"output": Output("*rows *features")},
    axes={
        "rows": Independent(ranks=(2, 1, 0, 3)),
        "features": Reduced(ranks=(1, 2, 3), usual=(64, 128, 896, 4096, 5120)),
    },
    dtypes=NORM_DTYPES,
    data=NORM_DATA,
)


def _running_norm(name: str, switch: str, *, per_instance: bool) -> RunningNorm:
    return RunningNorm(
        name,
        switch,
        per_instance=per_instance,
        params={
            "input": Tensor("batch channels *space"),
            "running_mean": Statistic(required=not per_instance),
            "running_var": Statistic(required=not per_instance, positive=True),
            "weight": Tensor("channels", "W", default=None),
            "bias": Tensor("channels", "W", default=None),
            switch: Flag(per_instance),
            "momentum": Number(0.1, choices=(0.9, 1.0, 0.0, 0.01)),
            "eps": Number(1e-5, choices=(1e-3, 0.5, 1e-9)),
        },
        results={
            "output": Output("batch channels *space"),
            "running_mean": Output("channels", "W", when=switch, updates="running_mean"),
            "running_var": Output("channels", "W", when=switch, updates="running_var"),
        },
        # Even instance norm reduces its batch, into the running statistics.
        axes={
            "batch": Reduced(),
            "channels": Independent(usual=(16, 64, 96, 256)),
            "space": Reduced(ranks=(2, 1, 3) if per_instance else (2, 0, 1, 3)),
        },
        dtypes=NORM_DTYPES,
        data=NORM_DATA,
    )


BATCH_NORM = _running_norm("batch_norm", "training", per_instance=False)
INSTANCE_NORM = _running_norm("instance_norm", "use_input_stats", per_instance=True)

OPERATORS = [GROUP_NORM, LAYER_NORM, RMS_NORM, BATCH_NORM, INSTANCE_NORM]
