"""Pooling on the simulated device."""

from opconform.operators.simulated import Simulated

SIMULATED = Simulated(widened=(".*pool.*",))
