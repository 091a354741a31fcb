from importlib.util import find_spec
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party configs and timings, which may not be redistributed."""
    if not SHARED.is_dir():
        pytest.skip("needs third-party reference data in ../shared")
    return SHARED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if find_spec("torch") is None:
            pytest.skip("needs torch and an NVIDIA GPU")
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
