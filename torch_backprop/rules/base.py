"""`Rule`, which a new rule subclasses, and the `Call` that it is shown."""

import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_backprop.core import Context, Function
from torch_backprop.core.function import run_forward
from torch_backprop.core.variants import as_tuple
from torch_backprop.rules.families import Kinds


class Rule:
    """Another backward pass. Set `layers` and override `backward`, or for any kind of module override `around`."""

    layers: Kinds = ()
    """The kinds of layer that `backward` is for. It also runs for their functional forms, such as `F.relu`."""

    keeps_inputs: bool = True
    """False saves memory, if `backward` reads none of the call's inputs but the weight."""

    needs_error: bool = False
    """`backward` reads `call.error`."""

    needs_where: bool = False
    """It makes no sense on every layer."""

    seed: int = 0
    """With each layer's name, this seeds the rule's state."""

    def default_layers(self) -> Kinds:
        """Those that it applies to unless `where` names a type."""
        return self.layers

    def prepare(self, layer: "Layer") -> None:
        """Called once for each module of a kind in `layers`, as the rule is applied."""

    def backward(self, call: "Call", dy: Tensor) -> Tensor | None:
        """The gradient of the call's input. This runs only if one is wanted."""
        return call.input_gradient(dy)

    def parameter_gradients(self, call: "Call", dy: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of the call's other arguments: for Linear and convolution, the weight and the bias."""
        return call.parameter_gradients(dy)

    def around(self, layer: "Layer", forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs in place of the forward of each module that `where` picks."""
        return forward(*args, **kwargs)


class Layer:
    """A module that a rule applies to, and the rule's state there."""

    name: str
    state_names: list[str]
    _seed: int

    def __init__(self, name: str, module: nn.Module, seed: int) -> None:
        self.__setstate__({"name": name, "module": module, "_seed": seed, "state_names": []})

    @property
    def module(self) -> Any:
        return self._module()

    def of(self, module: nn.Module) -> "Layer":
        """This layer, or its like for a shallow copy or a DataParallel replica of its module."""
        if module is self.module:
            return self
        like = object.__new__(Layer)
        like.__setstate__({**self.__getstate__(), "module": module})
        return like

    def __getstate__(self) -> dict[str, Any]:
        return {**{name: value for name, value in vars(self).items() if name != "_module"}, "module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        module = vars(self).pop("module")
        self._module = type(None) if module is None else weakref.ref(module)  # the module holds this object

    def state(self, name: str, make: Callable[[torch.Generator], Tensor], like: Tensor) -> Tensor:
        """A buffer, drawn on the CPU at first use. It follows `.to()`, and is not in the model's `state_dict`."""
        if name not in self.state_names or not hasattr(self.module, name):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {self.name} {name}".encode()))
            with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
                self.set_state(name, make(generator).to(like.device, torch.promote_types(like.dtype, torch.float32)))
        return getattr(self.module, name)

    def set_state(self, name: str, value: Tensor) -> None:
        if name not in self.state_names:
            if hasattr(self.module, name):
                raise ValueError(f"{self.name or 'the model'} already has a {name!r}: is the rule applied twice?")
            self.state_names.append(name)
        self.module.register_buffer(name, value, persistent=False)


@dataclass
class Call:
    """One call of one op, as `backward` sees it."""

    layer: Layer
    op: type[Function]
    number: int  # among this rule's calls in one forward of the layer
    args: list[Any]
    ctx: Context
    error: Any  # the gradient of the model's output
    x_shape: torch.Size
    identity: int  # the same in every backward pass through this call

    @property
    def x(self) -> Tensor:
        return self._tensor(0)

    @property
    def weight(self) -> Tensor:
        return self._tensor(1)

    def _tensor(self, slot: int) -> Tensor:
        if slot >= len(self.args) or not isinstance(self.args[slot], Tensor):
            raise RuntimeError(f"this call of {self.op.__name__} has no such tensor, or the rule does not keep inputs")
        return self.args[slot]

    def output(self) -> Tensor:
        """Computed again, because a later layer may have overwritten it."""
        return run_forward(self.op.forward, (self.x, *self.args[1:]))[0]

    def state(self, name: str, make: Callable[[torch.Generator], Tensor], like: Tensor) -> Tensor:
        """As `Layer.state`, in the dtype of `like`. A module's later calls get "name_1" and so on."""
        return self.layer.state(f"{name}_{self.number}" if self.number else name, make, like).to(like.dtype)

    def input_gradient(self, dy: Tensor, weight: Tensor | None = None) -> Tensor:
        """By the op's own backward. A `weight` stands in for the one that forward used."""
        saved = self.ctx.saved_tensors
        if weight is not None:
            if weight.shape != self.weight.shape:
                raise ValueError(
                    f"a weight of shape {tuple(weight.shape)} cannot stand in for {tuple(self.weight.shape)}"
                )
            saved = tuple(weight.to(each.dtype) if each is self.weight else each for each in saved)
        return self._backward(dy, saved, (True, *[False] * (len(self.args) - 1)))[0]

    def parameter_gradients(self, dy: Tensor) -> tuple[Tensor | None, ...]:
        """By the op's own backward: one for each of the other arguments, or None."""
        return self._backward(dy, self.ctx.saved_tensors, (False, *self.ctx.needs_input_grad[1:]))[1:]

    def _backward(self, dy: Tensor, saved: tuple[Any, ...], needs: tuple[bool, ...]) -> tuple[Any, ...]:
        return as_tuple(self.op.backward(self.ctx.holding(saved, needs), dy))
