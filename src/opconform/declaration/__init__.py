"""The words in which an operator is declared. None of this package needs torch."""

from opconform.cases.model import Fill
from opconform.cases.vocabulary import FLOATS, FP8, HALVES, INTEGERS
from opconform.declaration.axes import Computed, Fixed, Independent, Reduced, Windowed
from opconform.declaration.dtypes import Dtypes, SameAs
from opconform.declaration.elementwise import elementwise
from opconform.declaration.operator import Operator
from opconform.declaration.params import (
    Choice,
    Dim,
    DtypeArgument,
    Flag,
    Index,
    Integer,
    Mask,
    Number,
    Output,
    Param,
    Size,
    Sizes,
    Tensor,
    Tensors,
)

__all__ = [
    "FLOATS",
    "FP8",
    "HALVES",
    "INTEGERS",
    "Choice",
    "Computed",
    "Dim",
    "DtypeArgument",
    "Dtypes",
    "Fill",
    "Fixed",
    "Flag",
    "Independent",
    "Index",
    "Integer",
    "Mask",
    "Number",
    "Operator",
    "Output",
    "Param",
    "Reduced",
    "SameAs",
    "Size",
    "Sizes",
    "Tensor",
    "Tensors",
    "Windowed",
    "elementwise",
]
