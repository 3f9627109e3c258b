"""An edit that PyTorch accepts gives PyTorch's result, and the tensors that users hold behave as PyTorch's do."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.cases import CASES
from tests.helpers import Call, assert_all_near, assert_near, cotangents, run, watch_backward
from tests.memory.test_replay import EDITS, SHAPE, conv, norm, pair, plans
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.memory import pool

LAYOUTS = {"plain": lambda x: x.clone(), "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1) * 1}


def edited_after(case, ours, layout, slot):
    """The gradients, where forward ends by editing one input in place."""

    def forward(model, *inputs):
        inputs = [LAYOUTS[layout](x) if x.is_floating_point() else x for x in inputs]
        outputs = [y.clone() for y in tensors_in(model.inner(*inputs)) if y.requires_grad]
        inputs[slot].mul_(0.5)
        return outputs

    model = Call(forward, inner=case.module(ours))
    return run(tb.convert(model) if ours else model, *case.inputs(), ours=ours)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", [case for case in CASES if not case.random], ids=lambda case: case.name)
def test_every_input_that_stock_lets_forward_edit(case):
    for slot in [slot for slot, x in enumerate(case.inputs()) if x.is_floating_point()]:
        for layout in LAYOUTS:
            try:
                want = edited_after(case, False, layout, slot)
            except RuntimeError:
                continue
            assert_all_near(edited_after(case, True, layout, slot), want, 1e-11 + case.stock_error)


def both(forward, convert=True):
    """Ours and stock's results. `forward` is given a namespace of functionals."""
    results = []
    for ours in (True, False):
        torch.manual_seed(0)
        functional = tb.nn.functional if ours and not convert else F
        model = Call(lambda m, x, functional=functional: forward(functional, m, x), **layers())
        results.append(
            run(
                tb.convert(model) if ours and convert else model, torch.randn(4, 16, 32, 32).requires_grad_(), ours=ours
            )
        )
    return results


def layers():
    return {"linear": nn.Linear(32, 32), "conv": nn.Conv2d(16, 16, 1)}


@pytest.mark.parametrize("convert", [True, False])
def test_a_residual_added_in_place_to_a_permuted_input(convert):
    def forward(F, m, x):
        h = F.layer_norm(x, (32,))
        h += F.linear(h.permute(0, 2, 1, 3), m.linear.weight).permute(0, 2, 1, 3)
        return h

    assert_all_near(*both(forward, convert))


@pytest.mark.parametrize("convert", [True, False])
@pytest.mark.parametrize("op", ["linear", "matrix", "conv"])
@pytest.mark.parametrize("what", ["input", "weight"])
def test_data_swapped_for_the_forward_pass(op, what, convert):
    def forward(F, m, x):
        h, weight = (
            F.layer_norm(x.flatten(0, 2) if op == "matrix" else x, (32,)),
            (m.conv if op == "conv" else m.linear).weight,
        )
        swapped = h if what == "input" else weight
        real, swapped.data = swapped.data, swapped.data.sign()
        y = (F.conv2d if op == "conv" else F.linear)(h, weight)
        swapped.data = real
        return y

    assert_all_near(*both(forward, convert))


@pytest.mark.parametrize("edit", ["data", "numpy", "dlpack"])
@pytest.mark.parametrize("name", ["relu", "leaky_relu", "hardtanh", "hardshrink", "sigmoid"])
@pytest.mark.parametrize("what", ["input", "output"])
def test_an_activations_tensors_edited_behind_autograds_back(name, what, edit):
    def forward(F, m, x):
        h = F.layer_norm(x, (32,))
        y = getattr(F, name)(h)
        z = m.linear(y)
        EDITS[edit](h if what == "input" else y)
        return z

    assert_all_near(*both(forward))


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("edited", [0, 1, 2])
def test_an_edit_between_layers_that_are_not_converted(edit, edited):
    def forward(m, x):
        for place, layer in enumerate((m.first, m.norm, m.same)):
            x = layer(x)
            if place == edited:
                EDITS[edit](x)
        return m.last(x)

    ours, stock = pair(Call(forward, first=conv(), norm=norm(), same=nn.ZeroPad2d(1), last=conv()))
    ours.__class__, x = Call, torch.randn(SHAPE, requires_grad=True)
    assert_all_near(run(ours, x, ours=True), run(stock, x, ours=False))


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("middle", [lambda m, h: m.norm(h).relu(), lambda m, h: torch.cat([h, h], 2)])
def test_what_a_recipe_reads_edited_after_forward_has_returned(edit, middle):
    def gradient(model):
        y, h = model(x)
        EDITS[edit](h)
        return torch.autograd.grad(y.square().sum(), model.last.weight)[0]

    x = torch.randn(SHAPE)
    ours, stock = pair(
        Call(lambda m, x: (m.last(middle(m, h := m.first(x))), h), first=conv(), norm=norm(), last=conv())
    )
    assert plans(ours, x)[0]
    assert_near(gradient(ours), gradient(stock))


