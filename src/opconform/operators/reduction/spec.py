"""Reductions, scans and sorts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opconform.cases.model import Arguments, Shape
from opconform.cases.names import OUT
from opconform.cases.vocabulary import DTYPES
from opconform.declaration import FLOATS, INTEGERS, DtypeArgument, Dtypes, Flag, Integer, Number, Param, readers
from opconform.errors import CaseError
from opconform.operators.reduction.along import Along, Reduction, one_or_several

NUMBERS = (*FLOATS, *INTEGERS)
EVERY_DTYPE = (*NUMBERS, "bool")
#: For an operator that computes in floating point, and takes the others by converting them.
CONVERTED = Dtypes(FLOATS, rare=(*INTEGERS, "bool"))


class Variance(Reduction):
    def bind(self, positional: Sequence[Any], keywords: Arguments) -> Arguments:
        """The older `unbiased` is a correction of 1 or 0. It may stand in the place of `dim`."""
        if len(positional) == 2 and isinstance(positional[1], bool):
            positional = (positional[0], None, positional[1])
        if "unbiased" in keywords:
            if "correction" in keywords:
                raise CaseError("var takes correction or unbiased, but not both")
            keywords = {"correction" if name == "unbiased" else name: each for name, each in keywords.items()}
        args = super().bind(positional, keywords)
        if args["correction"] is None or isinstance(args["correction"], bool):
            args["correction"] = int(args["correction"] is not False)
        return args


class Truth(Reduction):
    empty_dim_is_all = False


class TopK(Along):
    def shape_of_results(self, args: Arguments, dims: tuple[int, ...]) -> Shape | None:
        if not 0 <= args["k"] <= self.length(args):
            return None
        return tuple(args["k"] if position in dims else size for position, size in enumerate(args["input"].shape))


class Sort(Along):
    def stated_defaults(self, args: Arguments) -> Sequence[str]:
        return () if args.get(OUT) is None else ("stable",)


def _asked_for(args: Arguments) -> str:
    return (args["dtype"] and args["dtype"].name) or args["input"].dtype


def _promoted(args: Arguments) -> str:
    return _asked_for(args) if args["dtype"] or args["input"].is_float else "i64"


def _floating(args: Arguments) -> str:
    return args["input"].dtype if DTYPES[args["input"].dtype].is_float else "f32"


def _truth(args: Arguments) -> str:
    return "u8" if args["input"].dtype == "u8" else "bool"


_DIMS = {"dim": Param(one_or_several, None, least=0), "keepdim": Flag()}
_ONE_DIM = {"dim": Integer(None, least=0), "keepdim": Flag()}
_LAST = Integer(-1, least=0)
_DTYPE = {"dtype": DtypeArgument("R", ())}
_ORDER = {"dim": _LAST, "descending": Flag(), "stable": Param(lambda value: readers.flag(value or False), False)}
_WITH_INDICES = {"values": None, "indices": "i64"}

SUM = Reduction("sum", _DIMS | _DTYPE, {"output": _promoted}, EVERY_DTYPE, has_second_derivative=True)
MEAN = Reduction("mean", _DIMS | _DTYPE, {"output": _asked_for}, CONVERTED, has_second_derivative=True)
VAR = Variance("var", {"dim": _DIMS["dim"], "correction": Number(1, (0, 2)), "keepdim": Flag()}, {"output": None})
AMAX, AMIN = (Reduction(name, _DIMS, {"output": None}, EVERY_DTYPE, kin="amax") for name in ("amax", "amin"))
ARGMAX, ARGMIN = (Reduction(name, _ONE_DIM, {"output": "i64"}, NUMBERS, kin="argmax") for name in ("argmax", "argmin"))
ANY, ALL = (Truth(name, _DIMS, {"output": _truth}, ("bool", *NUMBERS), kin="any") for name in ("any", "all"))
VECTOR_NORM = Reduction(
    "vector_norm",
    {"ord": Number(2, (1, 3)), **_DIMS, **_DTYPE},
    {"output": _asked_for},
    torch="torch.linalg.vector_norm",
)
LOGSUMEXP = Reduction(
    "logsumexp", {"dim": Param(one_or_several, least=0), "keepdim": Flag()}, {"output": _floating}, CONVERTED
)
CUMSUM = Along(
    "cumsum",
    {"dim": Integer(least=0), **_DTYPE},
    {"output": _promoted},
    EVERY_DTYPE,
    has_in_place=True,
    has_second_derivative=True,
)
TOPK = TopK("topk", {"k": Integer(), "dim": _LAST, "largest": Flag(True), "sorted": Flag(True)}, _WITH_INDICES, NUMBERS)
SORT = Sort("sort", _ORDER, _WITH_INDICES, EVERY_DTYPE)
ARGSORT = Sort("argsort", _ORDER, {"output": "i64"}, EVERY_DTYPE, kin="sort")

OPERATORS = [SUM, MEAN, VAR, AMAX, AMIN, ARGMAX, ARGMIN, ANY, ALL, VECTOR_NORM, LOGSUMEXP, CUMSUM, TOPK, SORT, ARGSORT]
