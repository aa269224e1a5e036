"""Power-average pooling."""

from __future__ import annotations

import math
import random

from opconform.cases.data import input_fill
from opconform.cases.model import Arguments, Fill
from opconform.cases.vocabulary import DTYPES
from opconform.operators.pool.lp_spec import LP_POOLS
from opconform.operators.space import Pick, Space, along, window_input


class LpPoolSpace(Space):
    #: It is built on the kernels of an average pool, which has all the rows.
    is_alias = True
    spike = "huge spike"

    def __init__(self, rank: int) -> None:
        super().__init__(LP_POOLS[rank - 1], rank)
        self.options = {
            "power": (2, 1, 3, 4, 1.5, 0.5, -2, math.inf, -math.inf),
            "window": (2, 1, 3, "uneven", "whole"),
            "stride": (None, 1, 2, 3, "uneven"),
            "ceil": (False, True),
        }
        self.presets = (
            {},
            {"window": 3, "stride": 2},
            {"window": 3, "stride": 2, "ceil": True, "power": 3},
            {"window": "uneven", "stride": 1, "power": 1},
        )
        self.rarer_presets = ({"window": "whole", "power": 3}, {"power": 1.5, "ceil": True}, {"power": math.inf})
        self.sensitive = {"window": 3, "stride": 2}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        rank, sizes = self.rank, [pick[name] for name in self.spatial]
        is_whole = pick["window"] == "whole"
        kernel = [min(size, 17) for size in sizes] if is_whole else along(pick["window"], rank, (1, 2, 3, 5), rng)
        stride = kernel if pick["stride"] is None else along(pick["stride"], rank, (1, 2, 3, 4), rng)
        sizes = [window_input(*window, 0, 1, pick) for window in zip(sizes, kernel, stride)]
        power = pick["power"] if DTYPES[pick["dtype"]].is_float or 0 < pick["power"] < math.inf else 2
        windows = {"kernel_size": tuple(kernel), "stride": tuple(stride), "ceil_mode": pick["ceil"]}
        return {"input": self.shape(pick, sizes), "norm_type": power, **windows}

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        """Within what the power and the root are defined for, and what the dtype holds of the powers."""
        data, dtype, power = pick["data"], pick["dtype"], args["norm_type"]
        if name != "input":
            return self.companion_fill(data)
        if not DTYPES[dtype].is_float:
            return Fill("ints", (0, 9))
        if math.isinf(power) or data == "special":
            return input_fill(data, dtype, copies=False)
        if data in ("large", "small"):
            top = float(f"{(10 if dtype == 'f16' else 1e12) ** (1 / max(abs(power), 1)):.1g}")
            top = top if data == "large" else 1 / top
            return Fill("uniform", (top / 2, top))
        if power in (1, 2, 4):
            return input_fill(data, dtype, copies=False)
        return Fill("ints", (int(power < 1), 3)) if data == "whole" else Fill("uniform", (0.25, 2))
