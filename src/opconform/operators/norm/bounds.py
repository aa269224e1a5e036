"""The references of the normalisations."""

from __future__ import annotations

from typing import Any

import torch

from opconform.cases.model import Arguments
from opconform.numerics.normalised import Normalised
from opconform.operators.bounded import Bounded
from opconform.operators.norm.spec import OPERATORS


class NormReference(Bounded):
    def compute(self, args: Arguments) -> Any:
        if args["weight"] is None and args["bias"] is not None:  # torch's backward raises without a weight
            args = {**args, "weight": torch.ones_like(args["bias"])}
        return super().compute(args)


REFERENCES = [NormReference(operator, Normalised()) for operator in OPERATORS]
