import os
import tempfile

import pytest

import a2c_runtime  # noqa: F401  turns the dependencies' telemetry off before any test imports them

if "A2C_VEC_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="a2c-vec-test-cache-")
    os.environ["A2C_VEC_CACHE"] = _cache.name
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["WANDB_MODE"] = "offline"


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run the gpu tests on stand_in_gpu.py")


def pytest_configure(config):
    if config.option.stand_in:
        os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
        config.addinivalue_line("filterwarnings", "ignore:overflow encountered")  # the native envs' generator wraps
        import stand_in_gpu

        stand_in_gpu.install()
        stand_in_gpu.install_native_envs()


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        kind = "stand-in" if item.config.option.stand_in else "real" if torch.cuda.is_available() else None
        if kind is None or marker.kwargs.get("only", kind) != kind:
            pytest.skip(f"needs a {marker.kwargs.get('only', 'CUDA')} device")


@pytest.fixture
def gpu(request):
    """The device's type, for a test that is marked gpu."""
    return "standin" if request.config.option.stand_in else "cuda"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
