"""The reference of each operator. A family's `bounds.py` lists its own in `REFERENCES`."""

from __future__ import annotations

from opconform.declaration.operator import Operator
from opconform.declaration.registry import get_operator
from opconform.operators.families import import_from_families
from opconform.operators.reference import Reference

#: Users' operators are added here.
REFERENCES: dict[Operator, Reference] = {
    reference.operator: reference for module in import_from_families("bounds") for reference in module.REFERENCES
}


def get_reference(op: str) -> Reference:
    return REFERENCES[get_operator(op)]
