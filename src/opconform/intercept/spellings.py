"""All of torch's names for the built-in operators, gathered from their declarations and their families."""

from __future__ import annotations

import re
from collections import ChainMap
from functools import partial

from opconform.declaration.registry import BUILT_IN
from opconform.operators.families import import_from_families
from opconform.operators.spellings import Spellings, Translate, bound

_FAMILIES: list[Spellings] = [module.SPELLINGS for module in import_from_families("spellings")]
_SUBJECTS = re.compile("|".join(each.relatives for each in _FAMILIES if each.relatives))

FUNCTIONAL: dict[str, Translate] = {op: partial(bound, op) for op in BUILT_IN}
FUNCTIONAL |= ChainMap(*(dict(each.functional) for each in _FAMILIES))
NATIVE = FUNCTIONAL | dict(ChainMap(*(dict(each.native) for each in _FAMILIES)))
METHODS = NATIVE | dict(ChainMap(*(dict(each.methods) for each in _FAMILIES)))
WITH_EXTRAS = dict(ChainMap(*(dict(each.with_extras) for each in _FAMILIES)))
#: A function mode sees only the outer call of these.
COMPOSITES = {name for each in _FAMILIES for name in each.composites}
HIDDEN = [name for each in _FAMILIES for name in each.hidden]


def in_families(name: str) -> bool:
    """Whether a test that calls this function is taken to be about it. Tests use the others to prepare and compare."""
    return bool(_SUBJECTS.search(name))
