import pytest
import torch

torch.set_num_threads(1)  # the tests themselves run in parallel


def pytest_collection_modifyitems(items):
    if not hasattr(torch._C, "_acc"):
        for item in items:
            if item.get_closest_marker("sim"):
                item.add_marker(pytest.mark.skip(reason="this torch is too old for the simulator"))
