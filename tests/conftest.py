import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

# No deadline: a kernel's first call compiles it.
settings.register_profile(
    "keyrow",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("keyrow")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds ml-latest-small, open-bandit and minionerec-sid."""
    folder = os.environ.get("KEYROW_TEST_DATA")
    if not folder:
        pytest.skip("set KEYROW_TEST_DATA to the folder of real data sets")
    return Path(folder)


@pytest.fixture(scope="module", params=["cpu"])
def device(request):
    """Where a contract test puts its tables."""
    return torch.device(request.param)


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="module", params=["numba"])
def backend(request):
    """The `name` of an op's kernels, and the `device` on which they run."""
    return SimpleNamespace(name=request.param, device=torch.device("cpu"))
