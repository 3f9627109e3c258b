"""The five norms. A replay runs the op again, without the running averages."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torch_backprop.core.function import Kept
from torch_backprop.kernels.aten.fused.graphs import Call, through_graph
from torch_backprop.kernels.stand_ins import stands_in
from torch_backprop.layers import normalization as norms
from torch_backprop.layers.normalization import NormFunction, Scheme
from torch_backprop.memory.snapshots import constant

_STOCK: dict[type[NormFunction], Callable[..., Tensor]] = {
    norms.BatchNormFunction: lambda x, weight, bias, scheme, running, momentum: F.batch_norm(
        x, running[0], running[1], weight, bias, scheme.own_statistics, momentum, scheme.eps
    ),
    norms.InstanceNormFunction: lambda x, weight, bias, scheme, running, momentum: F.instance_norm(
        x, running[0], running[1], weight, bias, scheme.own_statistics, momentum, scheme.eps
    ),
    norms.GroupNormFunction: lambda x, weight, bias, scheme, *_: F.group_norm(
        x, x.shape[1] // scheme.channels, weight, bias, scheme.eps
    ),
    norms.LayerNormFunction: lambda x, weight, bias, scheme, *_: F.layer_norm(
        x, x.shape[scheme.dims[0] :], weight, bias, scheme.eps
    ),
    norms.RMSNormFunction: lambda x, weight, bias, scheme, *_: F.rms_norm(
        x, x.shape[scheme.dims[0] :], weight, scheme.eps
    ),
}
OPS = tuple(_STOCK)


def normalize(
    own: Any, x: Tensor, weight: Any, bias: Any, op: type[NormFunction], scheme: Scheme, running: Any, momentum: float
) -> Tensor:
    if not scheme.own_statistics:  # copies, because a later training step moves the buffers
        running = tuple(constant(each.clone()) for each in running)
    elif running[0] is not None:  # with versions of their own, since the backward op saves them and never reads them
        running = tuple(each.data for each in running)
    again = (None, None) if scheme.own_statistics else running

    def stock(running: Any, x: Tensor, weight: Any, bias: Any) -> Tensor:
        return _STOCK[op](x, weight, bias, scheme, running, momentum)

    def formula(x: Tensor, weight: Any, bias: Any) -> Tensor:
        return own(x, weight, bias, op, scheme, again, momentum)

    kept = op.kept_by_stock(x) if op.kept_by_stock else (Kept.ITSELF, Kept.ITSELF)
    call = Call(functools.partial(stock, running), formula, functools.partial(stock, again), (*kept, Kept.UNREAD))
    return through_graph(op, call, x, weight, bias)


for _op in OPS:
    stands_in(_op, reaches=(Scheme, norms.statistics, norms.running_statistics))(normalize)
