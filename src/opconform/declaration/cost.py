"""Estimates of a case's memory and time. They depend on the case alone, so every machine agrees on them."""

from __future__ import annotations

import math
from typing import NamedTuple

from opconform.cases.geometry import geometry
from opconform.cases.model import Call, Case
from opconform.cases.vocabulary import DTYPES
from opconform.declaration.registry import get_operator

#: A case that would take more than this to judge whole is large: it is judged in blocks, on all cores.
LARGE_BYTES = 2**28
#: Float64 copies that the reference and its bound make of each element.
WORKING_COPIES = 10
#: What any case costs, in elements.
OVERHEAD = 30_000
#: Second derivatives take this many times the work and memory of first ones. They are never judged in blocks.
SECOND_ORDER_FACTOR = 3


class Cost(NamedTuple):
    tensor_bytes: int  # inputs, output and gradients
    working_bytes: int  # the reference, for one block
    large: bool
    work: int


def call_cost(call: Call) -> Cost:
    operator, shape = get_operator(call.op), call.output_shape
    output, elements, stored = math.prod(shape or (0,)), 0, 0
    for name, tensor in call.all_tensors.items():
        size = DTYPES[tensor.dtype].size
        elements += tensor.numel
        span = (
            tensor.numel if tensor.layout == "contiguous" else geometry(tensor.shape, tensor.layout, tensor.strides).end
        )
        stored += size * (span + tensor.numel * (name in call.differentiated))
    stored += sum(math.prod(each.shape or (0,)) * DTYPES[each.dtype].size for each in call.results.values())
    terms, scratch = (1, 0) if shape is None else (operator.terms(call.args), operator.scratch(call.args))
    second_order = SECOND_ORDER_FACTOR if call.is_second_order else 1
    working = 8 * int((elements + output) * WORKING_COPIES + output * scratch) * second_order
    large = max(working, stored) > LARGE_BYTES
    if large and shape is not None and not call.is_second_order:
        working = max(working // max(operator.pieces(call), 1), LARGE_BYTES)
    work = (OVERHEAD + elements + output * (1 + terms // 16 + int(scratch) // 6)) * (3 if call.grad else 1)
    return Cost(stored, working, large, work * second_order)


def case_cost(case: Case) -> Cost:
    if len(case.calls) == 1:
        return call_cost(case.calls[0])
    stored, working, large, work = zip(*map(call_cost, case.calls))
    return Cost(sum(stored), max(working), any(large), sum(work))


def largest_tensor(call: Call) -> int:
    return max(math.prod(call.output_shape or (0,)), *(tensor.numel for tensor in call.tensors.values()))


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
