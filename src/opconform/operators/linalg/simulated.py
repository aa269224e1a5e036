"""Products of matrices on the simulated device."""

from opconform.operators.simulated import Simulated

#: The forms in place and with `out=`, which reach the device under names of their own.
SIMULATED = Simulated(widened=("addmm_", "baddbmm_", "linear"))
