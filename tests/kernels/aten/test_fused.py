"""An accelerator's path without Triton, as on MPS: PyTorch's fused ops, with replay on top."""

import copy
import functools
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb
from benchmarks import launches
from benchmarks.workloads import residual
from tests.cases import CASES
from tests.helpers import TOLERANCE, Call, assert_all_near, assert_near, kernels, run
from torch_backprop.core import Context, private
from torch_backprop.core.state import state
from torch_backprop.core.variants import as_tuple
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.layers import attention, normalization
from torch_backprop.layers.activations import relu
from torch_backprop.layers.recurrent import cells
from torch_backprop.memory import recipes

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")

SHAPE = 8, 8, 32, 32


@pytest.fixture(autouse=True)
def _as_on_mps(_seeded_and_default, monkeypatch):
    monkeypatch.setenv("TORCH_BACKPROP_KERNELS", "aten")


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@over([case for case in CASES if not case.random])
def test_values_and_gradients_are_stocks(case):
    got = run(case.module(True, dtype=torch.float32), *case.inputs(dtype=torch.float32), ours=True)
    assert_all_near(got, run(case.module(False), *case.inputs(rounded_to=torch.float32), ours=False))


def derivatives(module, inputs, orders):
    """Those of a squared result, then those of their squares, and so on."""
    torch.manual_seed(0)
    sources = [each for each in (*inputs, *module.parameters()) if each.requires_grad]
    found = [y for y in tensors_in(module(*inputs)) if y.requires_grad]
    for _ in range(orders):
        total = sum(each.sin().sum() for each in found)
        found = torch.autograd.grad(total, sources, create_graph=True, materialize_grads=True)
    return [torch.cat([each.flatten() for each in found])]


STAND_INS = (
    "ReLU",
    "inplace",
    "Hard",
    "MaxPool2d",
    "Norm",
    "attention",
    "LSTM(6",
    "GRUCell",
    "NLL",
    "CrossEntropyLoss",
)


@over([case for case in CASES if any(name in case.name for name in STAND_INS) and not case.random])
def test_second_derivatives_are_the_formulas(case):
    got = derivatives(case.module(True), case.inputs(), 2)
    with kernels("never"):
        assert_all_near(got, derivatives(case.module(True), case.inputs(), 2), 1e-9 + 8 * case.stock_error)


@pytest.mark.parametrize("name", ["attention(dropout)", "LSTM(6,3,2,dropout=0.3)", "Dropout(0.3)"])
@pytest.mark.parametrize("orders", [1, 2, 3])
def test_with_dropout_every_derivative_goes_through_the_mask_that_forward_drew(name, orders):
    case = next(case for case in CASES if case.name == name)
    got, want = (derivatives(case.module(ours), case.inputs(), orders) for ours in (True, False))
    assert_all_near(got, want, TOLERANCE[torch.float64] * 1e3)


def test_a_penalty_and_its_loss_go_back_in_one_pass():
    def gradient(attend):
        torch.manual_seed(0)
        x = torch.randn(2, 2, 5, 4, dtype=torch.float64, requires_grad=True)
        loss = attend(x, x * 2, x.sin(), dropout_p=0.3).square().sum()
        (loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()).backward()
        return x.grad

    with sdpa_kernel(SDPBackend.MATH):
        assert_near(gradient(tb.nn.functional.scaled_dot_product_attention), gradient(F.scaled_dot_product_attention))


def block():
    layers = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 8, 1)
    return nn.Sequential(*layers)


def test_a_replay_moves_no_running_average_and_serves_two_layers():
    model, x = block(), torch.randn(SHAPE, requires_grad=True)
    converted = tb.convert(copy.deepcopy(model))
    with mock.patch.object(recipes, "replay", wraps=recipes.replay) as replay:
        got = run(converted, x, ours=True)
    assert replay.call_count == 1
    assert_all_near(got, run(model, x, ours=False))
    assert tb.summary(converted, x).held < 1.1 * x.nbytes


