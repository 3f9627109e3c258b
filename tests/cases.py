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
    true_gradient: bool = True
    mutates: bool = False  # updates buffers, which torch.func forbids

    @property
    def stock_error(self):
        """PyTorch's Hardsigmoid backward multiplies by the float32 value of 1/6, even in float64."""
        return 2**-24 if "Hardsigmoid" in self.name else 0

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
    flags = {flag: options.pop(flag) for flag in ("random", "mutates", "true_gradient") if flag in options}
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
WIDE = (lambda: (3 * torch.randn(2, 4, 3, 7, dtype=torch.float64)).requires_grad_(),)
SEQUENCE, QKV = (normal(4, 3, 6),), (normal(2, 2, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 3))
TRANSFORMER = {"dim_feedforward": 7, "dropout": 0.0}


def signs(*shape):
    return lambda: torch.randint(2, shape).double() * 2 - 1


def fixed(*values):
    return lambda: torch.tensor(values)


def hidden(*shape):
    """A mask in which the first key is never hidden."""
    return lambda: (torch.rand(shape) < 0.4) & (torch.arange(shape[-1]) > 0)


def after_a_copy(name, *args, **options):
    def build(nn, _):
        return Call(lambda m, x: m.layer(x.clone()), layer=getattr(nn, name)(*args, inplace=True))

    return Case(f"inplace:{name}", build, WIDE, **options)


def packed(name, *args, **options):
    def forward(model, x):
        y, last = model.layer(torch.nn.utils.rnn.pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False))
        return y.data, last

    return Case(
        f"packed:{name}", lambda nn, _: Call(forward, layer=getattr(nn, name)(*args, **options)), SEQUENCE, mutates=True
    )


def by_dimension(name, *args, **options):
    return [layer(f"{name}{dims}d", *args, on=on, **options) for dims, on in ((1, LINE), (2, IMAGE), (3, VOLUME))]


