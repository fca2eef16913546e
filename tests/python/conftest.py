import os
from pathlib import Path

import pytest
from hypothesis import settings

from nybble import _core

settings.register_profile("nybble", derandomize=True, deadline=None, database=None)
settings.load_profile("nybble")


def _skip_unless_available(device):
    if reason := _core.why_unavailable(device):
        pytest.skip(f"{device} is not available: {reason}")
    return device


@pytest.fixture(params=["reference", "cpu", "cuda"])
def device(request):
    return _skip_unless_available(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def fast_device(request):
    """For work too large for the reference back end, or that is compared with it."""
    return _skip_unless_available(request.param)


@pytest.fixture(scope="session")
def shared_dir():
    folder = os.environ.get("NYBBLE_SHARED_DIR")
    if not folder or not Path(folder).is_dir():
        pytest.skip("NYBBLE_SHARED_DIR does not name a folder of published configs")
    return Path(folder)
