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

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        action="store_true",
        help="only the tests that take `device` or `gpu`: on CUDA, or else on the CPU by an accelerator's path",
    )


def rehearsing(config):
    return config.getoption("accelerator") and not torch.cuda.is_available()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = ["cpu", *["cuda"] * torch.cuda.is_available()]
        metafunc.parametrize(
            "device", devices[-1:] if metafunc.config.getoption("accelerator") else devices, indirect=True
        )


def pytest_collection_modifyitems(config, items):
    if config.getoption("accelerator"):
        items[:] = [item for item in items if {"device", "gpu"} & set(item.fixturenames)]


def pytest_collection_finish():
    """The collector would otherwise keep walking through every imported library and collected test."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report a leak


@pytest.fixture(autouse=True)
def _seeded_and_default(monkeypatch, pytestconfig):
    torch.manual_seed(0)
    monkeypatch.delenv("TORCH_BACKPROP_KERNELS", raising=False)
    if rehearsing(pytestconfig):
        monkeypatch.setenv("TORCH_BACKPROP_KERNELS", "aten")


@pytest.fixture(autouse=True, scope="session")
def _every_trial_is_a_tie():
    """So the same kernels run on any machine."""
    with mock.patch.object(calibration, "time_ratio", return_value=1.0):
        yield


@pytest.fixture
def device(request, monkeypatch):
    monkeypatch.setattr("torch_backprop.core.devices.small_bytes", lambda _: 0)  # or a GPU would get PyTorch's ops
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture(params=["always", "never"])
def policy(request, monkeypatch):
    if request.param == "always":
        request.getfixturevalue("always")
    else:
        monkeypatch.setenv("TORCH_BACKPROP_KERNELS", request.param)
    return request.param


@pytest.fixture
def always(monkeypatch, pytestconfig):
    """Kernels, packing and replay run however small the input."""
    monkeypatch.setenv("TORCH_BACKPROP_KERNELS", "fused" if rehearsing(pytestconfig) else "always")


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_pictures(monkeypatch):
    """Drawing them takes longer than a small run."""
    for name in ("log_evaluation", "log_filters"):
        monkeypatch.setattr(f"torch_backprop.training.board.{name}", lambda *_: None)
    monkeypatch.setattr("torch_backprop.inspection.monitoring.dashboard.Dashboard.heat_map", lambda _: None)
