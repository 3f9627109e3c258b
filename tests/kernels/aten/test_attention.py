"""Blocks of any size give the formula's result."""

import pytest

from tests.cases import CASES
from tests.helpers import assert_all_near, kernels, run
from torch_backprop.kernels.aten import attention


@pytest.mark.parametrize("room", [7, 40, 200])
@pytest.mark.parametrize(
    "case", [case for case in CASES if case.name.startswith("attention")], ids=lambda case: case.name
)
def test_attention_does_not_depend_on_its_blocks(case, room, monkeypatch, always):
    def results():
        module, inputs = case.module(True), case.inputs()
        return run(module, *inputs, ours=True)

    with kernels("never"):
        want = results()
    monkeypatch.setattr(attention, "WEIGHTS_ON_CPU", room // 4)
    assert_all_near(results(), want)
