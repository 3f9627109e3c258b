"""A small model that reaches every hand-written Triton kernel, and several chains, on images of any size."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import Call


def _forward(m, x, labels):
    x = F.max_pool2d(m.planes(m.first(x)).relu_(), 2, 1)
    x = m.second(F.silu(m.groups(m.second(x))))
    x = x.contiguous(memory_format=torch.channels_last)
    x = m.second(F.relu(m.columns(x) + m.columns(x * 2)))
    x = m.inner(m.rms(x.permute(0, 2, 3, 1).flatten(0, 2)))
    x = m.scores(F.dropout(F.gelu(m.rows(x)), 0.1))
    return F.cross_entropy(x, labels[: len(x)], label_smoothing=0.1), x.softmax(-1), x.log_softmax(-1)


def busy_model():
    torch.manual_seed(0)
    convolutions = {"first": nn.Conv2d(3, 8, 1, bias=False), "second": nn.Conv2d(8, 8, 1)}
    norms = {"planes": nn.BatchNorm2d(8), "groups": nn.GroupNorm(2, 8), "columns": nn.BatchNorm2d(8)}
    head = {"rms": nn.RMSNorm(8), "inner": nn.Linear(8, 24), "rows": nn.LayerNorm(24), "scores": nn.Linear(24, 5)}
    return Call(_forward, **convolutions, **norms, **head)


def inputs_for(count, height, width, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 3, height, width, generator=generator).to(device, dtype).requires_grad_()
    return x, torch.randint(5, (count * height * width,), generator=generator).to(device)
