"""Padding on the simulated device."""

from opconform.operators.simulated import Simulated

SIMULATED = Simulated(dense=("constant_pad_nd",), widened=(r".*pad\dd.*",), rounded_once=("_pad_circular",))
