"""Draw which pixels made an unmodified ResNet-18 choose its class: python examples/saliency.py [IMAGE]"""

import argparse
import contextlib

import torch
from matplotlib.cbook import get_sample_data
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torchvision.models import ResNet18_Weights, resnet18

import torch_backprop as tb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", default=get_sample_data("grace_hopper.jpg", asfileobj=False))
parser.add_argument("--weights", metavar="FILE", help="an ImageNet state_dict (default: download torchvision's)")
parser.add_argument("--out", default="saliency.png")
options = parser.parse_args()

imagenet = ResNet18_Weights.DEFAULT
model = resnet18().eval().requires_grad_(False)
model.load_state_dict(torch.load(options.weights, "cpu") if options.weights else imagenet.get_state_dict())
x = imagenet.transforms()(ImageOps.exif_transpose(Image.open(options.image)).convert("RGB"))[None].requires_grad_()
label = model(x).argmax().item()


def backward_with(rule: tb.rules.Rule | None) -> torch.Tensor:
    with tb.use_rule(model, rule) if rule else contextlib.nullcontext():
        return torch.autograd.grad(model(x)[0, label], x)[0][0]


maps = {
    "gradient": backward_with(None).abs().sum(0),
    "deconvnet": backward_with(tb.rules.Deconvnet()).abs().sum(0),
    "guided backpropagation": backward_with(tb.rules.GuidedBackpropagation()).abs().sum(0),
    "epsilon-LRP": (x[0].detach() * backward_with(tb.rules.EpsilonLRP(0.25))).sum(0),  # red for, and blue against
}

figure = Figure(figsize=(11, 2.5), layout="constrained")
first, *others = figure.subplots(1, 5, subplot_kw={"xticks": [], "yticks": []})
first.imshow(((x - x.min()) / (x.max() - x.min()))[0].detach().permute(1, 2, 0))
first.set_title(imagenet.meta["categories"][label])
for axes, (name, values) in zip(others, maps.items(), strict=True):
    limit = values.abs().quantile(0.995)
    axes.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.set_title(name)
figure.savefig(options.out, dpi=90)
print(f"The maps are in {options.out}")
