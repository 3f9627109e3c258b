"""Replay holds less, and gives stock PyTorch's gradients whatever the program does around it."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, assert_near, run, watch_backward
from torch_backprop.core import apply, paths, private
from torch_backprop.core.state import state
from torch_backprop.layers.activations import sigmoid
from torch_backprop.memory import recipes

pytestmark = pytest.mark.usefixtures("always")
SHAPE = (4, 6, 6, 6)
ACTIVATION = 4 * 6 * 6 * 6 * 4  # bytes


def conv(**options):
    return nn.Conv2d(6, 6, 3, padding=1, bias=False, **options)


def norm():
    layer = nn.BatchNorm2d(6)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    return layer


def block(between=lambda h: h, middle=F.relu):
    return Call(lambda m, x: m.last(between(middle(m.norm(m.first(x))))), first=conv(), norm=norm(), last=conv())


def pair(model, device="cpu"):
    return tb.convert(copy.deepcopy(model).to(device)), model.to(device)


def plans(model, x):
    """The plans that a forward pass leaves, and its output."""
    with state.changed("audit", []) as entries:
        y = model(x)
    return [saved.plan for entry in entries if (saved := entry()) and saved.plan], y


def activations_held(model, x=None):
    return tb.summary(model, torch.randn(SHAPE) if x is None else x).held / ACTIVATION


CHEAP = {
    "relu": F.relu,
    "relu_": torch.relu_,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "softmax": lambda h: h.softmax(1),
    "dropout": lambda h: F.dropout(h, 0.3),
    "add": lambda h: h + h.relu(),
    "gate": lambda h: h * h.sigmoid(),
    "cat": lambda h: torch.cat([h[:, 2:].relu(), h[:, :2]], 1),
    "view": lambda h: h.relu().transpose(2, 3),
    "pad": lambda h: F.pad(h.relu(), (1, 1, 1, 1), "reflect"),
}


@pytest.mark.parametrize("name", CHEAP)
def test_cheap_ops_are_replayed_with_the_gradients_of_storing_them(name, device):
    model, x = tb.convert(block(middle=CHEAP[name])).to(device), torch.randn(SHAPE, device=device, requires_grad=True)
    byte_mask = name == "dropout" and paths.accelerated(x)  # if PyTorch's op runs
    assert 1 <= activations_held(model, x) < 1.2 + 0.25 * byte_mask
    torch.manual_seed(1)
    got = run(model, x, ours=True)[:5]
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        assert not plans(model, x)[0]
        torch.manual_seed(1)
        assert_all_near(got, run(model, x, ours=True)[:5], 1e-7)


@pytest.mark.parametrize("edit", [torch.Tensor.mul_, torch.Tensor.add_])
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)])
def test_an_op_in_place_with_a_wider_operand_is_replayed_in_its_own_dtype(edit, dtypes):
    narrow, wide = dtypes
    scale = torch.rand(6, 1, 1, dtype=wide, requires_grad=True)
    ours, stock = pair(block(middle=lambda h: edit(h * 2, scale)).to(narrow))
    x = torch.randn(SHAPE, dtype=narrow, requires_grad=True)
    assert plans(ours, x)[0]
    assert_all_near(run(ours, x, ours=True)[:3], run(stock, x, ours=False)[:3], 8 * torch.finfo(narrow).eps + 1e-5)


def test_replay_runs_between_our_layers_without_convert():
    layers = (
        tb.nn.Conv2d(6, 6, 1),
        tb.nn.BatchNorm2d(6),
        tb.nn.ReLU(True),
        tb.nn.Dropout(),
        tb.nn.Flatten(),
        tb.nn.Linear(216, 2),
    )
    assert activations_held(nn.Sequential(*layers)) < 1.2


def test_pytorchs_own_ops_save_recipes_too():
    model = Call(lambda m, x: m.norm(m.first(x)).relu().sin(), first=conv(), norm=norm())
    ours, stock = pair(model)
    x = torch.randn(SHAPE, requires_grad=True)
    assert activations_held(ours) < 1.2
    assert_all_near(run(ours, x, ours=True), run(stock, x, ours=False))


def test_nothing_is_replayed_from_a_tensor_that_would_be_held_only_for_that():
    assert not plans(tb.convert(nn.Sequential(conv(), nn.ReLU(), conv())), torch.randn(SHAPE))[0]


def test_dense_blocks_hold_each_feature_map_once():
    def dense(model, x):
        features = [model.first(x)]
        for layer in model.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1]

    layers = nn.ModuleList(nn.Sequential(nn.BatchNorm2d(6 * n), nn.ReLU(), nn.Conv2d(6 * n, 6, 1)) for n in range(1, 7))
    ours, stock = pair(Call(dense, first=conv(), layers=layers))
    x = torch.randn(SHAPE, requires_grad=True)
    assert activations_held(ours) < 8 < 40 < activations_held(stock)
    assert_all_near(run(ours, x, ours=True)[:2], run(stock, x, ours=False)[:2])


def test_a_residual_chain_replays_a_bounded_number_of_steps():
    model = tb.convert(
        nn.Sequential(conv(), norm(), nn.ReLU(), *(torchvision.models.resnet.BasicBlock(6, 6) for _ in range(30)))
    )
    steps = [plan.steps for plan in plans(model, torch.randn(SHAPE))[0]]
    assert 8 <= max(steps) <= recipes.MAX_STEPS
    assert activations_held(model) < 0.62 * activations_held(tb.revert(model))


@pytest.mark.parametrize(("trainable", "share"), [("fc", 1.01), ("layer4", 0.7), ("conv1", 0.03), ("input", 0.03)])
def test_frozen_layers_hold_next_to_nothing(trainable, share):
    model = tb.convert(torchvision.models.resnet18(num_classes=3)).eval().requires_grad_(False)
    if trainable != "input":
        getattr(model, trainable).requires_grad_()
    table = tb.summary(model, torch.randn(4, 3, 160, 160, requires_grad=trainable == "input"))
    assert 0 < table.held <= share * table.stock_held


@pytest.mark.parametrize(
    ("layer", "bits"),
    [
        (nn.ReLU(), 1),
        (nn.Dropout(), 1),
        (nn.MaxPool2d(2, 1, 1), 2),
        (nn.MaxPool2d(3, 1, 1), 4),
        (nn.MaxPool2d(5, 1, 2), 8),
        (nn.MaxPool2d(17, 1, 8), 16),
        (nn.AvgPool2d(3, 1, 1), 0),
        (nn.AdaptiveAvgPool2d(20), 0),
        (nn.ReflectionPad2d(1), 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "PyTorch's ops"])
def test_bits_saved_for_each_output(layer, bits, dtype):
    (row,) = tb.summary(tb.convert(layer), torch.randn(4, 8, 20, 20, dtype=dtype, requires_grad=True)).rows
    assert row.held * 8 == bits * torch.Size(row.shape).numel()


def through_numpy(h):
    if h.is_cpu:
        h.detach().numpy()[:, 1] += 1


def under_no_grad(h):
    with torch.no_grad():
        h[:, 1:3].mul_(0.5)


EDITS = {
    "tracked": lambda h: h.sub_(0.25),
    "view": lambda h: h[:1, 2].zero_(),
    "no_grad": under_no_grad,
    "data": lambda h: h.data.mul_(1.5),
    "data assigned": lambda h: setattr(h, "data", h.data + 1),
    "numpy": through_numpy,
    "dlpack": lambda h: torch.from_dlpack(h.detach()).add_(1),
    "read only": lambda h: h.detach().cpu().numpy().sum(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_output_edited_between_layers(edit, device):
    ours, stock = pair(block(between=lambda h: (EDITS[edit](h), h)[1], middle=lambda h: h + 1), device)
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    assert_all_near(run(ours, x, ours=True), run(stock, x, ours=False))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("when", ["between", "after"])
@pytest.mark.parametrize("what", ["input", "weight"])
def test_an_edit_to_what_a_recipe_reads(edit, when, what, device):
    """The last layer's weight gradient depends on the values at the time of the forward pass."""

    def forward(model, x):
        h = model.first(x)
        target = h if what == "input" else model.norm.weight.view(1, -1).detach()
        y = model.norm(h).relu()
        if when == "between":
            EDITS[edit](target)
        y = model.last(y)
        if when == "after":
            EDITS[edit](target)
        return y

    x = torch.randn(SHAPE, device=device)
    models = pair(Call(forward, first=conv(), norm=norm(), last=conv()), device)
    assert_near(*(torch.autograd.grad(model(x).square().sum(), model.last.weight)[0] for model in models))


