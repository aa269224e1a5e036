"""Signs that a machine is meant to have an accelerator, whether or not torch can use it. No torch."""

from __future__ import annotations

import glob
import os
import shutil

from opconform.errors import BackendUnavailable


def _first_sign(devices: str, tool: str) -> str | None:
    return next(iter(glob.glob(devices)), None) or shutil.which(tool)


def nvidia_driver() -> str | None:
    """A toolkit or a CUDA build of torch is no sign: many machines without a GPU have those."""
    return _first_sign("/dev/nvidia[0-9c]*", "nvidia-smi")


def ascend_without_torch_npu() -> str | None:
    """Call it where torch_npu is not installed."""
    sign = _first_sign("/dev/davinci*", "npu-smi") or os.environ.get("ASCEND_HOME_PATH")
    return f"this machine has an Ascend set-up ({sign}), but torch_npu is not installed" if sign else None


def instead_of_simulating(obstacles: list[str]) -> BackendUnavailable:
    return BackendUnavailable(
        f"auto found an accelerator that does not work: {'; '.join(obstacles)}. "
        "Repair it, or name a backend, such as --backend sim for the simulated NPU"
    )