def attend(**options):
    return functools.partial(F.scaled_dot_product_attention, **options)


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
    layer("AvgPool3d", 2, 1, 1, on=VOLUME),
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
    functional("sign", torch.sign, *IMAGE),
    functional("round", torch.round, *WIDE),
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
    *[
        layer(name, on=WIDE)
        for name in [
            "LeakyReLU",
            "PReLU",
            "ReLU6",
            "ELU",
            "SELU",
            "GELU",
            "SiLU",
            "Mish",
            "Hardsigmoid",
            "Hardswish",
        ]
    ],
    *[layer(name, on=WIDE) for name in ["Softsign", "LogSigmoid", "Hardshrink", "Softshrink", "Tanhshrink"]],
    *[after_a_copy(name) for name in ["ReLU", "LeakyReLU", "ReLU6", "ELU", "SiLU", "Mish", "Hardsigmoid", "Hardswish"]],
    after_a_copy("Dropout", random=True),
    layer("PReLU", 4, on=WIDE),
    layer("RReLU", on=WIDE, random=True),
    layer("RReLU", 0.1, 0.5, on=WIDE, training=False),
    layer("CELU", 0.5, on=WIDE),
    layer("GELU", "tanh", on=WIDE),
    layer("Hardtanh", -0.45, 1.3, on=WIDE),
    layer("Threshold", 0.3, -2.0, on=WIDE),
    layer("GLU", 1, on=WIDE),
    layer("Softmin", 2, on=IMAGE),
    layer("LayerNorm", 6, on=ROWS),
    layer("LayerNorm", (5, 7), bias=False, on=IMAGE),
    layer("LayerNorm", 6, elementwise_affine=False, on=(normal(6),)),
    layer("RMSNorm", 6, eps=1e-3, on=ROWS),
    layer("RMSNorm", 7, eps=1e-3, on=IMAGE),
    layer("GroupNorm", 2, 4, on=IMAGE),
    layer("GroupNorm", 2, 10, on=(normal(3, 10),)),
    layer("InstanceNorm1d", 4, on=(normal(4, 9),)),
    layer("InstanceNorm2d", 4, affine=True, track_running_stats=True, on=IMAGE, mutates=True),
    layer("InstanceNorm3d", 2, affine=True, track_running_stats=True, on=VOLUME, training=False),
    layer("LocalResponseNorm", 2, 0.5, on=IMAGE),
    *[functional(f"normalize(p={p})", functools.partial(F.normalize, p=p), *IMAGE) for p in (1, 2, 3, float("inf"))],
    layer("PairwiseDistance", on=PAIR),
    layer("PairwiseDistance", 1.5, on=(normal(3, 5), normal(1, 5))),
    layer("ConvTranspose1d", 4, 2, 3, output_padding=1, dilation=2, on=LINE),
    layer("ConvTranspose2d", 4, 3, 3, padding=1, on=IMAGE),
    layer("ConvTranspose2d", 4, 2, (3, 2), 2, 1, (1, 0), groups=2, on=IMAGE),
    layer("ConvTranspose3d", 2, 1, 2, 2, bias=False, on=VOLUME),
    *by_dimension("AdaptiveMaxPool", 2, return_indices=True),
    *[case for name in ("ZeroPad", "ReflectionPad", "ReplicationPad", "CircularPad") for case in by_dimension(name, 1)],
    *by_dimension("ConstantPad", 1, 0.5),
    *[layer(f"{name}Pad2d", (2, -1, -1, 3), on=IMAGE) for name in ("Reflection", "Replication", "Circular")],
    *by_dimension("Dropout", 0.3, random=True),
    layer("Upsample", scale_factor=1.7, on=LINE),
    layer("Upsample", 5, mode="linear", on=LINE),
    layer("Upsample", (7, 4), mode="bilinear", on=IMAGE),
    layer("Upsample", (3, 8), mode="nearest-exact", on=IMAGE),
    layer("Upsample", scale_factor=0.7, mode="area", on=IMAGE),
    layer("Upsample", scale_factor=1.3, mode="trilinear", on=VOLUME),
    layer("UpsamplingNearest2d", scale_factor=2, on=IMAGE),
    layer("UpsamplingBilinear2d", (6, 6), on=IMAGE),
    layer("PixelShuffle", 2, on=IMAGE),
    layer("PixelUnshuffle", 2, on=(normal(2, 3, 4, 6),)),
    layer("Bilinear", 6, 4, 3, on=(*ROWS, normal(3, 2, 4))),
    functional("matmul", torch.matmul, normal(2, 1, 3, 4), normal(3, 4, 2)),
    functional("matmul(matrix)", lambda a, b: a @ b, *ROWS, normal(6, 2)),
    layer("Embedding", 7, 3, on=(labels(7, 4, 5),)),
    layer("Embedding", 7, 3, padding_idx=-2, scale_grad_by_freq=True, true_gradient=False, on=(labels(7, 20),)),
    *[
        layer("EmbeddingBag", 7, 3, mode=mode, padding_idx=1, on=(labels(7, 9), fixed(0, 2, 2, 6)))
        for mode in ("mean", "max")
    ],
    layer("EmbeddingBag", 7, 3, mode="sum", include_last_offset=True, on=(labels(7, 9), fixed(0, 4, 9), normal(9))),
    functional("attention", attend(), *QKV),
    functional("attention(causal)", attend(is_causal=True, scale=0.3), *QKV),
    functional("attention(bias)", attend(), *QKV, normal(2, 1, 5)),
    functional("attention(mask)", lambda q, k, v, mask: attend()(q, k, v, ~mask), *QKV, hidden(2, 1, 3, 5)),
    functional("attention(grouped)", attend(enable_gqa=True), normal(2, 4, 3, 4), *QKV[1:]),
    functional("attention(dropout)", attend(dropout_p=0.3), *QKV, random=True),
    layer("MultiheadAttention", 6, 2, on=SEQUENCE * 3),
    layer(
        "MultiheadAttention",
        4,
        2,
        kdim=3,
        vdim=2,
        add_bias_kv=True,
        add_zero_attn=True,
        batch_first=True,
        on=(normal(2, 3, 4), normal(2, 5, 3), normal(2, 5, 2), hidden(2, 5)),
    ),
    layer(
        "TransformerEncoderLayer",
        6,
        2,
        activation="gelu",
        batch_first=True,
        norm_first=True,
        **TRANSFORMER,
        on=(*SEQUENCE, hidden(3, 3)),
    ),
    layer("TransformerDecoderLayer", 4, 2, **TRANSFORMER, on=(normal(3, 2, 4), normal(4, 2, 4))),
    layer("RNN", 6, 3, 2, bidirectional=True, on=SEQUENCE),
    layer("RNN", 6, 3, nonlinearity="relu", bias=False, on=(normal(4, 6), normal(1, 3))),
    layer("LSTM", 6, 3, 2, batch_first=True, on=SEQUENCE),
    layer("LSTM", 6, 3, 2, bidirectional=True, proj_size=2, on=(normal(3, 2, 6),)),
    layer("LSTM", 6, 3, 2, dropout=0.3, on=SEQUENCE, random=True),
    layer("GRU", 6, 3, 2, bidirectional=True, on=(normal(3, 2, 6), normal(4, 2, 3))),
    packed("LSTM", 6, 2, bidirectional=True),
    packed("GRU", 6, 2, 2),
    layer("RNNCell", 5, 3, on=(normal(3, 5), normal(3, 3))),
    layer("GRUCell", 5, 3, on=(normal(3, 5), normal(3, 3))),
    layer("LSTMCell", 5, 3, on=(normal(5),)),
    layer("L1Loss", on=PAIR),
    layer("SmoothL1Loss", beta=0.7, reduction="none", on=PAIR),
    layer("HuberLoss", delta=0.7, reduction="sum", on=PAIR),
    layer("PoissonNLLLoss", on=(normal(3, 5), unit(3, 5))),
    layer("PoissonNLLLoss", False, True, on=(unit(3, 5), lambda: (3 * unit(3, 5)()).detach().requires_grad_())),
    layer("GaussianNLLLoss", full=True, on=(*PAIR, unit(3))),
    layer("MarginRankingLoss", 0.3, on=(*PAIR, signs(3, 5))),
    layer("SoftMarginLoss", on=(normal(3, 5), signs(3, 5))),
    layer("MultiMarginLoss", on=SCORES),
    layer("MultiMarginLoss", 2, 0.6, weight=CLASS_WEIGHTS, reduction="none", on=SCORES),
    layer("MultiLabelMarginLoss", on=(normal(2, 4), fixed([3, 0, -1, 1], [2, 2, 1, -1]))),
    layer("MultiLabelSoftMarginLoss", weight=CLASS_WEIGHTS, on=(normal(3, 5), unit(3, 5))),
    layer("HingeEmbeddingLoss", 0.6, on=(normal(3, 5), signs(3, 5))),
    layer("CosineEmbeddingLoss", -0.2, on=(normal(6, 5), normal(6, 5), signs(6))),
    layer("TripletMarginLoss", swap=True, p=3, on=(normal(6, 5),) * 3),
    layer("TripletMarginWithDistanceLoss", reduction="none", on=(normal(6, 5),) * 3),
]

if hasattr(torch.nn, "LinearCrossEntropyLoss"):
    CASES += [
        layer(
            "LinearCrossEntropyLoss",
            4,
            5,
            bias=True,
            label_smoothing=0.1,
            ignore_index=1,
            on=(normal(6, 4), labels(5, 6)),
        ),
        layer("LinearCrossEntropyLoss", 4, 5, out_features=(2,), reduction="none", on=(normal(3, 4), unit(3, 5, 2))),
    ]
