"""The tools on devices other than the CPU."""

import pytest
import torch

from tests.helpers import python


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it cannot simulate a device")
def test_the_tools_need_no_float64_on_the_device():
    python("-m", "tests.inspection.without_float64")
