from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import torch_backprop as tb
from tests.helpers import Call, assert_near
from torch_backprop.conversion.running import settings_of
from torch_backprop.rules import sample_formulas


def tied():
    embed, head = nn.Embedding(9, 4, padding_idx=1), nn.Linear(4, 9)
    head.weight = embed.weight
    return nn.Sequential(embed, nn.LayerNorm(4), head)


def twice():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.ReLU(True), layer, nn.Tanh(), nn.Linear(6, 2, bias=False))


def norms():
    layers = (
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
        nn.BatchNorm2d(4),
        nn.RMSNorm(6),
        nn.LayerNorm((5, 6)),
    )
    return nn.Sequential(*layers).eval()


def partly_frozen():
    model = Call(
        lambda m, x: m.last(m.first(x).tanh()), first=nn.Linear(6, 5), unused=nn.Linear(2, 2), last=nn.Linear(5, 2)
    )
    model.first.weight.requires_grad_(False)
    return model


MODELS = {
    "reused": (twice, (6,)),
    "sequences": (twice, (7, 6)),
    "folded": (lambda: nn.Sequential(nn.Flatten(0, 1), nn.LayerNorm(6), nn.Linear(6, 40), nn.Linear(40, 30)), (4, 6)),
    "1d": (lambda: nn.Sequential(nn.Conv1d(4, 6, 3, 2, 1, groups=2), nn.ConvTranspose1d(6, 2, 3, 2)), (4, 9)),
    "2d": (
        lambda: nn.Sequential(
            nn.Conv2d(4, 20, 3, padding=1, padding_mode="circular"), nn.Conv2d(20, 30, 3, 2, dilation=2)
        ),
        (4, 7, 7),
    ),
    "3d": (lambda: nn.Conv3d(2, 3, 2), (2, 3, 4, 3)),
    "norms": (norms, (4, 5, 6)),
    "embedding": (lambda: nn.Embedding(9, 4, padding_idx=1, scale_grad_by_freq=True), 5),
    "tied": (tied, 5),
    "transformer": (lambda: nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), (4, 6)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), (6,)),
    "partly frozen": (partly_frozen, (6,)),
    "resnet": (
        lambda: nn.Sequential(torchvision.models.resnet.BasicBlock(4, 4), nn.Flatten(), nn.Linear(36, 2)).eval(),
        (4, 3, 3),
    ),
}


@pytest.mark.parametrize("convert", [tb.convert, tb.revert])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", MODELS)
def test_they_equal_a_loop_over_the_samples(name, dtype, convert, device):
    build, shape = MODELS[name]
    model = convert(build()).to(device, dtype)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    x = (torch.randint(9, (3, shape)) if isinstance(shape, int) else torch.randn(3, *shape, dtype=dtype)).to(device)
    target, parameters = (
        torch.randn_like(model(x)),
        {name: each for name, each in model.named_parameters() if each.requires_grad},
    )
    losses = [F.mse_loss(model(one), goal) for one, goal in zip(x.chunk(3), target.chunk(3), strict=True)]
    rows = [torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True) for loss in losses]
    want = torch.stack([torch.cat([each.flatten() for each in row]) for row in rows])
    got = tb.per_sample_gradients(model, F.mse_loss, x, target)
    assert {name: each.shape for name, each in got.items()} == {
        name: (3, *each.shape) for name, each in parameters.items()
    }
    assert_near(torch.cat([each.flatten(1) for each in got.values()], 1), want)
    assert_near(tb.per_sample_norms(model, F.mse_loss, x, target), want.norm(dim=1))
    assert all(each.grad is None for each in model.parameters())
    assert not any(settings_of(each).rules for each in model.modules())


def test_any_reduction_gives_the_same_with_no_backward_pass_for_each_sample():
    model, x, labels, passes = twice(), torch.randn(5, 6), torch.randint(2, (5,)), []
    model[3].register_forward_hook(lambda _, __, y: y.register_hook(passes.append) and None)
    found = [
        tb.per_sample_norms(model, nn.CrossEntropyLoss(reduction=each), x, labels) for each in ("mean", "sum", "none")
    ]
    assert len(passes) == 2 * 3
    assert_near(found[0], found[2])
    assert_near(found[1], found[2])


READS = {"first": lambda h: h[0], "last": lambda h: h[-1], "all but the last": lambda h: h[:-1].mean(0)}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("length", [3, 4, 8])
@pytest.mark.parametrize("folded", [False, True])
def test_the_batch_is_found_where_time_comes_first_and_sizes_coincide(read, length, folded):
    def forward(m, x):
        h = x.transpose(0, 1)
        h = m.layer(h.flatten(0, 1)).unflatten(0, h.shape[:2]) if folded else m.layer(h)
        return READS[read](h.tanh())

    model, x = Call(forward, layer=nn.Linear(5, 2)), torch.randn(3, length, 5)
    want = [torch.autograd.grad(model(one).sum(), model.layer.weight)[0] for one in x.chunk(3)]
    assert_near(tb.per_sample_gradients(model, torch.sum, x)["layer.weight"], torch.stack(want))


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (nn.Linear(30, 20), torch.randn(3, 30)),
        (nn.Conv2d(9, 30, 3), torch.randn(3, 9, 4, 4)),
        (nn.Embedding(90, 4), torch.randint(9, (3, 5))),
    ],
)
def test_norms_build_no_weight_gradient_where_that_is_cheaper(model, x):
    model, plain = model.requires_grad_(False), sample_formulas.Samples
    model.weight.requires_grad_()
    with mock.patch.object(sample_formulas, "Samples", lambda _, squares=None: plain(None, squares)):
        assert tb.per_sample_norms(model, torch.sum, x).min() > 0


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), r"1 is a BatchNorm.*model\.eval\(\)"),
        (nn.Sequential(nn.Linear(4, 4), nn.PReLU()), r"1\.weight is used by something other"),
        (
            Call(lambda m, x: m.layer(x) + m.layer.bias, layer=nn.Linear(4, 4)),
            r"layer\.bias is used by something other",
        ),
        (Call(lambda m, x: x + m.place(torch.arange(4)).T[0], place=nn.Embedding(4, 4)), "place does not keep"),
        (
            Call(lambda m, x: x[:, :3] + m.place(torch.arange(4))[:3, 0], place=nn.Embedding(4, 4)),
            "place does not keep",
        ),
        (Call(lambda m, x: m.layer(x).cumsum(0), layer=nn.Linear(4, 4)), "layer does not keep"),
        (Call(lambda m, x: (h := m.layer(x)) - h.mean(0), layer=nn.Linear(4, 4)), "layer does not keep"),
        (Call(lambda m, x: m.layer(x).sum(), layer=nn.Linear(4, 4)), "must begin with the batch"),
    ],
)
def test_what_has_no_per_sample_gradient_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        tb.per_sample_gradients(model, lambda y: y.square().sum(), torch.randn(3, 4))
