"""The ways of running a step that are compared. Each takes a stock model and returns a function for the loss."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from unittest import mock

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb

Loss = Callable[[], Tensor]


def _loss(cross_entropy: Callable[..., Tensor], output: Tensor, targets: Tensor | None) -> Tensor:
    """A model without targets has computed its own."""
    return output if targets is None else cross_entropy(output, targets)


def eager(model: nn.Module, x: Tensor, targets: Tensor | None) -> Loss:
    return lambda: _loss(F.cross_entropy, model(x), targets)


def ours(model: nn.Module, x: Tensor, targets: Tensor | None) -> Loss:
    tb.convert(model)
    return lambda: _loss(tb.nn.functional.cross_entropy, model(x), targets)


def channels_last(model: nn.Module, x: Tensor, targets: Tensor | None) -> Loss:
    if x.dim() != 4:
        raise NotImplementedError("not a model of images")
    return eager(model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last), targets)


def compiled(model: nn.Module, x: Tensor, targets: Tensor | None, budget: float = 1.0) -> Loss:
    # Compiled graphs are cached by code object, so each contender gets its own.
    def forward(x: Tensor) -> Tensor:
        return _loss(F.cross_entropy, model(x), targets)

    forward.__code__ = forward.__code__.replace(co_name=f"forward_{id(model)}")
    loss = torch.compile(forward, dynamic=False)

    def run() -> Tensor:
        with torch._functorch.config.patch(activation_memory_budget=budget):
            return loss(x)

    return run


def compiled_on_a_budget(model: nn.Module, x: Tensor, targets: Tensor | None) -> Loss:
    return compiled(model, x, targets, budget=0.5)


def liger(model: nn.Module, x: Tensor, targets: Tensor | None) -> Loss:
    """Liger-Kernel also patches the model's module, which the other contenders share."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    llama = next((each for each in model.modules() if isinstance(each, modeling_llama.LlamaForCausalLM)), None)
    if llama is None:
        raise NotImplementedError("Liger-Kernel does not know this model")
    before = dict(vars(modeling_llama))
    apply_liger_kernel_to_llama(model=llama)
    patched = {name: value for name, value in vars(modeling_llama).items() if before.get(name, value) is not value}
    vars(modeling_llama).update(before)

    def run() -> Tensor:
        with mock.patch.multiple(modeling_llama, **patched):
            return model(x)

    return run


class Checkpointed(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return checkpoint(self.inner, *args, use_reentrant=False, **kwargs)


def checkpointed(model: nn.Module, x: Tensor, targets: Tensor | None) -> Loss:
    """Around each repeated block, or else each third of a Sequential, or else the whole model."""
    blocks = ("BasicBlock", "TransformerEncoderLayer")
    places = [
        (parent, name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if type(child).__name__ in blocks
    ]
    for parent, name in places:
        setattr(parent, name, Checkpointed(getattr(parent, name)))
    if not places and isinstance(model, nn.Sequential):
        third = len(model) // 3
        model = nn.Sequential(
            *(Checkpointed(part) for part in (model[:third], model[third : 2 * third], model[2 * third :]))
        )
    elif not places:
        model = Checkpointed(model)
    return eager(model, x, targets)


CONTENDERS = {
    "eager": eager,
    "channels-last": channels_last,
    "compile": compiled,
    "compile, budget 0.5": compiled_on_a_budget,
    "checkpoint": checkpointed,
    "liger": liger,
    "ours": ours,
}


class Step:
    """One contender's own copy of a workload. `mode` is "train", "eval", "no_grad" or "bfloat16"."""

    def __init__(self, contender: str, model: nn.Module, x: Tensor, targets: Tensor | None, mode: str) -> None:
        self.model, self.mode = copy.deepcopy(model).train(mode not in ("eval", "no_grad")), mode
        self.autocast = lambda: torch.autocast(x.device.type, torch.bfloat16)
        self.loss = CONTENDERS[contender](self.model, x, targets)

    def forward(self) -> Tensor:
        with {"no_grad": torch.no_grad, "bfloat16": self.autocast}.get(self.mode, contextlib.nullcontext)():
            return self.loss()

    def __call__(self) -> None:
        self.model.zero_grad()
        if (loss := self.forward()).requires_grad:
            loss.backward()


def prepare(contender: str, model: nn.Module, x: Tensor, targets: Tensor | None, mode: str = "train") -> Step | None:
    """A warmed-up step, or None where this way of running the model does not work in stock PyTorch."""
    try:
        step = Step(contender, model, x, targets, mode)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("default", ".*runs as written")
            step()
    except RuntimeError as error:
        is_unknown = contender == "liger" and isinstance(error, NotImplementedError)
        if not (is_unknown or contender == "channels-last"):  # `.view` needs the usual layout
            raise
        return None
    step()
    return step
