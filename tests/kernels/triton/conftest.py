import contextlib
import importlib.util

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]


@pytest.fixture
def gpu(monkeypatch):
    """Without one, the kernels run on CPU tensors in Triton's interpreter."""
    monkeypatch.setenv("TORCH_BACKPROP_KERNELS", "fused")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that run, apart from their trials."""
    from torch_backprop.kernels import calibration
    from torch_backprop.kernels.triton.launch import Kernel

    names, trials, launch, apart = [], [], Kernel.__call__, calibration.apart

    def note(kernel, *args, **constants):
        names.extend([kernel.jit.fn.__name__] * (not trials))
        launch(kernel, *args, **constants)

    @contextlib.contextmanager
    def in_a_trial(device):
        trials.append(device)
        try:
            with apart(device):
                yield
        finally:
            trials.pop()

    monkeypatch.setattr(Kernel, "__call__", note)
    monkeypatch.setattr(calibration, "apart", in_a_trial)
    return names
