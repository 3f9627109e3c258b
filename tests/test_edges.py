"""Kinks, ties, values that are not finite, odd sizes and bad arguments: where hand-written backward passes go wrong."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_backprop as tb
from tests.cases import CASES
from tests.helpers import Call, assert_all_near, assert_near, kernels, python, run
from torch_backprop.core import private
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.layers import attention
from torch_backprop.losses import linear_cross_entropy

INF, NAN = math.inf, math.nan


def same_as_stock(layer, *inputs, tolerance=None):
    layer = layer if isinstance(layer, nn.Module) else Call(lambda _, *inputs, function=layer: function(*inputs))
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    got, want = run(tb.convert(copy.deepcopy(layer)), *inputs, ours=True), run(layer, *inputs, ours=False)
    for mine, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=tolerance or 2e-5, atol=tolerance or 2e-6, equal_nan=True)


PIECEWISE = [
    nn.ReLU(),
    nn.LeakyReLU(0.1),
    nn.PReLU(),
    nn.ReLU6(),
    nn.Hardtanh(),
    nn.Threshold(0.5, 2),
    nn.Hardshrink(),
    nn.Softshrink(),
    nn.Hardsigmoid(),
    nn.Hardswish(),
]
SMOOTH = [
    nn.Sigmoid(),
    nn.Tanh(),
    nn.SiLU(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.Mish(),
    nn.ELU(0.5),
    nn.CELU(2),
    nn.SELU(),
    nn.Softplus(5),
    nn.Softplus(0.5, 2),
    nn.LogSigmoid(),
    nn.Softsign(),
    nn.Tanhshrink(),
]


@pytest.mark.parametrize("layer", PIECEWISE + SMOOTH, ids=str)
def test_kinks_and_tails(layer, policy):
    sizes = torch.tensor([0, 1e-4, 0.5, 1, 3, 4, 6, 19.9, 20.1, 89, 200, 1e4])
    same_as_stock(layer, torch.cat([sizes, -sizes]).repeat(8))


@pytest.mark.parametrize(
    "layer",
    [nn.ReLU(), nn.LeakyReLU(0.1), nn.Threshold(0.5, 2), nn.Hardshrink(), nn.Hardtanh(), nn.Sigmoid(), nn.Tanh()],
    ids=str,
)
def test_inputs_that_are_not_finite(layer, policy):
    same_as_stock(layer, torch.tensor([NAN, INF, -INF, 1]).repeat(16))


@pytest.mark.parametrize("layer", PIECEWISE + SMOOTH, ids=str)
def test_nan_is_never_hidden(layer, policy):
    assert tb.convert(copy.deepcopy(layer))(torch.full((20,), NAN)).isnan().all()


def test_relu_selects_an_infinite_gradient_and_never_multiplies_it(policy):
    x = torch.tensor([-1.0, 0, 2], requires_grad=True)
    tb.nn.functional.relu(x).backward(torch.tensor([INF, NAN, INF]))
    assert x.grad.tolist() == [0, 0, INF]


@pytest.mark.parametrize("name", ["relu", "silu", "elu", "dropout"])
def test_in_place_refuses_a_leaf_before_changing_it(name, always):
    x = torch.randn(50, requires_grad=True)
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match="leaf"):
        getattr(tb.nn.functional, name)(x, inplace=True)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in CASES
        if case.name.startswith(("Linear(", "Conv", "Max", "A", "B", "Layer", "Group", "Pix", "Embedding(", "Up"))
    ],
    ids=lambda case: case.name,
)
def test_outputs_may_be_edited_in_place(case, always):
    results = []
    for ours in (True, False):
        module = Call(lambda m, *inputs: next(tensors_in(m.layer(*inputs))).add_(0.25).relu_(), layer=case.module(ours))
        results.append(run(module, *case.inputs(), ours=ours))
    assert_all_near(*results)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [case for case in CASES if case.name[0].isupper()], ids=lambda case: case.name)
@pytest.mark.parametrize("fault", ["empty", "extra dimension", "one short", "integers"])
def test_odd_inputs_give_the_result_or_the_error_of_stock(case, fault, always):
    change = {
        "empty": lambda x: x[:0] if x.dim() else x,
        "extra dimension": lambda x: x[None, None],
        "one short": lambda x: x[:, 1:] if x.dim() > 1 else x,
        "integers": lambda x: x.long(),
    }[fault]
    first, *rest = case.inputs(dtype=torch.float32)
    inputs, outcomes = [change(first), *(map(change, rest) if fault == "empty" else rest)], []
    for ours in (True, False):
        try:
            outcomes.append([(y.shape, y.dtype) for y in tensors_in(case.module(ours, dtype=torch.float32)(*inputs))])
        except Exception as error:
            outcomes.append(type(error))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("label", [-1, 5])
@pytest.mark.parametrize("loss", ["cross_entropy", "nll_loss"])
def test_a_label_out_of_range_raises(loss, label):
    with pytest.raises(IndexError, match="out of bounds"):
        getattr(tb.nn.functional, loss)(torch.randn(2, 5), torch.tensor([0, label]))


def test_masked_and_huge_logits(policy):
    x, labels = torch.randn(5, 300), torch.tensor([295, 2, 7, 9, -100])
    x[0, :290], x[1, 5:], x[4] = -INF, -INF, -INF
    x[2] *= 1e4
    x[3] += 1e6
    same_as_stock(nn.CrossEntropyLoss(reduction="none"), x, labels)
    same_as_stock(nn.Softmax(1), x)
    same_as_stock(nn.CrossEntropyLoss(), x, torch.full((5,), -100))


def test_an_ignored_label_stops_an_infinite_gradient():
    x = torch.randn(2, 3, requires_grad=True)
    tb.nn.functional.cross_entropy(x, torch.tensor([1, -100]), reduction="none").backward(torch.tensor([1, INF]))
    assert x.grad[1].tolist() == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "loss", [nn.L1Loss(), nn.SmoothL1Loss(beta=0.5), nn.SmoothL1Loss(beta=0.0), nn.HuberLoss(delta=0.5)], ids=str
)
def test_loss_kinks_and_broadcast_targets(loss, policy):
    x = torch.tensor([0.0, 1, -1, 0.5, -0.5])
    same_as_stock(loss, x, torch.zeros(5))
    same_as_stock(loss, x[:, None], x)


def test_certain_probabilities(policy):
    x, target = torch.tensor([0.0, 0, 1, 1, 0.5]), torch.tensor([0.0, 1, 0, 1, 0])
    same_as_stock(nn.BCELoss(reduction="none"), x, target)
    same_as_stock(lambda x: F.kl_div(x, target, reduction="sum"), -x)


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.InstanceNorm2d(4, affine=True)], ids=str
)
def test_norms_with_zero_weights_and_a_large_mean(layer, policy):
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([0, -1.2, 1e-9, 0.7]))
    x = (torch.randn(3, 4, 5, 4) + 30).requires_grad_()
    assert_all_near(
        run(tb.convert(copy.deepcopy(layer)), x, ours=True), run(copy.deepcopy(layer).double(), x.double(), ours=False)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(dtype, policy):
    x = ((torch.randn(3000, 16) + 1) * 400).to(dtype).requires_grad_()
    for layer in (nn.BatchNorm1d(16), nn.RMSNorm(16, eps=1e-5)):
        got = run(tb.convert(copy.deepcopy(layer)).to(dtype), x, ours=True)
        assert_all_near(got[:3], run(layer.double(), x.double(), ours=False)[:3])


def test_batch_norm_backward_follows_the_mode_and_statistics_of_its_own_forward():
    results = []
    for layer in (tb.nn.BatchNorm1d(3), nn.BatchNorm1d(3)):
        torch.manual_seed(0)
        x = torch.randn(5, 3, requires_grad=True)
        y = layer.train()(x)
        layer.eval()
        results.append([*torch.autograd.grad(y.sin().sum(), (x, layer.weight)), *layer.buffers()])
    assert_all_near(*results)


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (nn.MaxPool2d((16, 17), 3), (1, 2, 20, 21)),
        (nn.MaxPool1d(40_000, 9), (1, 1, 40_020)),
        (nn.MaxPool3d(7, 1), (1, 1, 8, 8, 8)),
    ],
)
def test_windows_too_wide_for_a_byte(pool, shape, policy):
    same_as_stock(pool, torch.arange(math.prod(shape)).float().view(shape))


@pytest.mark.parametrize("p", [0.001, 0.3, 1.0])
def test_dropout_rates_and_masks(p, policy):
    x = torch.ones(20, 50, 20, 20).to(memory_format=torch.channels_last).requires_grad_()
    y = tb.nn.functional.dropout(x, p)
    assert abs((y == 0).double().mean() - p) <= 5 * math.sqrt(p * (1 - p) / x.numel())
    assert y.max().item() == (pytest.approx(1 / (1 - p)) if p < 1 else 0)
    assert torch.equal(torch.autograd.grad(y, x, torch.ones(x.shape))[0], y)


def test_channel_dropout_and_rrelu_draw_what_they_should():
    y = tb.nn.Dropout2d(0.25)(torch.ones(100, 40, 3, 3))
    assert torch.equal(y.amin((2, 3)), y.amax((2, 3)))
    assert abs((y == 0).float().mean() - 0.25) < 0.03
    slopes = -tb.nn.RReLU(0.1, 0.3)(-torch.ones(50_000))
    assert_near(slopes.sort().values, torch.linspace(0.1, 0.3, 50_000), 0.01)


def test_embeddings_that_are_sparse_or_renormalised():
    ids = torch.tensor([[0, 2, 2], [6, 2, 0]])
    for layer in (
        nn.Embedding(7, 5, 2, sparse=True),
        nn.EmbeddingBag(7, 5, sparse=True),
        nn.Embedding(7, 5, max_norm=0.5),
    ):
        ours = tb.convert(copy.deepcopy(layer))
        got, want = run(ours, ids.int(), ours=True), run(layer, ids.int(), ours=False)
        assert got[1].layout == want[1].layout
        assert_all_near([*got, ours.weight], [*want, layer.weight])


def test_a_query_that_sees_no_key(policy):
    visible = torch.ones(4, 4, dtype=torch.bool).tril()
    visible[2] = False
    for mask in (visible, torch.zeros(4, 4).masked_fill(~visible, -INF)):
        same_as_stock(lambda *qkv, mask=mask: F.scaled_dot_product_attention(*qkv, mask), *torch.randn(3, 2, 2, 4, 6))


@pytest.mark.parametrize("room", [7, 40, 200])
@pytest.mark.parametrize(
    "case", [case for case in CASES if case.name.startswith("attention")], ids=lambda case: case.name
)
def test_attention_does_not_depend_on_its_blocks(case, room, monkeypatch):
    def results():
        module, inputs = case.module(True), case.inputs()
        return run(module, *inputs, ours=True)

    want = results()
    monkeypatch.setattr(attention, "BLOCK_ON_CPU", room // 4)
    assert_all_near(results(), want)


def test_attention_holds_no_matrix_of_weights_even_with_dropout():
    layer = tb.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5)
    short, long = (tb.summary(layer, torch.randn(length, 1, 8)).held for length in (1024, 2048))
    assert long <= 2 * short


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_in_inference_gives_zeros_at_padding_as_stock_does():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    model = Call(lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask), encoder=encoder).eval()
    inputs = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    with torch.no_grad():
        want = model(*inputs)
        assert_near(tb.convert(model)(*inputs), want)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy_in_pieces(reduction, monkeypatch):
    monkeypatch.setattr(linear_cross_entropy, "LOGITS_ON_CPU", 1)
    x, table, labels = (
        torch.randn(300, 4, requires_grad=True),
        torch.randn(900, 4, requires_grad=True),
        torch.randint(900, (300,)),
    )
    ours = Call(
        lambda _, *inputs: tb.nn.functional.linear_cross_entropy(*inputs, reduction=reduction, label_smoothing=0.1)
    )
    stock = Call(
        lambda _, x, table, labels: F.cross_entropy(x @ table.T, labels, reduction=reduction, label_smoothing=0.1)
    )
    assert_all_near(run(ours, x, table, labels, ours=True), run(stock, x, table, labels, ours=False))
    assert tb.summary(ours, x, table, labels).held < 1000


def test_a_loss_on_the_final_cell_state_only():
    same_as_stock(Call(lambda m, x: m.lstm(x)[1][1], lstm=nn.LSTM(4, 3, 2, bidirectional=True)), torch.randn(5, 3, 4))


def test_forward_mode_twice_is_refused():
    with pytest.raises(NotImplementedError, match="hessian"):
        torch.func.jacfwd(torch.func.jacfwd(tb.nn.Tanh()))(torch.randn(3))


def test_vmap_can_draw_a_mask_for_each_sample():
    y = torch.func.vmap(tb.nn.Dropout(), randomness="different")(torch.ones(2, 100))
    assert not torch.equal(y[0], y[1])


def test_margin_losses_take_stocks_side_exactly_at_the_margin(policy):
    x, minus = torch.tensor([0.5, 0.5, 2.0]), -torch.ones(3)
    same_as_stock(nn.HingeEmbeddingLoss(0.5), x, minus)
    same_as_stock(nn.MarginRankingLoss(0.5), torch.zeros(3), x, minus)


def test_pooling_with_huge_windows_and_other_extremes_need_little_memory():
    calls = (
        "max_pool2d(x(1, 1, 1024",
        "avg_pool2d(x(1, 8, 512, 512), 9",
        "avg_pool1d(x(1, 1, 1 << 20",
        "dilation=999, groups",
        "mode='max'",
        "matmul(x(1024",
    )
    python("-m", "benchmarks.extremes", *calls, "--dtypes", "float32")


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)])
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("avg_pool1d", (2, 2, 9000), (101, 7, 50, True, False)),
        ("avg_pool2d", (2, 2, 90, 95), ((9, 4), 3, (4, 0), True, True, 5)),
        ("avg_pool3d", (1, 2, 21, 22, 23), (5, 2, 2)),
        ("adaptive_avg_pool1d", (2, 2, 9000), (7,)),
        ("adaptive_avg_pool3d", (1, 2, 21, 22, 23), ((3, 30, 4),)),
        ("max_pool1d", (2, 2, 9000), (301, 7, 50, 2, True)),
        ("max_pool2d", (2, 2, 90, 95), ((9, 4), 3, (4, 1), (2, 3), True)),
        ("adaptive_max_pool3d", (1, 2, 21, 22, 23), ((3, 30, 4),)),
    ],
)
def test_pytorchs_pools_stand_in_for_the_formulas_where_no_kernel_runs(name, shape, options, layout):
    pool = Call(lambda _, x: getattr(tb.nn.functional, name)(x, *options))
    x = layout(torch.randn(shape, dtype=torch.float64).mul(4).round()).requires_grad_()
    with mock.patch.object(private, "aten", wraps=private.aten) as aten:
        got = run(pool, x, ours=True)
    with kernels("never"):
        want = run(pool, x, ours=True)
    assert aten.called
    assert got[0].stride() == want[0].stride()
    assert_all_near(got, want)


def test_batch_norm_where_a_dimension_of_size_one_hides_the_layout():
    x, dy = torch.randn(8, 12, 1, 19).transpose(1, -1), torch.randn(8, 19, 1, 12)
    y = (norm := tb.nn.BatchNorm2d(19))(x)
    y.backward(dy)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_near(norm.bias.grad, dy.sum((0, 2, 3)))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (2, 0, 1, 3), (2, 1, 0, 3), (1, 0, 2)])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_attention_lays_its_output_out_as_stock_does(order, key_heads, policy):
    shape = (2, 4, 5, 8)[-len(order) :]
    q = torch.empty_permuted(shape, order).normal_().requires_grad_()
    k = torch.randn(*shape[:-3], key_heads, 5, 8)
    got, want = (each.scaled_dot_product_attention(q, k, k, enable_gqa=True) for each in (tb.nn.functional, F))
    assert_near(got, want)
    assert got.stride() == want.stride()


def test_a_norms_formula_sums_a_constant_gradient_accurately():
    x = torch.randn(1024, 8, 16, requires_grad=True)
    with kernels("never"):
        tb.nn.functional.batch_norm(x, None, None, torch.rand(8), None, True).backward(
            torch.tensor(0.7313).expand_as(x)
        )
    assert x.grad.abs().max() < 1e-6


@pytest.mark.parametrize(
    "call",
    [
        lambda F, x: F.max_pool3d(x, 2, return_indices=True)[0],
        lambda F, x: F.interpolate(x, 3, mode="area"),
        lambda F, x: F.interpolate(x, 3),
    ],
)
def test_autocast_treats_some_forms_of_one_function_differently(call):
    x = torch.randn(1, 2, 4, 4, 4, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        assert call(tb.nn.functional, x).dtype is call(F, x).dtype


def test_tanh_gelu_has_a_finite_second_derivative_far_out():
    x = torch.tensor([-1e10, 1e10], requires_grad=True)
    (first,) = torch.autograd.grad(tb.nn.functional.gelu(x, approximate="tanh").sum(), x, create_graph=True)
    assert torch.autograd.grad(first, x, x.detach())[0].tolist() == [0, 0]


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_the_mean_of_sparse_data_keeps_its_precision(form):
    x = torch.randn(4, 16, 64, 64)
    x, mean = (x * (x.abs() > 2)).contiguous(memory_format=form), torch.zeros(16)
    tb.nn.functional.batch_norm(x, mean, torch.ones(16), training=True, momentum=1)
    assert (mean - x.double().mean((0, 2, 3))).abs().max() < 2e-8


def test_a_saturated_tanh_keeps_its_last_bit(always):
    x = torch.linspace(3, 10, 4096)
    assert (tb.nn.functional.tanh(x) - x.double().tanh()).abs().max() <= 2**-25 * 1.1


def test_tanh_gelu_has_a_finite_slope_where_its_cubic_overflows(policy):
    x = torch.tensor([-1e16, 1e16], requires_grad=True)
    tb.nn.functional.gelu(x, approximate="tanh").sum().backward()
    assert x.grad.tolist() == [0, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.elu(x),
        lambda F, x: F.gaussian_nll_loss(x + 1, torch.zeros_like(x), x, eps=1.0, reduction="none"),
    ],
)
def test_second_derivatives_at_a_kink_and_below_a_floor(function):
    def second(functional):
        x = torch.tensor([0.0, 0.5, 2.0], dtype=torch.float64, requires_grad=True)
        (first,) = torch.autograd.grad(function(functional, x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)[0]

    assert_near(second(tb.nn.functional), second(F))


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.rrelu(x, training=True),
        lambda F, x: F.pad(x, (1,) * 6, "reflect"),
        lambda F, x: F.pad(x, (1,) * 6, "replicate"),
        lambda F, x: F.huber_loss(x, x.double(), reduction="none"),
    ],
)
def test_results_whose_layout_or_dtype_does_not_follow_the_usual_rule(function):
    x = torch.randn(2, 5, 6, 7).contiguous(memory_format=torch.channels_last).requires_grad_()
    got, want = function(tb.nn.functional, x), function(F, x)
    assert (got.stride(), got.dtype) == (want.stride(), want.dtype)