def test_a_numpy_view_made_before_the_recipe():
    def forward(model, x):
        h = model.first(x)
        view = h.detach().numpy()
        y = model.last(model.norm(h).relu())
        view += 1
        return y

    x, models = torch.randn(SHAPE), pair(Call(forward, first=conv(), norm=norm(), last=conv()))
    assert_near(*(torch.autograd.grad(model(x).square().sum(), model.last.weight)[0] for model in models))


def test_editing_a_stored_tensor_raises_as_in_stock(device):
    for model in pair(block(), device):
        x = torch.randn(SHAPE, device=device)
        y = model(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_the_callers_input_can_be_resized_and_keeps_its_address():
    model, x = tb.convert(nn.Sequential(norm(), nn.ReLU(), conv())), torch.randn(SHAPE)
    address, y = x.data_ptr(), model(x)
    assert x.data_ptr() == address
    y.sum().backward()
    assert x.resize_(10_000).fill_(1).sum() == 10_000


def test_inputs_in_shared_or_borrowed_memory():
    ours, stock = pair(nn.Sequential(norm(), nn.ReLU(), conv()))
    for x in (torch.randn(SHAPE).share_memory_(), torch.from_numpy(torch.randn(SHAPE).numpy())):
        assert_all_near(run(ours, x.requires_grad_(), ours=True), run(stock, x, ours=False))


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_graph_even_without_the_cycle_collector(backward):
    model, storages, kept = tb.convert(block()), [], []
    model.first.register_forward_hook(lambda _, __, y: storages.append(StorageWeakRef(y.untyped_storage())))
    model.norm.register_forward_hook(lambda _, __, y: kept.append(y if backward else y.detach()))  # it has a recipe
    gc.disable()
    try:
        found, y = plans(model, torch.randn(SHAPE))
        held = [weakref.ref(tensor) for plan in found for tensor in plan.tensors() if tensor.numel() > 6]
        assert held
        del found
        if backward:
            y.sum().backward()
        else:
            del y
        assert storages[0].expired()
        assert not any(reference() is not None for reference in held)
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_mode_or_hook_active(error, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("torch_backprop.layers.activations.relu.relu", fail)
    with pytest.raises(error):
        tb.convert(block())(torch.randn(SHAPE))
    assert private.innermost_function_mode() is None
    assert not private.saved_tensor_hooks_installed()


def test_threads_share_a_model():
    ours, stock = pair(block().eval())
    inputs, barrier = [torch.randn(SHAPE, requires_grad=True) for _ in range(4)], threading.Barrier(4)

    def work(x):
        barrier.wait()
        return [run(ours, x, ours=True) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            for result in results:
                assert_all_near(result, run(stock, x, ours=False))


def test_autocast(device):
    ours, _ = pair(block(), device)
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        assert plans(ours, x)[0]
        got = run(ours, x, ours=True)
        with torch.autograd.graph.save_on_cpu():
            assert all(map(torch.equal, got[:5], run(ours, x, ours=True)))


STEPS = {
    "conv": lambda m, a, b: m.convs[0](a),
    "other conv": lambda m, a, b: m.convs[1](a),
    "norm": lambda m, a, b: m.norms[0](a),
    "frozen norm": lambda m, a, b: m.norms[1](a),
    "block": lambda m, a, b: m.norms[0](m.convs[1](a)).relu_(),
    "relu": lambda m, a, b: F.relu(a),
    "tanh": lambda m, a, b: a.tanh(),
    "sine": lambda m, a, b: a.sin(),
    "add": lambda m, a, b: a + b,
    "add in place": lambda m, a, b: m.norms[0](a).add_(b),
    "multiply": lambda m, a, b: a * b.sigmoid(),
    "cat": lambda m, a, b: torch.cat([a[:, :2], b[:, 2:]], 1),
    "transpose": lambda m, a, b: a.transpose(2, 3),
    "pool": lambda m, a, b: F.avg_pool2d(a, 3, 1, 1),
    "checkpoint": lambda m, a, b: checkpoint(lambda h: m.convs[0](h.relu()) + h, a, use_reentrant=False),
    **{f"edit {name}": lambda m, a, b, edit=edit: (edit(h := m.norms[0](a) + b), h)[1] for name, edit in EDITS.items()},
}
programs = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 2), st.integers(1, 4)), min_size=3, max_size=14
)


