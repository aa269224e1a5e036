"""Which of torch_npu's behaviours the stand-in shows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """The defaults are a healthy 910B. Operators go by their aten names, such as "avg_pool3d_backward"."""

    #: What `get_device_name` says. Internal formats start on before the 910B, and an Ascend950 forces them off.
    chip: str = "Ascend910B1"
    #: False is torch_npu on a machine with no device.
    has_device: bool = True
    #: Whether float32 convolutions lose precision while `torch.npu.conv.allow_hf32` is on, as it is at first.
    hf32_rounds: bool = False
    #: Operators that have no kernel, and so fall back to the CPU.
    cpu_fallback: tuple[str, ...] = ()
    #: Operators that return, and leave the device in an error that every later synchronisation raises.
    failing: tuple[str, ...] = ()
    #: Whether it has torch_npu's limits, error texts, index dtypes, silent fallbacks and task queue.
    quirks: bool = False
    #: How long the device takes to start, and with `quirks` to compile each new call of its older kernels.
    start_seconds: float = 0.0
    compile_seconds: float = 0.0
