import os
import tempfile

import pytest

import a2c_runtime  # noqa: F401  turns the dependencies' telemetry off before any test imports them

if "A2C_VEC_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="a2c-vec-test-cache-")
    os.environ["A2C_VEC_CACHE"] = _cache.name
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["WANDB_MODE"] = "offline"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
