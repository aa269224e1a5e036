"""What the fork server imports once, so that a dead worker is replaced in milliseconds. It starts no device."""

import gc
import os
import warnings
from contextlib import suppress

# torch would import every device extension now, and fail as a whole if one of them lacks its toolkit.
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages spare large tensors most of their page faults
gc.disable()
with suppress(Exception), warnings.catch_warnings():  # a worker will meet the same error, and report it
    warnings.simplefilter("ignore")
    import opconform.backends.registry
    import opconform.engine.check
    import opconform.engine.soundness  # noqa: F401

    if os.environ.pop("OPCONFORM_PRELOAD_BACKWARD", None):
        import torch.fx.experimental.symbolic_shapes  # noqa: F401  # autograd imports it on first use, slowly
gc.freeze()
gc.enable()
