"""Convert models of many families, unmodified, and compare their gradients with stock PyTorch's.

GPT-2 needs the `transformers` package. Random masks differ between the two libraries, so dropout is switched off.
Deep nets amplify rounding, so the float32 error is shown beside stock's own, both against stock in float64.
"""

import copy
from collections.abc import Iterator

import torch
import torchvision
import transformers
from torch import Tensor, nn

import torch_backprop as tb
from benchmarks.timing import print_header, print_row

VISION = (
    "alexnet vgg11_bn resnet50 resnext50_32x4d densenet121 googlenet squeezenet1_1 shufflenet_v2_x0_5 mobilenet_v2 "
    "mobilenet_v3_small mnasnet0_5 efficientnet_b0 regnet_y_400mf convnext_tiny swin_t vit_b_32"
)


def models() -> Iterator[tuple[str, nn.Module, Tensor]]:
    for name in VISION.split():
        options = {"googlenet": {"aux_logits": False, "init_weights": False}, "vit_b_32": {"image_size": 64}}
        yield (
            name,
            torchvision.models.get_model(name, num_classes=10, **options.get(name, {})),
            torch.randn(4, 3, 64, 64),
        )
    config = transformers.GPT2Config(
        vocab_size=500, n_positions=64, n_embd=96, n_layer=3, n_head=4, attn_pdrop=0, bos_token_id=0, eos_token_id=0
    )
    yield "GPT-2", transformers.GPT2LMHeadModel(config), torch.randint(500, (8, 64))


def gradient(model: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
    model = copy.deepcopy(model).to(dtype)
    y = model(x.to(dtype) if x.is_floating_point() else x)
    getattr(y, "logits", y).sin().sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double()


def main() -> None:
    torch.manual_seed(0)
    print_header(
        "cpu",
        "Model",
        "Error in float64",
        "Error in float32",
        "Stock's in float32",
        "Held, of stock",
        "Rows on PyTorch's backward",
    )
    for name, stock, x in models():
        for layer in stock.modules():
            if isinstance(layer, (nn.Dropout, torchvision.ops.StochasticDepth)):
                layer.eval()
            elif isinstance(layer, nn.Linear) and not layer.weight.any():  # a zero head would make the test trivial
                layer.reset_parameters()
        ours, exact = tb.convert(copy.deepcopy(stock)), gradient(stock, x, torch.float64)
        runs = ((ours, torch.float64), (ours, torch.float32), (stock, torch.float32))
        errors = [f"{(gradient(model, x, dtype) - exact).norm() / exact.norm():.0e}" for model, dtype in runs]
        table = tb.summary(ours, x)
        others = sum(row.backward in ("PyTorch", "mixed") for row in table.rows)
        print_row([name, *errors, f"{table.held / table.stock_held:.2f}", f"{others} of {len(table.rows)}"])


if __name__ == "__main__":
    main()
