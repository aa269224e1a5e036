"""The reference of each operator. A family's `bounds.py` lists its own in `REFERENCES`."""

from __future__ import annotations

from opconform.declaration.operator import Operator
from opconform.declaration.registry import BUILT_IN, get_operator
from opconform.operators.families import import_from_families
from opconform.operators.reference import Reference

#: Users' operators are added here.
REFERENCES: dict[Operator, Reference] = {
    reference.operator: reference for module in import_from_families("bounds") for reference in module.REFERENCES
}

REFERENCES |= {each: REFERENCES[each.original].for_twin(each) for each in BUILT_IN.values() if each.original}


def get_reference(op: str) -> Reference:
    return REFERENCES[get_operator(op)]
