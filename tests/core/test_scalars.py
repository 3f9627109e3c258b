"""However a number is written, as an operand or an option, it means what it means to PyTorch."""

import numpy
import pytest
import torch
import torch.nn.functional as F

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, run

NUMBERS = [-1, -7, 0, True, 2**31, 2**32 + 5, -(2**40), 2**62, -0.5, 1e30]
NUMBERS += [numpy.int8(-3), numpy.int64(-(2**35)), numpy.float32(-1.5), numpy.float64(2), numpy.uint8(200)]
NUMBERS += [torch.tensor(-2), torch.tensor(2**33), torch.tensor(-0.25, dtype=torch.float64), torch.tensor(True)]
CALLS = {
    "multiply": lambda x, n: x * n,
    "multiply in place": lambda x, n: (x + 1).mul_(n),
    "alpha": lambda x, n: torch.add(x.flip(0), x, alpha=n),
    "slope": F.leaky_relu,
    "fill": lambda x, n: F.pad(x, (1, 1), value=n),
    "threshold": lambda x, n: F.threshold(x, n, n),
    "distance": lambda x, n: F.pairwise_distance(x, x.flip(0), eps=n),
    "triplet": lambda x, n: F.triplet_margin_loss(x, x.flip(0), x.flip(1), eps=n),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_numbers_of_every_kind_at_a_size_where_kernels_run(name, dtype):
    x, compared = torch.randn(64, 64).to(dtype).requires_grad_(), 0
    for number in NUMBERS:
        if name in ("distance", "triplet") and abs(float(number)) > 7:  # the distances would be all `eps`
            continue
        model = Call(lambda _, x, number=number: CALLS[name](x, number).relu())
        try:
            want = run(model, x, ours=False)
        except (RuntimeError, TypeError):
            continue
        assert_all_near(
            run(tb.convert(model), x, ours=True), want, 0.1 if name == "triplet" and dtype is torch.bfloat16 else None
        )
        compared += 1
    assert compared >= 9


def test_a_number_that_the_dtype_cannot_hold_raises_as_in_stock():
    for functional in (F, tb.nn.functional):
        with pytest.raises(RuntimeError, match="overflow"):
            functional.leaky_relu(torch.randn(2000), 1e300)


def test_an_option_that_is_a_tensor_is_read_on_every_call():
    x, eps = torch.randn(64, 64), torch.tensor(1e-5)
    for value in (1e-5, 3.0):
        eps.fill_(value)
        assert_all_near([tb.nn.functional.layer_norm(x, (64,), eps=eps)], [F.layer_norm(x, (64,), eps=value)])


def test_an_option_that_needs_a_gradient_gets_it():
    x, eps = torch.randn(64, 64), torch.tensor(9.0, requires_grad=True)
    got, want = (torch.autograd.grad(each.normalize(x, eps=eps).sum(), eps) for each in (tb.nn.functional, F))
    assert_all_near(got, want)


def test_numpy_integers_in_a_tuple():
    x, amounts = torch.randn(2, 8, 9, 30, 30), tuple(numpy.array([1, 0, 2, 1, 2, 0], numpy.int32))
    assert torch.equal(tb.nn.functional.pad(x, amounts, "reflect"), F.pad(x, amounts, "reflect"))