def interpret(program, model, x):
    values = [model.convs[0](x)]
    for name, first, second in program:
        values.append(STEPS[name](model, values[-min(first, len(values))], values[-min(second, len(values))]))
    return model.convs[1](values[-1]) + values[len(values) // 2]


def differentiate(model, x, how):
    sources = [each for each in (x, *model.parameters()) if each.requires_grad]
    if how == "hooks":
        for layer in model.norms:
            layer.register_forward_hook(
                lambda _, __, y: y.register_hook(lambda dy: 2 * dy) and None if y.requires_grad else None
            )
    with torch.autograd.graph.save_on_cpu() if how == "save_on_cpu" else torch.enable_grad():
        y = model(x)
    ran, loss = watch_backward(y), y.sin().sum()

    def gradients(loss, sources, **options):
        return list(torch.autograd.grad(loss, sources, allow_unused=True, materialize_grads=True, **options))

    results = gradients(loss, [model.convs[1].weight], retain_graph=True) if how == "partial" else []
    results += gradients(loss, sources, retain_graph=how in ("twice", "double"), create_graph=how == "double")
    if how in ("twice", "double"):
        results += gradients(loss if how == "twice" else sum(each.square().sum() for each in results), sources)
    flat = torch.cat([each.detach().flatten() for each in results])
    return [y, flat, *model.buffers()], ran


@settings(max_examples=250)
@given(programs, st.sampled_from(["once", "twice", "partial", "double", "save_on_cpu", "hooks"]), st.booleans())
def test_random_graphs_match_stock(program, how, input_needs_gradient):
    torch.manual_seed(0)
    layers = {
        "convs": nn.ModuleList([conv(), conv()]),
        "norms": nn.ModuleList([norm(), norm().eval().requires_grad_(False)]),
    }
    ours, stock = pair(Call(lambda model, x: interpret(program, model, x), **layers).double())
    x = torch.randn(SHAPE, dtype=torch.float64, requires_grad=input_needs_gradient)
    got, ran = differentiate(ours, x, how)
    want, stock_ran = differentiate(stock, x, how)
    assert ran
    assert not stock_ran
    assert_all_near(got, want, 1e-9)


@pytest.mark.parametrize("op", [torch.add, torch.mul])
@pytest.mark.parametrize(("narrow", "wide"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)])
def test_a_promoted_result_is_replayed_in_its_own_dtype(op, narrow, wide):
    def forward(m, x):
        h = op(m.norm(m.first(x)), offset)
        return h.square(), h.detach().clone()

    offset = torch.randn((), dtype=wide).expand(1, 1, 1, 6) + 100
    model = tb.convert(Call(forward, first=conv().to(narrow), norm=norm().to(narrow)))
    found, (y, h) = plans(model, torch.randn(SHAPE, dtype=narrow))
    assert [plan.steps for plan in found] == [2]
    assert torch.equal(y.grad_fn._saved_self, h)
    assert y.grad_fn._saved_self.dtype is wide


