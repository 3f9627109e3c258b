"""The table of cases that `test_twins.py` crosses with every property. A Function without a case fails the suite."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import torch_backprop as tb
from tests.helpers import Call


def normal(*shape):
    return lambda: torch.randn(shape, dtype=torch.float64).requires_grad_()


def unit(*shape):
    return lambda: (torch.rand(shape, dtype=torch.float64) * 0.9 + 0.05).requires_grad_()


def constant(maker):
    return lambda: maker().detach()


def labels(classes, *shape):
    return lambda: torch.randint(classes, shape)


@dataclass
class Case:
    name: str
    build: Callable  # (nn, convert) -> a module
    makers: tuple
    random: bool = False  # draws a mask, so its values cannot be compared with PyTorch's
    mutates: bool = False  # updates buffers, which torch.func forbids
    stock_half: bool = True  # PyTorch has the op in half precision on the CPU

    def module(self, ours, device="cpu", dtype=torch.float64):
        torch.manual_seed(0)
        module = self.build(tb.nn, tb.convert) if ours else self.build(torch.nn, lambda model: model)
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():  # weights of 1 and biases of 0 hide mistakes
            for name, tensor in module.state_dict().items():
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    values = torch.randn(tensor.shape, generator=generator) * 0.5
                    positive = "var" in name or not dict(module.named_parameters()).keys() >= {name}
                    tensor.copy_((values.exp() if positive else values).bfloat16())
        return module.to(device, dtype)

    def inputs(self, device="cpu", dtype=torch.float64, rounded_to=None):
        torch.manual_seed(1)

        def moved(x):
            cast = x.detach().to(rounded_to or dtype).to(dtype) if x.is_floating_point() else x
            return cast.to(device).requires_grad_(x.requires_grad)

        return [moved(make()) for make in self.makers]


def layer(name, *args, on, **options):
    flags = {flag: options.pop(flag) for flag in ("random", "mutates", "stock_half") if flag in options}
    training = options.pop("training", True)
    shown = [
        *map(str, args),
        *(f"{key}={'...' if torch.is_tensor(value) else value}" for key, value in options.items()),
    ]
    label = f"{name}({','.join(shown)})".replace(" ", "") + ("" if training else ".eval")
    return Case(label, lambda nn, _: getattr(nn, name)(*args, **cloned(options)).train(training), on, **flags)


def cloned(options):
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in options.items()}


def _call(function, module, *inputs):
    return function(*inputs)


def functional(name, function, *on, **flags):
    """Written with PyTorch's functions, and reached through `convert`."""
    return Case(name, lambda _, convert: convert(Call(functools.partial(_call, function))), on, **flags)


LINE, IMAGE, VOLUME = (normal(2, 4, 9),), (normal(2, 4, 5, 7),), (normal(2, 2, 4, 5, 3),)
ROWS, SCORES, PAIR = (normal(3, 2, 6),), (normal(6, 5), labels(5, 6)), (normal(3, 5), normal(3, 5))
CLASS_WEIGHTS = torch.ones(5)

