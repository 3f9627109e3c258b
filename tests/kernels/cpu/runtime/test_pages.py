"""Huge pages are asked for in a steady loop, given up when they lose, and change nothing outside the buffer."""

import math
import mmap
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import launches
from torch_backprop.kernels.cpu.runtime import pages

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
SIZE = 8 << 20


@pytest.fixture
def clock(monkeypatch):
    """Each reading takes `tick` seconds."""
    clock = SimpleNamespace(now=0.0, tick=0.0)

    def read():
        clock.now += clock.tick
        return clock.now

    monkeypatch.setattr(pages, "perf_counter", read)
    monkeypatch.setattr(pages, "_on_request", lambda: True)
    monkeypatch.setattr(pages, "_Account", SimpleNamespace(latest=-math.inf, allowed_from=0.0, lost=0.0))
    monkeypatch.setattr(pages._libc(), "madvise", lambda *_: 0)  # some kernels have none to give
    return clock


def untouched(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def asked(clock, gaps, filled=False):
    """For an allocation after each of these gaps, whether its pages were faulted in."""
    found = []
    for gap in gaps:
        clock.now += gap
        buffer = torch.frombuffer(untouched(SIZE), dtype=torch.uint8)
        if filled:
            buffer.fill_(1)
        with launches() as names:
            pages.fault_in(buffer.data_ptr(), SIZE)
        found.append(bool(names))
    return found


def test_only_a_steady_loop_asks(clock):
    assert not any(asked(clock, [0.6] * 9))
    assert asked(clock, [0.4] * 4) == [False, False, True, True]
    assert not any(asked(clock, [0.1], filled=True))
    assert not any(asked(clock, [3, 0.4]))


def test_slow_pages_are_given_up_for_a_while(clock):
    asked(clock, [0.4] * 5)
    clock.tick = 0.2
    assert asked(clock, [0] * 12) == [True] * 8 + [False] * 4
    clock.tick = 0
    assert asked(clock, [pages._PAUSE, 0.4, 0.4, 0.4])[-1]


def test_nothing_outside_the_buffer_is_written(clock):
    asked(clock, [0.4] * 5)
    memory = torch.frombuffer(untouched(3 * SIZE), dtype=torch.uint8)
    memory[:SIZE], memory[2 * SIZE :] = 1, 1
    with launches() as names:
        pages.fault_in(memory[SIZE + 4096 :].data_ptr(), SIZE - 8192)
    assert names
    pages.release(memory[SIZE + 64 :].data_ptr(), SIZE - 64)
    assert memory.sum() == 2 * SIZE
