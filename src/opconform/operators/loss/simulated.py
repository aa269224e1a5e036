"""The losses on the simulated device."""

from opconform.operators.simulated import Simulated

#: The CPU's kernels round each step to half, and nll_loss adds up in half too.
SIMULATED = Simulated(
    widened=(
        *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
        *("mse_loss", "mse_loss_backward"),
    )
)
