"""The vision functions on the simulated device."""

from opconform.operators.simulated import Simulated

SIMULATED = Simulated(
    dense=(".*pixel_(un)?shuffle",),
    widened=(".*(upsample|grid_sampler|affine_grid|col2im).*",),
    rounded_once=("affine_grid_generator_backward", "grid_sampler"),
)
