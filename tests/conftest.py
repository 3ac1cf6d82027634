import os

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        import torch

        count = mark.kwargs.get("count", mark.args[0] if mark.args else 1)
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} CUDA device(s); this machine has {torch.cuda.device_count()}")
