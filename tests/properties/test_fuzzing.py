"""A seeded share of the fuzzer. `python -m tests.fuzzing` runs it for longer."""

import pytest
from hypothesis import Phase, given, note, seed, settings
from torch.overrides import resolve_name

from tests.fuzzing.comparison import compare
from tests.fuzzing.operations import SPELLINGS, STRATEGIES, family
from tests.fuzzing.programs import programs
from torch_backprop.core import routing


def test_every_route_has_a_strategy():
    unnamed = [route.twin.__name__ for function, route in routing._ROUTES.items() if not resolve_name(function)]
    assert set(unnamed) <= {"step", "linear_cross_entropy"}  # where PyTorch has no such function to compare with
    assert [each for each in SPELLINGS if family(each) not in STRATEGIES] == []


@pytest.mark.parametrize(("number", "policy"), [(0, "auto"), (1, "auto"), (2, "aten")])
def test_programs_give_stocks_results(number, policy, monkeypatch):
    monkeypatch.setenv("TORCH_BACKPROP_KERNELS", policy)
    runs = []

    @seed(number)
    @settings(max_examples=150, phases=[Phase.generate])
    @given(programs())
    def check(program):
        note(repr(program))
        run = compare(program)
        runs.append(run and (bool(run.ran), bool(run.replays)))

    check()
    assert sum(run[0] for run in runs if run) > 112
    assert sum(run[1] for run in runs if run) > 15
