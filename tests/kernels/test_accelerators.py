"""Whole steps as GPUs run them: on side streams, in CUDA graphs, with scaled float16, and without waiting."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import torch_backprop as tb
from tests.helpers import Call, assert_near, watch_backward


def _forward(m, x):
    h = m.norm(m.first(x))
    sequence = F.max_pool2d(m.second(m.middle(h)), 8).flatten(2).transpose(1, 2)
    return m.scores(m.lstm(m.encoder(sequence))[0].mean(1))


def mixed_model(device, dropout=0.0):
    torch.manual_seed(0)
    images = {"first": nn.Conv2d(3, 16, 3, padding=1, bias=False), "norm": nn.BatchNorm2d(16), "middle": nn.ReLU(True)}
    encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout, "gelu", batch_first=True)
    sequences = {"encoder": encoder, "lstm": nn.LSTM(16, 16, batch_first=True), "scores": nn.Linear(16, 10)}
    return Call(_forward, **images, second=torchvision.models.resnet.BasicBlock(16, 16), **sequences).to(device)


def batch(device):
    return torch.randn(4, 3, 32, 32, device=device), torch.randint(10, (4,), device=device)


def gradient(model, x, labels, ours=True):
    model.zero_grad()
    loss = F.cross_entropy(model(x), labels)
    ran = watch_backward(loss)
    loss.backward()
    assert bool(ran) == ours
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.fixture(params=["as chosen", "every kernel"])
def kernels_in_use(request, device):
    if request.param == "every kernel" and device == "cuda":
        request.getfixturevalue("always")
    elif request.param == "every kernel":
        pytest.skip("only a GPU races its kernels")


pytestmark = pytest.mark.usefixtures("kernels_in_use")


@pytest.mark.parametrize("part", ["all", "middle", "second"])
def test_side_streams(part, device):
    streams, model, (x, labels) = torch.get_device_module(device), mixed_model(device), batch(device)
    want, side = gradient(copy.deepcopy(model), x, labels, ours=False), streams.Stream()

    def on_the_side(forward, x):
        main = streams.current_stream()
        side.wait_stream(main)
        with streams.stream(side):
            if device == "cuda":
                torch.cuda._sleep(10_000_000)
                x.record_stream(side)
            y = forward(x)
        main.wait_stream(side)
        if device == "cuda":
            y.record_stream(main)
        return y

    layer = model if part == "all" else getattr(model, part)
    layer.forward = lambda x, forward=layer.forward: on_the_side(forward, x)
    tb.convert(model)
    for _ in range(3):
        assert_near(gradient(model, x, labels), want, 1e-3)


def test_a_cuda_graph_replays_with_new_data_and_new_masks(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    for dropout in (0.0, 0.5):
        stock, (x, labels), graph = mixed_model(device, dropout), batch(device), torch.cuda.CUDAGraph()
        model, side = tb.convert(copy.deepcopy(stock)), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                gradient(model, x, labels)
        torch.cuda.current_stream().wait_stream(side)
        model.zero_grad()
        with torch.cuda.graph(graph):
            captured = gradient(model, x, labels)
        x.normal_()
        graph.replay()
        first = captured.clone()
        graph.replay()
        if dropout:
            assert (first - captured).norm() > 0.01 * first.norm()
        else:
            assert_near(captured, gradient(stock, x, labels, ours=False), 1e-3)


def test_a_step_never_waits_for_the_gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    model, (x, labels) = tb.convert(mixed_model(device, 0.1)), batch(device)
    gradient(model, x, labels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradient(model, x, labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found.isfinite().all()


def test_a_scaler_skips_the_float16_steps_that_overflow_and_then_learns(device):
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 4))
    model, x = tb.convert(model).to(device), torch.randn(256, 64, device=device)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.3), torch.GradScaler(device, 2.0**26, backoff_factor=0.25)
    losses = []
    for _ in range(15):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            losses.append(tb.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**26
    assert losses[-1] < 0.6 * losses[0]
