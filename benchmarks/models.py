"""Time whole models that the kernels were not tuned to, beside the better of eager and channels-last PyTorch."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

import torch
import torchvision
from torch import nn

from benchmarks.contenders import prepare
from benchmarks.timing import interleaved, parser_for, print_header, print_row
from benchmarks.workloads import Tagger, Workload, placed


class Trial(NamedTuple):
    build: Callable[[], Workload]
    mode: str = "train"  # or "eval" (gradients through frozen statistics), "no_grad", "bfloat16"


def vision(name: str, batch: int, side: int, **options: object) -> Callable[[], Workload]:
    return lambda: (torchvision.models.get_model(name, num_classes=10, **options), *images(batch, 3, side))


def images(batch: int, channels: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(batch, channels, side, side), torch.randint(10, (batch,))


def lenet() -> Workload:
    features = [
        nn.Conv2d(1, 6, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    head = [nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*features, *head), *images(16, 1, 28)


def five_by_five() -> Workload:
    stages = [(3, 40), (40, 72), (72, 100)]
    layers = [
        m for i, o in stages for m in (nn.Conv2d(i, o, 5, padding=2), nn.GroupNorm(4, o), nn.SiLU(), nn.AvgPool2d(2))
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2500, 10)), *images(24, 3, 45)


def segmenter() -> Workload:
    def block(i: int, o: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(i, o, 3, stride, 1), nn.InstanceNorm2d(o, affine=True), nn.LeakyReLU(0.2)]

    down = [*block(3, 32), *block(32, 64, 2), *block(64, 64), *block(64, 96, 2)]
    up = [nn.ConvTranspose2d(96, 48, 4, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear"), *block(48, 24)]
    return (
        nn.Sequential(*down, *up, nn.Conv2d(24, 10, 1)),
        torch.randn(1, 3, 384, 384),
        torch.randint(10, (1, 384, 384)),
    )


def long_sequence() -> Workload:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(500, 128), nn.TransformerEncoder(layer, 2), nn.Flatten(0, 1), nn.Linear(128, 500)
    )
    return model, torch.randint(500, (1, 2048)), torch.randint(500, (2048,))


def gru() -> Workload:
    model = Tagger()
    model.lstm = nn.GRU(128, 128, 2, batch_first=True, bidirectional=True)
    return model, torch.randint(256, (12, 300)), torch.randint(256, (12 * 300,))


def generator() -> Workload:
    def block(i: int, o: int) -> list[nn.Module]:
        return [nn.ConvTranspose2d(i, o, 4, 2, 1, bias=False), nn.BatchNorm2d(o), nn.ReLU(True)]

    model = nn.Sequential(*block(256, 128), *block(128, 64), *block(64, 32), nn.Conv2d(32, 3, 3, padding=1))
    return model, torch.randn(32, 256, 8, 8), torch.randint(3, (32, 64, 64))


def audio() -> Workload:
    stages = [(1, 64, 11, 4), (64, 128, 5, 2), (128, 128, 3, 1), (128, 256, 3, 2)]
    layers = [m for stage in stages for m in (nn.Conv1d(*stage), nn.BatchNorm1d(stage[1]), nn.GELU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(256, 10))
    return model, torch.randn(16, 1, 16000), torch.randint(10, (16,))


def volumes() -> Workload:
    def block(i: int, o: int) -> list[nn.Module]:
        return [nn.Conv3d(i, o, 3, padding=1), nn.InstanceNorm3d(o), nn.ReLU(), nn.MaxPool3d(2)]

    model = nn.Sequential(*block(1, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(4096, 10))
    return model, torch.randn(4, 1, 32, 32, 32), torch.randint(10, (4,))


def dilated() -> Workload:
    layers = [m for gap in (1, 2, 4) for m in (nn.Conv2d(64, 64, 3, 1, gap, gap), nn.BatchNorm2d(64), nn.ReLU())]
    model = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *layers, nn.Conv2d(64, 10, 1))
    return model, torch.randn(4, 3, 96, 96), torch.randint(10, (4, 96, 96))


def in_channels_last() -> Workload:
    model, x, targets = vision("resnet50", 8, 160)()
    return model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last), targets


MODELS = {
    "lenet": Trial(lenet),
    "resnet50": Trial(vision("resnet50", 8, 128)),
    "resnet50, 224x224": Trial(vision("resnet50", 16, 224)),
    "resnet50, channels-last": Trial(in_channels_last),
    "resnet34, batch 1": Trial(vision("resnet34", 1, 224)),
    "resnet18, odd size": Trial(vision("resnet18", 13, 101)),
    "resnet18, eval": Trial(vision("resnet18", 16, 128), "eval"),
    "resnet18, no_grad": Trial(vision("resnet18", 16, 128), "no_grad"),
    "resnet18, bfloat16": Trial(vision("resnet18", 16, 128), "bfloat16"),
    "mobilenet_v2": Trial(vision("mobilenet_v2", 16, 128)),
    "mobilenet_v3_large": Trial(vision("mobilenet_v3_large", 16, 160)),
    "efficientnet_b0": Trial(vision("efficientnet_b0", 16, 128)),
    "densenet121": Trial(vision("densenet121", 8, 96)),
    "regnet_y_400mf": Trial(vision("regnet_y_400mf", 16, 160)),
    "resnext50_32x4d": Trial(vision("resnext50_32x4d", 8, 128)),
    "shufflenet_v2_x1_0": Trial(vision("shufflenet_v2_x1_0", 16, 160)),
    "squeezenet1_1": Trial(vision("squeezenet1_1", 16, 160)),
    "googlenet": Trial(vision("googlenet", 8, 160, aux_logits=False, init_weights=False)),
    "alexnet": Trial(vision("alexnet", 16, 224)),
    "vgg11": Trial(vision("vgg11", 4, 160)),
    "swin_t": Trial(vision("swin_t", 4, 224)),
    "convnext_tiny": Trial(vision("convnext_tiny", 8, 96)),
    "vit_b_32": Trial(vision("vit_b_32", 8, 160, image_size=160)),
    "5x5, GroupNorm": Trial(five_by_five),
    "dilated": Trial(dilated),
    "transposed": Trial(generator),
    "Conv1d, 16,000 samples": Trial(audio),
    "Conv3d": Trial(volumes),
    "segmenter, 384x384": Trial(segmenter),
    "transformer, 2048 tokens": Trial(long_sequence),
    "bidirectional GRU": Trial(gru),
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=4, help="spent timing each model")
    options = parser.parse_args()

    print_header(options.device, "Model", "Eager, ms", "Ours, ms", "Over eager", "Over the best")
    ratios = []
    for name in options.models:
        torch.manual_seed(0)
        built, mode = placed(MODELS[name].build(), options.device), MODELS[name].mode
        steps = {each: step for each in ("eager", "channels-last", "ours") if (step := prepare(each, *built, mode))}
        times = interleaved(steps, options.seconds, least=5)
        ours = times.pop("ours")
        ratios.append((times["eager"] / ours, min(times.values()) / ours))
        print_row(
            [name, f"{times['eager'] * 1e3:.1f}", f"{ours * 1e3:.1f}", *(f"{ratio:.2f}x" for ratio in ratios[-1])]
        )
    print_row(["Geometric mean", "", "", *(f"{geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))])


if __name__ == "__main__":
    main()
