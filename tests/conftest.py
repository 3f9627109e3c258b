import gc
import os
import tempfile
from unittest import mock

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # the workers share the cores, so idle threads must not spin
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ["TORCH_HOME"] = (
    _home := tempfile.TemporaryDirectory()
).name  # timings taken beside other tests must not be kept

import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_backprop.kernels import calibration

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The collector would otherwise keep walking through every imported library and collected test."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _seeded_and_default(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("TORCH_BACKPROP_KERNELS", raising=False)


@pytest.fixture(autouse=True, scope="session")
def _every_trial_is_a_tie():
    """So the same kernels run on any machine."""
    with mock.patch.object(calibration, "time_ratio", return_value=1.0):
        yield


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture(params=["always", "never"])
def policy(request, monkeypatch):
    monkeypatch.setenv("TORCH_BACKPROP_KERNELS", request.param)
    return request.param


@pytest.fixture
def always(monkeypatch):
    """Kernels, packing and replay run however small the input."""
    monkeypatch.setenv("TORCH_BACKPROP_KERNELS", "always")


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_pictures(monkeypatch):
    """Drawing them takes longer than a small run."""
    for name in ("log_evaluation", "log_filters"):
        monkeypatch.setattr(f"torch_backprop.training.board.{name}", lambda *_: None)
    monkeypatch.setattr("torch_backprop.inspection.monitoring.dashboard.Dashboard.heat_map", lambda _: None)
