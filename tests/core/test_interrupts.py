"""Ctrl-C, wherever in a step it lands, leaves the thread as it found it."""

import contextlib
import gc
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, run
from torch_backprop.core import private
from torch_backprop.core.state import state
from torch_backprop.memory import pool

WHERE = ("interrupts.py", "policy.py", "saving.py", "routing.py", "overrides.py", "contextlib.py", "interception.py")
WHERE += ("running.py",)


def thread_state():
    return (
        *(private.function_modes(), private.saved_tensor_hooks_installed(), torch.is_grad_enabled()),
        *(state.watch, pool.current_pool(), state.tape, state.stock_rounding, state.chain),
        *(state.scope, state.rules, state.destination, torch.is_autocast_enabled("cpu")),
    )


def interrupted(step, at):
    """Raises KeyboardInterrupt before bytecode number `at`, of those that change state. False if there is none."""
    counter = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == at:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.endswith(WHERE) else None

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        step()
    except (KeyboardInterrupt, RuntimeError):  # PyTorch wraps one that passes through C++
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("setting", ["plain", "autocast", "rule"])
def test_an_interrupt_at_every_bytecode(setting, always):
    model, x = (
        Call(lambda m, x: F.relu(m.norm(x * 2)).sin(), norm=nn.LayerNorm(8)),
        torch.randn(4, 8, requires_grad=True),
    )
    want = run(model, x, ours=False)
    tb.convert(model)
    handle = tb.use_rule(model, tb.rules.Subgradient(0)) if setting == "rule" else contextlib.nullcontext()
    with handle, torch.autocast("cpu", enabled=setting == "autocast"):
        model(x)
        before, at = thread_state(), 0
        gc.collect()
        while interrupted(lambda: model(x), at):
            assert thread_state() == before, at
            at += 1
    assert at > 1000
    assert_all_near(run(model, x, ours=True), want)
