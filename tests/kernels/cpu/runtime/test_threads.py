"""Kernels on other processors, with other thread counts, and after a fork."""

import multiprocessing

import pytest
import torch
from torch import nn

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, python, run


def model():
    """Reaches the kernels that build on vector widths, with sizes that fill no vector."""

    def forward(m, x):
        sequence = m.images(x).flatten(2).transpose(1, 2)
        return m.lstm(m.attention(sequence, sequence, sequence, need_weights=False)[0])[0]

    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 19, 3, padding=1), nn.Conv2d(19, 19, 3, 2, groups=19), nn.Conv2d(19, 70, 2)
    convolutions = nn.ConvTranspose2d(3, 3, 3, 2, 1), nn.Conv2d(3, 3, 3, 2, 1), *convolutions
    images = nn.Sequential(
        *convolutions, nn.GroupNorm(5, 70), nn.Softmax(1), nn.Tanh(), nn.MaxPool2d(2, 1), nn.AvgPool2d(2)
    )
    return Call(forward, images=images, attention=nn.MultiheadAttention(70, 2, batch_first=True), lstm=nn.LSTM(70, 21))


def results(ours, dtype=torch.float32):
    x = torch.randn(5, 3, 17, 15, generator=torch.Generator().manual_seed(1)).to(dtype).requires_grad_()
    return [each.detach() for each in run((tb.convert if ours else tb.revert)(model().to(dtype)), x, ours=ours)]


def check_thread_counts():
    want = results(False, torch.float64)
    for threads in (1, 2, 3, 16):
        torch.set_num_threads(threads)
        got = results(True)
        assert_all_near(got, want, 1e-4)  # ten layers deep
        assert all(map(torch.equal, got, results(True)))
        assert torch.get_num_threads() == threads


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="every other test runs without AVX-512")
def test_avx2_alone_as_users_compile_it_with_any_thread_count():
    python(
        "-c",
        "from tests.kernels.cpu.runtime.test_threads import *; from torch_backprop.kernels.cpu.runtime import simd;"
        "assert not simd.AVX512; check_thread_counts()",
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx2,+fma",
        NUMBA_BOUNDSCHECK="0",
        TORCH_BACKPROP_KERNELS="always",
    )


def test_any_thread_count(always):
    before = torch.get_num_threads()
    try:
        check_thread_counts()
    finally:
        torch.set_num_threads(before)


class Filtered(torch.utils.data.Dataset):
    def __init__(self):
        self.layer, self.images = tb.nn.Conv2d(9, 9, 3).requires_grad_(False), torch.randn(4, 2, 9, 12, 12)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.layer(self.images[index])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers(always):
    dataset = Filtered()
    want = [dataset[index] for index in range(4)]  # the parent has used its threads
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", timeout=100)
    assert_all_near(list(loader), want)


def test_without_openmp(always, monkeypatch):
    monkeypatch.setattr("torch_backprop.kernels.cpu.runtime.threads._fork", None)
    monkeypatch.setattr("torch_backprop.kernels.cpu.runtime.threads.team", (0, 0))
    assert_all_near(results(True), results(False, torch.float64), 1e-4)


def test_a_later_process_and_a_new_shape_compile_nothing(tmp_path):
    program = "import sys, torch, torch_backprop as tb; tb.nn.ReLU()(torch.randn(int(sys.argv[1]), 100))"
    first, later = (python("-c", program, rows, NUMBA_CACHE_DIR=str(tmp_path)).stderr for rows in (300, 777))
    assert first.count("compiling") == 1
    assert "compiling" not in later