CASES = [
    layer("Linear", 6, 5, on=ROWS),
    layer("Linear", 6, 3, bias=False, on=(normal(4, 6),)),
    layer("Linear", 6, 4, on=(normal(6),)),
    layer("Conv1d", 4, 3, 3, stride=2, padding=2, dilation=2, on=LINE),
    layer("Conv1d", 4, 2, 4, padding="same", on=(normal(4, 9),)),
    layer("Conv2d", 4, 5, 3, padding=1, on=IMAGE),
    layer("Conv2d", 4, 3, 3, padding="valid", bias=False, on=IMAGE),
    layer("Conv2d", 4, 6, (2, 3), stride=(2, 3), padding=(0, 1), groups=2, on=IMAGE),
    layer("Conv2d", 4, 4, 3, padding=1, groups=4, on=IMAGE),
    layer("Conv2d", 4, 3, 1, on=IMAGE),
    *[
        layer("Conv2d", 4, 2, 3, padding=(1, 2), padding_mode=mode, on=IMAGE)
        for mode in ("reflect", "replicate", "circular")
    ],
    layer("Conv3d", 2, 3, (2, 3, 1), stride=(1, 2, 2), padding=1, on=VOLUME),
    layer("MaxPool1d", 3, 2, 1, on=LINE),
    layer("MaxPool2d", 2, on=IMAGE),
    layer("MaxPool2d", 3, 2, 1, ceil_mode=True, return_indices=True, on=IMAGE),
    layer("MaxPool2d", (2, 3), 1, 1, 2, on=(normal(3, 5, 7),)),
    layer("MaxPool3d", 3, 2, 1, on=VOLUME),
    layer("AvgPool1d", 3, 2, 1, count_include_pad=False, on=LINE),
    layer("AvgPool2d", 3, 2, 1, ceil_mode=True, on=IMAGE),
    layer("AvgPool2d", 2, divisor_override=3, on=IMAGE),
    layer("AvgPool3d", 2, 1, 1, on=VOLUME, stock_half=False),
    layer("AdaptiveAvgPool1d", 4, on=LINE),
    layer("AdaptiveAvgPool2d", 1, on=IMAGE),
    layer("AdaptiveAvgPool2d", (None, 9), on=IMAGE),
    layer("AdaptiveAvgPool3d", (3, 2, 2), on=VOLUME),
    layer("BatchNorm1d", 6, on=(normal(5, 6),), mutates=True),
    layer("BatchNorm1d", 4, momentum=None, affine=False, on=LINE, mutates=True),
    layer("BatchNorm2d", 4, on=IMAGE, mutates=True),
    layer("BatchNorm2d", 4, on=IMAGE, training=False),
    layer("BatchNorm3d", 2, track_running_stats=False, on=VOLUME),
    layer("Dropout", 0.3, on=IMAGE, random=True),
    *[layer(name, on=IMAGE) for name in ("ReLU", "Sigmoid", "Tanh", "Softplus")],
    layer("Softplus", 2, 1, on=IMAGE),
    layer("Softmax", 1, on=IMAGE),
    layer("Softmax", -1, on=ROWS),
    layer("LogSoftmax", 1, on=IMAGE),
    layer("LogSoftmax", -1, on=ROWS),
    functional("relu_", lambda x: x.clone().relu_(), *IMAGE),
    functional("relu_(view)", lambda x: F.relu(x.clone()[:, 1::2], inplace=True), *IMAGE),
    functional("flatten", lambda x: x.transpose(1, 2).flatten(1), *IMAGE),
    functional("pad", lambda x: F.pad(x, (1, -1, 2, 0), value=0.5), *IMAGE),
    functional("add", lambda a, b: torch.add(a, b, alpha=2), normal(3, 1, 5), normal(4, 1)),
    functional("add(number)", lambda a: 2 + a, *ROWS),
    functional("add_", lambda a, b: (a + 0 * b).add_(b), *IMAGE, normal(4, 1, 1)),
    functional("mul", lambda a, b: a * b, normal(3, 1, 5), normal(4, 1)),
    functional("mul(self)", lambda a: 0.5 * a * a + a * a, *ROWS),
    functional("mul_", lambda a, b: (a + b).mul_(b), *PAIR),
    functional("cat", lambda a, b: torch.cat([a, b, a], 1), *IMAGE, normal(2, 3, 5, 7)),
    *[layer("MSELoss", reduction=reduction, on=PAIR) for reduction in ("mean", "sum", "none")],
    functional("mse_loss(weight)", lambda x, t, w: F.mse_loss(x, t, weight=w), *PAIR, constant(unit(3, 5))),
    layer("BCELoss", on=(unit(3, 5), unit(3, 5))),
    layer("BCELoss", weight=CLASS_WEIGHTS, reduction="none", on=(unit(3, 5), constant(unit(3, 5)))),
    layer("BCEWithLogitsLoss", on=(normal(3, 5), unit(3, 5))),
    layer(
        "BCEWithLogitsLoss",
        weight=CLASS_WEIGHTS,
        pos_weight=CLASS_WEIGHTS,
        reduction="sum",
        on=(normal(3, 5), unit(3, 5)),
    ),
    layer("KLDivLoss", reduction="batchmean", on=(normal(3, 5), unit(3, 5))),
    layer("KLDivLoss", reduction="none", log_target=True, on=PAIR),
    layer("NLLLoss", on=SCORES),
    layer(
        "NLLLoss", weight=CLASS_WEIGHTS, ignore_index=1, reduction="none", on=(normal(2, 5, 3, 4), labels(5, 2, 3, 4))
    ),
    layer("CrossEntropyLoss", on=SCORES),
    layer("CrossEntropyLoss", reduction="none", on=(normal(5), labels(5))),
    layer(
        "CrossEntropyLoss",
        weight=CLASS_WEIGHTS,
        ignore_index=2,
        label_smoothing=0.2,
        on=(normal(2, 5, 3, 4), labels(5, 2, 3, 4)),
    ),
    layer("CrossEntropyLoss", weight=CLASS_WEIGHTS, label_smoothing=0.1, on=(normal(3, 5, 2), unit(3, 5, 2))),
    layer("CrossEntropyLoss", reduction="none", label_smoothing=0.3, on=(normal(3, 5), unit(3, 5))),
]
