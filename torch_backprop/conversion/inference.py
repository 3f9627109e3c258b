"""What is routed without gradients. There is then no backward pass to give, and the mode costs time on every call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_backprop.core import paths, private
from torch_backprop.core.state import NOTHING, Scope

LARGE = 1 << 16  # elements of a layer's input

# Where a kernel beats PyTorch's forward pass on large contiguous inputs. Winograd's does in any layout.
FASTER = (nn.Conv2d, nn.Linear, nn.ConvTranspose2d, nn.MaxPool2d, nn.AvgPool2d, nn.Upsample)

_RANDOM = frozenset(
    (
        *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.rrelu, F.multi_head_attention_forward),
        *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    )
)


def _may_draw(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """In train mode a pass may be repeated with gradients, from the same seed, and must then draw the same masks."""
    if function is F.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return function in _RANDOM


ONLY_RANDOM = Scope(only=_may_draw)


def narrowed(scope: Scope, module: nn.Module, args: Any) -> Scope:
    """The part of the scope that is worth routing."""
    is_rerun_later = private.inside_function_forward() and not torch.is_inference_mode_enabled()  # as by a checkpoint
    if is_rerun_later or paths.kernel_policy() not in ("auto", "aten") or (args and _kernel_wins(module, args[0])):
        return scope
    return scope._replace(only=_may_draw) if module.training and scope.on else NOTHING


def _kernel_wins(module: nn.Module, x: Any) -> bool:
    if not (type(x) is Tensor and x.is_cpu and x.numel() >= LARGE):
        return False
    if isinstance(module, nn.Conv2d):
        return module.stride == module.dilation == (1, 1) and module.groups == 1 and min(module.kernel_size) > 1
    return isinstance(module, FASTER) and x.layout is torch.strided and x.is_contiguous()
