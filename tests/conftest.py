import os

from hypothesis import settings

# For a checkout that is not installed. The entry point has this same name, so the plugin never loads twice.
pytest_plugins = ["megatron_det.testing.plugin", "tests.environments"]

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure(config):
    # The other tests are written for the CPU layer, and their golden values are the CPU's.
    if "gpu" not in config.option.markexpr.replace("not gpu", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