def noisy(ctx, x, softsign=sigmoid.SoftsignFunction.forward):
    return softsign(ctx, x) + torch.from_numpy(numpy.random.rand(*x.shape)).float()


@pytest.mark.parametrize("how", ["subclass", "mixin", "patched", "formula"])
def test_a_changed_forward_is_not_taken_to_be_pure(how, monkeypatch):
    op, members = sigmoid.SoftsignFunction, {"forward": staticmethod(noisy)}
    if how == "patched":
        monkeypatch.setattr(op, "forward", members["forward"])
    elif how == "formula":
        monkeypatch.setattr(sigmoid, "softsign", lambda x: x + torch.randn_like(x))
    else:
        op = type("Noisy", (op,), members) if how == "subclass" else type("Noisy", (type("Mixin", (), members), op), {})

    def forward(m, x):
        hidden = apply(op, m.first(x))
        return m.last(hidden), hidden.detach().clone()

    model = tb.convert(Call(forward, first=nn.Linear(6, 6), last=nn.Linear(6, 1)))
    y, seen = model(torch.randn(50, 6))
    assert_near(torch.autograd.grad(y.sum(), model.last.weight)[0], seen.sum(0, keepdim=True))


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Mish, nn.Hardswish, nn.ELU, nn.SELU, nn.CELU])
def test_an_op_in_place_makes_no_copy_of_an_input_that_can_be_replayed(activation, always):
    def derivatives(model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            y = model(x)
        copies = [event for event in profile.events() if event.key == "aten::clone" and len(event.input_shapes[0]) == 4]
        (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return [y, dx, *torch.autograd.grad(dx.square().sum(), x)], [event.input_shapes[0] for event in copies]

    stock = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), activation(), nn.Conv2d(4, 2, 1)).double()
    ours, x = tb.convert(copy.deepcopy(stock)), torch.randn(4, 3, 5, 5, dtype=torch.float64, requires_grad=True)
    ours[2].inplace = True
    got, copies = derivatives(ours)
    assert [4, 4, 5, 5] not in copies
    assert_all_near(got, derivatives(stock)[0])
    assert_all_near(run(ours, x, ours=True)[:2], run(stock, x, ours=False)[:2])
