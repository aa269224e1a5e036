"""The dtype and the shape that each result and derivative of a call must have."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from opconform.cases.model import Call, Shape
from opconform.cases.names import differentiated_by, result_label
from opconform.engine.verdict import wrong
from opconform.results.model import Result, Symptom
from opconform.tensors.values import TORCH_DTYPES


class Form(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    or_dtype: torch.dtype | None = None


Forms = dict[str, Form]


def forms_of(call: Call, shapes: dict[str, Shape]) -> Forms:
    """`shapes` are those of the results. A derivative is like the tensor that it is taken by."""
    forms = {
        name: Form(TORCH_DTYPES[each.dtype], shapes[name], TORCH_DTYPES.get(each.or_dtype or ""))
        for name, each in call.results.items()
    }
    if call.incoming:
        tensors = call.all_tensors
        for name in call.derivatives:
            like = tensors[differentiated_by(name)]
            forms[name] = Form(TORCH_DTYPES[like.dtype], like.shape)
    return forms


def check_form(forms: Forms, name: str, got: Tensor) -> Result | None:
    dtype, shape, or_dtype = forms[name]
    if got.dtype not in (dtype, or_dtype):
        return wrong(Symptom.DTYPE, f"{result_label(name)}: dtype {got.dtype}, expected {dtype}", name)
    if got.shape != shape:
        return wrong(Symptom.SHAPE, f"{result_label(name)}: shape {list(got.shape)}, expected {list(shape)}", name)
    return None
