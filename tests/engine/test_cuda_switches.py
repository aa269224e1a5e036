import torch

from opconform.backends.torch_device import Cuda
from opconform.language import parse_case
from opconform.numerics.allowances import Allowances


def test_tf32_is_on_only_for_operators_that_allow_it():
    backend = Cuda("cpu", Allowances.parse(["tf32:conv1d"]))  # the switches exist without a GPU
    seen = []
    for line in ("conv1d(f32[1,1,2], f32[1,1,1])", "conv2d(f32[1,1,2,2], f32[1,1,1,1])"):
        with backend.running(parse_case(line).last):
            seen.append((torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32))
    assert seen == [(True, True), (False, False)]
    switches = backend.describe().switches
    assert (switches["cudnn.allow_tf32"], switches["allow_tf32_for"]) == (False, ["conv1d"])