def test_logits_edited_inside_forward_and_after_it():
    def forward(_, logits):
        logits = logits * 1
        loss = F.cross_entropy(logits, labels)
        logits.data.div_(3) if inside else None
        return loss, logits

    x, labels, inside = torch.randn(300, 300, requires_grad=True), torch.randint(300, (300,)), True
    ours, stock = pair(Call(forward))
    assert_all_near(run(ours, x, ours=True), run(stock, x, ours=False))
    inside = False
    loss, logits = ours(x)
    logits.detach().numpy()[7, 7] = 0
    with pytest.raises(RuntimeError, match=r"modified through `.data`, NumPy"):
        loss.backward()


def test_a_hook_on_a_view_that_is_then_written_to():
    def forward(F, m, x):
        view = (x * 2)[1:]
        view.register_hook(lambda dy: -dy)
        return F.relu(view, inplace=True)

    assert_all_near(*both(forward))


@pytest.mark.parametrize("kind", ["GRU", "LSTM", "LSTMCell"])
def test_a_hook_on_a_recurrent_output_that_is_then_written_to(kind):
    called, is_cell = [], kind.endswith("Cell")
    y = getattr(tb.nn, kind)(3, 3)(torch.randn((2, 3) if is_cell else (4, 2, 3)))[is_cell]
    y.register_hook(called.append)
    y.mul_(2).sum().backward()
    assert len(called) == 1


def test_an_op_in_place_passes_the_hooks_of_the_views_between_it_and_the_base():
    def forward(F, m, x):
        view = (x * 2).flatten(0, 1)
        view.register_hook(lambda dy: -2 * dy)
        return F.silu(view.transpose(0, 2), inplace=True)

    assert_all_near(*both(forward))


def test_an_input_of_attention_that_pytorchs_fused_kernel_would_not_take():
    def forward(F, m, x):
        y = F.scaled_dot_product_attention(q := x * 0.1, x, x.mT)
        q.clamp_(min=0)
        return y

    assert_all_near(*both(forward))


def test_a_hooked_view_whose_data_is_swapped_and_then_written_to():
    view = (torch.ones(2, 3, requires_grad=True) * 1)[0]
    view.register_hook(lambda dy: dy)
    view.data = view.data + 1
    assert tb.nn.functional.relu(view, inplace=True).tolist() == [2, 2, 2]


def test_no_tensor_that_users_hold_is_marked_moved_or_fixed_in_size():
    def note(tensor):
        seen.append((tensor.detach(), tensor.data_ptr(), numpy.from_dlpack(tensor.detach()), tensor.detach().clone()))

    def forward(m, x, other):
        h = m.first(x)
        y = m.norm(h).relu()
        kept.extend([h, y, total := y + h + other])
        return m.last(total).relu()

    model, seen, kept = (
        tb.convert(Call(forward, first=nn.Linear(8, 512), norm=nn.LayerNorm(512), last=nn.Linear(512, 512))),
        [],
        [],
    )
    rows = pool.SMALLEST_BYTES // 4 // 512
    other = torch.randn(rows, 512, requires_grad=True)
    y = model(torch.randn(rows, 8), other)
    ran = watch_backward(y)
    assert not any(map(torch._C._is_cow_tensor, [*kept, y]))
    for tensor in kept[:2]:
        note(tensor)
    y.backward(cotangents([y])[0])
    assert ran
    for tensor, address, array, values in seen:
        assert tensor.data_ptr() == address
        assert numpy.array_equal(array, values.numpy())
    for tensor in (kept[2], y, other.grad):
        assert not torch._C._is_cow_tensor(tensor)
        assert tensor.detach().resize_(2 * rows, 512).fill_(1).all()
