"""Products of matrices on the simulated device."""

from opconform.operators.simulated import Simulated

SIMULATED = Simulated(widened=("mm", "bmm", "mv", "dot", "addmm_?", "addmv", "addbmm", "baddbmm_?", "linear"))
