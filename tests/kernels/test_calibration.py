"""Our kernel or the library, whichever is faster on this machine."""

import json
import time
from unittest import mock

import pytest
import torch
from torch import nn

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, launches, run
from torch_backprop.core import formula
from torch_backprop.kernels import calibration
from torch_backprop.kernels.calibration import time_ratio

CPU = torch.device("cpu")


def as_a_new_process():
    calibration.choices.clear()
    for each in list(formula.declared):
        each.choices.clear()


@pytest.fixture(autouse=True)
def _new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    as_a_new_process()
    yield
    as_a_new_process()


def asked(ratio, hardware="here"):
    with mock.patch.object(calibration, "time_ratio", return_value=ratio):
        return calibration.ours_wins(hardware, "op", CPU, 1.0, None)


def test_the_contenders_take_turns_and_the_best_time_of_each_counts(monkeypatch):
    clock, costs = [0.0], {"ours": iter([9, 0.009, 0.002, *[0.005] * 9]), "library": iter([9, *[0.004] * 9])}
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    contenders = [lambda name=name: clock.__setitem__(0, clock[0] + next(costs[name])) for name in costs]
    assert time_ratio(lambda: contenders, CPU) == pytest.approx(0.5)


def test_a_choice_is_made_once_for_each_machine():
    assert asked(0.5)
    as_a_new_process()
    assert asked(2.0)
    assert not asked(2.0, "elsewhere")


def test_of_two_processes_that_measure_at_once_both_go_by_the_first():
    def the_other_finishes_first(*_):
        calibration._store(f"{calibration._machine('here')} op", False)
        return 0.5

    with mock.patch.object(calibration, "time_ratio", the_other_finishes_first):
        assert not calibration.ours_wins("here", "op", CPU, 1.0, None)


@pytest.mark.parametrize("damage", ["", "[1]", '{"a": tr'])
def test_a_damaged_file_is_written_again(damage):
    calibration.file().parent.mkdir()
    calibration.file().write_text(damage)
    assert asked(0.5)
    assert list(json.loads(calibration.file().read_text()).values()) == [True]


def test_with_nowhere_to_write_the_choice_lasts_for_the_process():
    calibration.file().parent.touch()
    assert asked(0.5)
    assert asked(2.0)


def attention(dropout):
    return Call(lambda _, x: torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout))


LAYERS = {
    "matmul": (lambda: nn.Linear(256, 256), (256, 256)),
    "convolution.im2col": (lambda: nn.Conv2d(32, 32, 1), (4, 32, 12, 12)),
    "convolution.winograd": (lambda: nn.Conv2d(32, 32, 3, padding=1), (4, 32, 12, 12)),
    "convolution.grouped": (lambda: nn.Conv2d(32, 32, 3, groups=32), (4, 32, 12, 12)),
    "attention": (lambda: attention(0.0), (2, 4, 64, 32)),
    "attention, with dropout": (lambda: attention(0.1), (2, 4, 64, 32)),
    "recurrent": (lambda: nn.LSTM(64, 64), (16, 8, 64)),
    "recurrent, with dropout": (lambda: nn.GRU(64, 64, 2, dropout=0.1), (16, 8, 64)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_faster_one_runs_and_both_give_the_same_results_and_masks(name, monkeypatch):
    (make, shape), results = LAYERS[name], []
    layer, x = tb.convert(make()), torch.randn(shape, requires_grad=True)
    for ratio in (0.5, 2.0):

        def trial(prepare, _, ratio=ratio):
            for contender in prepare() if ratio < 1 else ():
                contender()
            return ratio

        monkeypatch.setattr(calibration, "time_ratio", trial)
        torch.manual_seed(0)
        first = run(layer, x, ours=True)
        torch.manual_seed(0)
        with launches() as names:
            results.append(run(layer, x, ours=True))
        assert all(map(torch.equal, first, results[-1]))  # the trials drew from no generator
        family = name.partition(",")[0]
        assert any(each.startswith(family) and "states" not in each for each in names) == (ratio < 1)
        calibration.file().unlink()
        as_a_new_process()
    assert_all_near(*results)
