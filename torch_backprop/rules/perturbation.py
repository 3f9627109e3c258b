"""Estimating the gradient from forward passes alone: add noise, and see how the loss answers."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_backprop.core import devices, private

Loss = Callable[[], Tensor]


class Estimator:
    """`estimator(model, loss)` returns `loss().mean()`, and adds an estimate of its gradient to each `.grad`.

    Each of the `samples` is two passes, with noise of size `sigma` added and subtracted. All passes see the same
    dropout masks, and running statistics move once.
    """

    def __init__(self, sigma: float = 1e-3, samples: int = 1, seed: int = 0) -> None:
        if not (sigma > 0 and isinstance(samples, int) and samples > 0):
            raise ValueError(f"sigma and samples must be positive, not {sigma} and {samples}")
        self.sigma, self.samples, self.generator = sigma, samples, torch.Generator().manual_seed(seed)

    def __call__(self, model: nn.Module, loss: Loss) -> Tensor:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Tensor]:
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.generator.set_state(state["generator"].cpu())

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator, device="cpu").to(like, non_blocking=True)


def _without_trace(model: nn.Module, loss: Loss) -> Tensor:
    """The losses, from a pass that leaves the buffers and the random generators as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.no_grad(), devices.forked_generators([each.device for each in model.parameters()]):
            losses = loss()
            return losses.double() if devices.has_float64(losses.device) else losses.float()
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)


class WeightPerturbation(Estimator):
    """Moves every weight at once, by noise n. The estimate is n (L+ - L-) / 2 sigma."""

    @torch.no_grad()
    def __call__(self, model: nn.Module, loss: Loss) -> Tensor:
        parameters = [each for each in model.parameters() if each.requires_grad]
        originals, totals = [each.clone() for each in parameters], [torch.zeros_like(each) for each in parameters]
        try:
            for _ in range(self.samples):
                noise, sides = [self._noise(each) for each in parameters], []
                for sign in (1, -1):
                    for parameter, original, each in zip(parameters, originals, noise, strict=True):
                        torch.add(original, each, alpha=sign * self.sigma, out=parameter)
                    sides.append(_without_trace(model, loss).mean())
                slope = (sides[0] - sides[1]) / (2 * self.sigma * self.samples)
                for total, each in zip(totals, noise, strict=True):
                    total.add_(each * slope)
        finally:
            for parameter, original in zip(parameters, originals, strict=True):
                parameter.copy_(original)
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.grad = total if parameter.grad is None else parameter.grad + total
        return loss().mean()


class NodePerturbation(Estimator):
    """Moves the outputs of every layer with weights. That estimates its dy, and its own formula does the rest.

    If `loss` gives one loss for each sample, each sample's noise is credited with its own, which is far less noisy.
    """

    def __call__(self, model: nn.Module, loss: Loss) -> Tensor:
        names = {
            layer: name
            for name, layer in model.named_modules()
            if any(each.requires_grad for each in layer.parameters(recurse=False))
        }
        if bad := [name or "the model" for layer, name in names.items() if list(layer.children())]:
            raise ValueError(
                f"node perturbation needs weights in layers of their own, and {bad[0]} has both weights and layers"
            )
        # Statistics over the batch let one sample's noise move another's loss.
        mixes = any(
            isinstance(each, private.BATCH_NORM) and (each.training or each.running_mean is None)
            for each in model.modules()
        )
        dys: dict[int, Any] = defaultdict(float)
        for _ in range(self.samples):
            noise: list[Tensor] = []
            sides = []
            for sign in (1, -1):
                with _outputs_changed(names, functools.partial(self._perturbed, noise, sign)):
                    sides.append(_without_trace(model, loss))
            slopes = (sides[0] - sides[1]) / (2 * self.sigma * self.samples * sides[0].numel())
            for call, each in enumerate(noise):
                by_sample = slopes.dim() == 1 and each.dim() > 1 and len(each) == len(slopes) and not mixes
                dys[call] = dys[call] + each * (
                    slopes.view(-1, *[1] * (each.dim() - 1)) if by_sample else slopes.sum()
                ).to(each.dtype)

        outputs: list[Tensor] = []

        def cut(_: int, y: Tensor) -> Tensor:
            outputs.append(y)
            return y.detach().clone()

        with _outputs_changed(names, cut, detach_inputs=True), torch.enable_grad():
            value = loss().detach().mean()
        torch.autograd.backward(outputs, [dys[call] for call in range(len(outputs))])  # each graph is one layer
        return value

    def _perturbed(self, noise: list[Tensor], sign: int, call: int, y: Tensor) -> Tensor:
        if call == len(noise):
            noise.append(self._noise(y))
        return y.add(noise[call], alpha=sign * self.sigma)


@contextlib.contextmanager
def _outputs_changed(
    layers: Any, change: Callable[[int, Tensor], Tensor], detach_inputs: bool = False
) -> Iterator[None]:
    """`change` gets each floating-point output of these layers, and its number."""
    count = 0

    def counted(y: Tensor) -> Tensor:
        nonlocal count
        count += y.is_floating_point()
        return change(count - 1, y) if y.is_floating_point() else y

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, y: private.map_tensors(counted, y)))
            if detach_inputs:
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, args: private.map_tensors(Tensor.detach, args))
                )
        yield
