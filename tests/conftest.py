import pytest
import torch


def pytest_collection_modifyitems(items):
    if not hasattr(torch._C, "_acc"):
        for item in items:
            if item.get_closest_marker("sim"):
                item.add_marker(pytest.mark.skip(reason="this torch is too old for the simulator"))
