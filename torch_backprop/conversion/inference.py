"""What is routed without gradients. There is then no backward pass to give, and the mode costs time on every call."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_backprop.core import paths, private, routing
from torch_backprop.core.twins import TWINS
from torch_backprop.nn import functional as ours

LARGE = 1 << 16  # elements of a layer's input

# Where a kernel beats PyTorch's forward pass on large contiguous inputs. Winograd's does in any layout.
FASTER = (nn.Conv2d, nn.Linear, nn.ConvTranspose2d, nn.MaxPool2d, nn.AvgPool2d, nn.Upsample)

# A pass without gradients may be repeated with them, from the same seed, and must then draw the same masks.
_RANDOM: frozenset[Any] = frozenset(
    (
        *(ours.dropout, ours.dropout1d, ours.dropout2d, ours.dropout3d, ours.rrelu),
        *(ours.scaled_dot_product_attention, ours.multi_head_attention_forward),
        *(TWINS[stock] for stock in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)),
    )
)


def narrowed(scope: routing.Scope, module: nn.Module, args: Any) -> routing.Scope:
    """The part of the scope that is worth routing."""
    is_rerun_later = private.inside_function_forward() and not torch.is_inference_mode_enabled()  # as by a checkpoint
    if is_rerun_later or paths.kernel_policy() != "auto" or (args and _kernel_wins(module, args[0])):
        return scope
    return scope._replace(only=_RANDOM) if module.training and scope.on else routing.NOTHING


def _kernel_wins(module: nn.Module, x: Any) -> bool:
    if not (type(x) is Tensor and x.is_cpu and x.numel() >= LARGE):
        return False
    if isinstance(module, nn.Conv2d):
        return module.stride == module.dilation == (1, 1) and module.groups == 1 and min(module.kernel_size) > 1
    return isinstance(module, FASTER) and x.layout is torch.strided and x.is_contiguous()
