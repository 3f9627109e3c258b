"""Time and measure per-sample gradients and their norms, beside torch.func and Opacus. It needs `opacus`."""

import argparse
import copy
import json
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn

import torch_backprop as tb
from benchmarks.gauge import MIB, Gauge, from_a_child
from benchmarks.timing import interleaved, parser_for, print_header, print_row
from benchmarks.workloads import WORKLOADS, placed


def norms_of(gradients: list[Tensor]) -> Tensor:
    return torch.stack([each.flatten(1).norm(dim=1) for each in gradients]).norm(dim=0)


def contenders(model: nn.Module, x: Tensor, targets: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Each gives the samples' norms, with dropout off."""
    model, converted = model.eval(), tb.convert(copy.deepcopy(model))
    weights = {name: each.detach() for name, each in model.named_parameters()}

    def loss(weights: dict[str, Tensor], x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, x[None]), target[None])

    def through_opacus(wrapper: type[GradSampleModule], norms: Callable[[nn.Module], Tensor]) -> Callable[[], Tensor]:
        inner = copy.deepcopy(model).train()  # its hooks run only in train mode
        inner.training = False  # which is where this model's dropout looks
        wrapped = wrapper(inner, loss_reduction="sum")

        def run() -> Tensor:
            F.cross_entropy(wrapped(x), targets, reduction="sum").backward()
            found = norms(wrapped)
            wrapped.zero_grad(set_to_none=True)
            return found

        return run

    batched = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    return {
        "vmap(grad)": lambda: norms_of(list(batched(weights, x, targets).values())),
        "Opacus": through_opacus(GradSampleModule, lambda m: norms_of([each.grad_sample for each in m.parameters()])),
        "Opacus, ghost clipping": through_opacus(GradSampleModuleFastGradientClipping, lambda m: m.get_norm_sample()),
        "per_sample_gradients": lambda: norms_of(
            list(tb.per_sample_gradients(converted, F.cross_entropy, x, targets).values())
        ),
        "per_sample_norms, stock model": lambda: tb.per_sample_norms(model, F.cross_entropy, x, targets),
        "per_sample_norms": lambda: tb.per_sample_norms(converted, F.cross_entropy, x, targets),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Full backward hook")
    torch.manual_seed(0)
    runs = contenders(*placed(WORKLOADS["mnist_cnn"](), options.device))

    if options.child:
        runs[options.child]()
        gauge = Gauge(options.device)
        runs[options.child]()
        print(json.dumps(gauge.peak()))
        return
    norms = {name: run() for name, run in runs.items()}
    times = interleaved(runs, options.seconds)
    peaks = {name: from_a_child(__spec__.name, "--device", options.device, "--child", name) for name in runs}
    print_header(options.device, "Norms by", "Time, ms (of vmap)", "Peak, MiB (of vmap)", "Difference from vmap")
    want, seconds, peak = (each["vmap(grad)"] for each in (norms, times, peaks))
    for name in runs:
        cells = (
            f"{times[name] * 1e3:.0f} ({times[name] / seconds:.2f})",
            f"{peaks[name] / MIB:.0f} ({peaks[name] / peak:.2f})",
        )
        print_row([name, *cells, f"{(norms[name] - want).norm() / want.norm():.0e}"])


if __name__ == "__main__":
    main()