@pytest.mark.parametrize("when", ["within forward", "after forward"])
def test_a_parameter_that_a_recipe_needs_may_change(when):
    def forward(m, x):
        y = m.block(x)
        if when == "within forward":
            m.block[1].bias.data.add_(1)
        return y

    def gradients(model):
        y = model(x)
        model.block[1].bias.data.add_(1)
        return torch.autograd.grad(y.square().sum(), list(model.parameters()))

    model, x = Call(forward, block=block()), torch.randn(SHAPE)
    assert_all_near(gradients(tb.convert(copy.deepcopy(model))), gradients(model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fused_ops_graph_holds_nothing_that_a_checkpoint_drops(reentrant):
    layer, x = tb.nn.LSTM(4, 4), torch.randn(5, 3, 4, requires_grad=True)
    seen = []

    def forward(x):
        h = x.sin()
        seen.append(torch.multiprocessing.reductions.StorageWeakRef(h.untyped_storage()))
        return layer(h)[0]

    y = checkpoint(forward, x, use_reentrant=reentrant)
    assert seen[0].expired()
    y.sum().backward()
    assert_near(x.grad, torch.autograd.grad(forward(x).sum(), x)[0])


def doubled(function):
    return lambda *args: private.map_tensors(lambda x: 2 * x, function(*args))


@pytest.mark.filterwarnings("ignore:.*runs as written")
@pytest.mark.parametrize(
    ("layer", "owner", "name"),
    [
        (tb.nn.ReLU(), relu.relu_backward, "function"),
        (tb.nn.ReLU(), relu.ReLUFunction, "backward"),
        (tb.nn.LayerNorm(6), normalization.Scheme, "average"),
        (tb.nn.LayerNorm(6), normalization.statistics, "function"),
        (tb.nn.LSTM(6, 6), cells.LSTMCell, "backward"),
        (Call(lambda _, x: tb.nn.functional.scaled_dot_product_attention(x, x, x)), attention, "attention_weights"),
    ],
)
def test_an_edit_takes_the_place_of_pytorchs_op(layer, owner, name, monkeypatch):
    x = torch.randn(3, 4, 6, requires_grad=True)
    before, edited = run(layer, x, ours=True), doubled(getattr(owner, name))
    monkeypatch.setattr(owner, name, staticmethod(edited) if name == "backward" else edited)
    got = run(layer, x, ours=True)
    assert not all(map(torch.allclose, got, before))
    with kernels("never"):
        assert_all_near(got, run(layer, x, ours=True))


def test_a_rule_takes_the_place_of_pytorchs_op():
    model, x = tb.convert(nn.Sequential(nn.ReLU())), torch.ones(9, requires_grad=True)
    tb.use_rule(model, tb.rules.GuidedBackpropagation())
    assert not torch.autograd.grad(-model(x).sum(), x)[0].any()


def small_transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 256, activation="gelu", batch_first=True, norm_first=True)
    return nn.Sequential(layer, nn.Flatten(0, 1)), torch.randn(8, 64, 128), torch.randint(128, (512,))


def small_resnet():
    model, x, labels = residual(3)
    return model, x[:4], labels[:4]


@pytest.mark.parametrize("build", [small_transformer, small_resnet])
def test_a_step_launches_little_more_than_stocks_and_neither_waits_nor_widens(build):
    stock, ours = (launches.counted(build(), "bfloat16", policy) for policy in (None, "aten"))
    assert ours.launches.total() <= 1.3 * stock.launches.total()
    assert (ours.waits, ours.wide_products) == (0, 0)


def on_fake(device, x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


needs_fake_cuda = pytest.mark.skipif(
    torch.__version__ < "2.14" and not torch.cuda.is_available(), reason="indexing them needs a driver"
)


@needs_fake_cuda
@over(CASES)
def test_both_passes_of_the_formulas_on_fake_cuda_tensors(case):
    """They have a device and no values, so a stray CPU tensor raises, as does whatever would wait for a GPU."""

    def passes(op, args, needs):
        ctx = Context(needs)
        outputs = as_tuple(op.forward(ctx, *args))
        found = tensors_in([outputs, op.backward(ctx, *map(torch.ones_like, outputs))])
        return [(each.shape, each.device.type) for each in found]

    calls = []
    spy = types.SimpleNamespace(want=lambda _: False, covers=bool, replace=lambda *call: calls.append(call) or call)
    with mock.patch.object(state, "rules", spy):
        case.module(True, dtype=torch.float32)(*case.inputs(dtype=torch.float32))
    assert calls
    for op, args in calls:
        needs = tuple(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        with torch.no_grad():
            want = passes(op, private.map_tensors(torch.clone, list(args)), needs)
            with FakeTensorMode():
                got = passes(op, private.map_tensors(functools.partial(on_fake, "cuda"), list(args)), needs)
        assert got == [(shape, "cuda") for shape, _ in want]


AUTOCAST = "Linear(6,5", "Conv", "Norm", "normalize", "Pairwise", "Upsample", "Softmax", "attention(causal", "MSELoss"


@needs_fake_cuda
@pytest.mark.parametrize("kind", ["cuda", "mps"])
@over([case for case in CASES if any(name in case.name for name in AUTOCAST)])
def test_autocast_gives_the_dtypes_that_it_gives_stock_on_that_device(case, kind):
    def dtypes(ours, dtype):
        module, inputs = case.module(ours, dtype=torch.float32), case.inputs(dtype=dtype)
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            given = private.map_tensors(functools.partial(on_fake, kind), (dict(module.state_dict()), tuple(inputs)))
            try:
                torch.set_autocast_enabled(kind, True)
                return [y.dtype for y in tensors_in(torch.func.functional_call(module, *given))]
            except RuntimeError as error:
                if "not linked" not in str(error) and ours:
                    raise
                pytest.skip(f"this needs the real device: {error}")
            finally:
                torch.set_autocast_enabled(kind, False)

    for dtype in (torch.float32, torch.float16):
        want = dtypes(False, dtype)
        assert dtypes(True, dtype) == want


def test_attention_with_a_mask_of_booleans_outside_a_converted_model():
    q, k, v = (torch.randn(16, 128, 8, requires_grad=True) for _ in range(3))
    mask, sides = torch.rand(128, 128) > 0.3, (tb.nn.functional, F)
    got, want = (Call(lambda _, *args, side=side: side.scaled_dot_product_attention(*args)) for side in sides)
    assert_all_near(run(got, q, k, v, mask, ours=True), run(want, q, k, v, mask, ours=False))
