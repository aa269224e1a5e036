"""The parameter space of each operator, by rank and by mode."""

from opconform.suites.space import Space
from opconform.suites.spaces import conv, grid, movement, norm, pool, resize

SPACES: list[Space] = [space for module in (conv, pool, movement, norm, resize, grid) for space in module.SPACES]

for space in SPACES:
    siblings = [each for each in SPACES if (each.op, each.rank) == (space.op, space.rank)]
    space.turn, space.modes = siblings.index(space), len(siblings)
