import os

# Set before torch loads. The models here are tiny, and spinning threads starve the tests' other processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

# The same examples on every run, however busy the machine is.
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Every test, and every process that it starts, gets an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LM_DATAMODULES_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    monkeypatch.setattr("lm_datamodules.files.transfer.RETRY_WAITS", (0, 0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
