"""Finds what the families' folders hold, so that a new operator or family needs no entry in any list."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from opconform import operators


@cache
def import_from_families(part: str) -> tuple[ModuleType, ...]:
    """Imports the module named `part` from every family that has one. If it is a package, its modules follow it."""
    modules = []
    for family in pkgutil.iter_modules(operators.__path__, f"{operators.__name__}."):
        name = f"{family.name}.{part}"
        if family.ispkg and find_spec(name):
            module = import_module(name)
            inside = pkgutil.walk_packages(getattr(module, "__path__", []), f"{name}.")
            modules += [module, *(import_module(each.name) for each in inside)]
    return tuple(modules)
