"""Convolution on the simulated device."""

from opconform.operators.simulated import Simulated

SIMULATED = Simulated(widened=(r".*conv(olution|_|\dd).*",))
