"""Time each layer and loss, forward and backward, beside its twin: at three sizes, and images in both layouts."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_backprop as tb
from benchmarks.timing import interleaved, parser_for, print_header, print_row
from torch_backprop.inspection.isolation import tensors_in


class Size(NamedTuple):
    batch: int
    channels: int
    side: int


SIZES = {"small": Size(4, 16, 12), "medium": Size(24, 48, 28), "large": Size(40, 96, 52)}
Entry = tuple[str, tuple[Any, ...], dict[str, Any], tuple[Tensor, ...]]


def entries(size: Size) -> Iterator[tuple[str, Callable[[], Entry]]]:
    """Each layer's label, and a function that gives its class name, its arguments and its inputs."""
    n, c, side = size
    rows, width = n * side, c * 8

    def x(*shape: int) -> Tensor:
        return torch.randn(shape, requires_grad=True)

    def image() -> tuple[Tensor]:
        return (x(n, c, side, side),)

    def volume() -> tuple[Tensor]:
        return (x(n // 4, c, side // 4, side, side),)

    def line() -> tuple[Tensor]:
        return (x(n, c, side * side),)

    def table() -> Tensor:
        return x(rows * 4, width)

    def signs(*shape: int) -> Tensor:
        return torch.randn(shape).sign()

    def entry(name: str, inputs: Callable[[], tuple[Tensor, ...]], *args: Any, note: str = "", **options: Any) -> Any:
        return f"{name} {note}".strip(), lambda: (name, args, options, inputs())

    for name in [
        "ReLU",
        "LeakyReLU",
        "PReLU",
        "RReLU",
        "ReLU6",
        "ELU",
        "CELU",
        "SELU",
        "GELU",
        "SiLU",
        "Mish",
        "Hardtanh",
        "Hardsigmoid",
        "Hardswish",
        "Softsign",
        "LogSigmoid",
        "Hardshrink",
        "Softshrink",
        "Tanhshrink",
        "Sigmoid",
        "Tanh",
        "Softplus",
        "Dropout",
        "Dropout2d",
    ]:
        yield entry(name, image)
    yield entry("GELU", image, "tanh", note="tanh")
    yield entry("Threshold", image, 0.1, 0.5)
    yield entry("GLU", image, 1)
    for name in ("Softmax", "LogSoftmax", "Softmin"):
        yield entry(name, lambda: (table(),), -1)
    yield entry("Softmax", image, 1, note="channels")
    yield entry("BatchNorm1d", lambda: (table(),), width)
    yield entry("BatchNorm2d", image, c)
    yield entry("InstanceNorm2d", image, c, affine=True)
    yield entry("GroupNorm", image, 8, c)
    yield entry("LayerNorm", lambda: (table(),), width)
    yield entry("RMSNorm", lambda: (table(),), width)
    yield entry("LocalResponseNorm", image, 5)
    yield entry("Linear", lambda: (x(rows, width),), width, width)
    yield entry("Bilinear", lambda: (x(rows, c), x(rows, c)), c, c, c)
    yield entry("Conv1d", line, c, c, 3, padding=1)
    yield entry("Conv2d", image, c, c, 3, padding=1, note="3x3")
    yield entry("Conv2d", image, c, c, 1, note="1x1")
    yield entry("Conv2d", image, c, c, 3, 2, 1, note="strided")
    yield entry("Conv2d", image, c, c // 2, 5, padding=2, note="5x5")
    yield entry("Conv2d", image, c, c, 3, padding=1, groups=c, note="depthwise")
    yield entry("Conv2d", image, c, c, 3, padding=1, groups=4, note="grouped")
    yield entry("Conv3d", volume, c, c // 4, 3, padding=1)
    yield entry("ConvTranspose2d", image, c, c // 4, 4, 2, 1)
    yield entry("MaxPool1d", line, 2)
    yield entry("MaxPool2d", image, 3, 2, 1)
    yield entry("MaxPool3d", volume, 2)
    yield entry("AvgPool2d", image, 2)
    yield entry("AdaptiveAvgPool2d", image, 5)
    yield entry("AdaptiveAvgPool2d", image, 1, note="global")
    yield entry("AdaptiveMaxPool2d", image, 5)
    for name in ("ZeroPad2d", "ReflectionPad2d", "ReplicationPad2d", "CircularPad2d"):
        yield entry(name, image, 2)
    for mode in ("nearest", "bilinear"):
        yield entry("Upsample", image, scale_factor=1.5, mode=mode, note=mode)
    yield entry("PixelShuffle", image, 2)
    yield entry("Embedding", lambda: (torch.randint(5000, (rows * 4,)),), 5000, width)
    yield entry("EmbeddingBag", lambda: (torch.randint(5000, (rows, 8)),), 5000, width)
    yield entry("MultiheadAttention", lambda: (x(side * 4, n // 4, c * 4),) * 3, c * 4, 4)
    yield entry("TransformerEncoderLayer", lambda: (x(side * 4, n // 4, c * 4),), c * 4, 4, c * 8)
    for name in ("RNN", "LSTM", "GRU"):
        yield entry(name, lambda: (x(side, n, c * 2),), c * 2, c * 4)
    yield entry("LSTMCell", lambda: (x(n * 8, width),), width, width)
    for name in (
        "MSELoss",
        "L1Loss",
        "SmoothL1Loss",
        "HuberLoss",
        "BCEWithLogitsLoss",
        "PoissonNLLLoss",
        "MultiLabelSoftMarginLoss",
    ):
        yield entry(name, lambda: (table(), torch.rand(rows * 4, width)))
    yield entry("BCELoss", lambda: (torch.rand(rows * 4, width, requires_grad=True), torch.rand(rows * 4, width)))
    yield entry("KLDivLoss", lambda: (table(), torch.rand(rows * 4, width)), reduction="batchmean")
    yield entry("GaussianNLLLoss", lambda: (table(), table().detach(), torch.rand(rows * 4, width, requires_grad=True)))
    for name in ("CrossEntropyLoss", "NLLLoss", "MultiMarginLoss"):
        yield entry(name, lambda: (table(), torch.randint(width, (rows * 4,))))
    yield entry("MultiLabelMarginLoss", lambda: (x(rows, c), torch.randint(-1, c, (rows, c))))
    for name in ("SoftMarginLoss", "HingeEmbeddingLoss"):
        yield entry(name, lambda: (table(), signs(rows * 4, width)))
    yield entry("MarginRankingLoss", lambda: (table(), table(), signs(rows * 4, width)))
    yield entry("CosineEmbeddingLoss", lambda: (table(), table(), signs(rows * 4)))
    yield entry("TripletMarginLoss", lambda: (table(), table(), table()))


def step(layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Callable[[], object]:
    sources = [each for each in dict.fromkeys((*inputs, *layer.parameters())) if each.requires_grad]
    dy = torch.randn_like(next(tensors_in(layer(*inputs))))
    return lambda: torch.autograd.grad(next(tensors_in(layer(*inputs))), sources, dy)


def ratio(entry: Entry, form: torch.memory_format, seconds: float) -> float:
    name, args, options, inputs = entry
    if form != torch.contiguous_format:
        inputs = tuple(each.detach().to(memory_format=form).requires_grad_(each.requires_grad) for each in inputs)
    steps = {
        library: step(getattr(library, name)(*args, **options).to(inputs[0].device), inputs)
        for library in (torch.nn, tb.nn)
    }
    for each in steps.values():
        each()
    times = interleaved(steps, seconds, least=5)
    return times[torch.nn] / times[tb.nn]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("layers", nargs="*", help="parts of names (default: every layer)")
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
    parser.add_argument("--seconds", type=float, default=0.2, help="spent timing each cell")
    options = parser.parse_args()

    print_header(options.device, "Speed over the twin's (NCHW, channels-last)", *options.sizes)
    ratios: dict[str, list[float]] = {size: [] for size in options.sizes}
    for row in zip(*(entries(SIZES[size]) for size in options.sizes), strict=True):
        if options.layers and not any(part in row[0][0] for part in options.layers):
            continue
        cells = []
        for size, (_, make) in zip(options.sizes, row, strict=True):
            with torch.device(options.device):
                entry = make()
            forms = (torch.contiguous_format, torch.channels_last)[: 1 + (entry[3][0].dim() == 4)]
            found = [ratio(entry, form, options.seconds) for form in forms]
            ratios[size] += found
            cells.append(", ".join(f"{each:.2f}" for each in found))
        print_row([row[0][0], *cells])
    print_row(["Geometric mean", *(f"{geometric_mean(each):.2f}" for each in ratios.values())])
    print_row(["Under 0.9", *(f"{sum(value < 0.9 for value in each)} of {len(each)}" for each in ratios.values())])


if __name__ == "__main__":
    main()
