import os

import pytest
import torch

from opconform.custom.files import REGISTERED_IN
from opconform.declaration.registry import BUILT_IN, OPERATORS

torch.set_num_threads(1)  # the tests themselves run in parallel


@pytest.fixture(autouse=True)
def forget_users_operators():
    yield
    if REGISTERED_IN:
        REGISTERED_IN.clear()
        OPERATORS.clear()
        OPERATORS.update(BUILT_IN)


def pytest_configure(config):
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache" / "home")  # for the generated suites


def pytest_collection_modifyitems(items):
    if not hasattr(torch._C, "_acc"):
        for item in items:
            if item.get_closest_marker("sim"):
                item.add_marker(pytest.mark.skip(reason="this torch is too old for the simulator"))
