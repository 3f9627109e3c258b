"""Count what a training step asks of an accelerator, beside stock PyTorch, without needing one.

The step takes an accelerator's path on CPU tensors. A launch is one of our Triton kernels, or one of PyTorch's ops that
does some work, although some of those are several kernels. Its bytes are those of the tensors that it is given and that
it returns. Triton's kernels and the products are counted and not run.
"""

import argparse
import collections
import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.contenders import Step
from benchmarks.everyday import EVERYDAY
from benchmarks.timing import print_row
from benchmarks.workloads import WORKLOADS, Workload
from torch_backprop.core import private
from torch_backprop.core.layout import extent

PATHS = {"PyTorch's ops": "aten", "Triton": "fused"}

_FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "set_", "is_same_size", "_has_compatible")
_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product", "mkldnn_rnn")


def _bytes(*values: Any) -> int:
    return sum(min(extent(x), x.numel()) * x.itemsize for x in private.tensor_leaves(values))


def _without_arithmetic(op: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = private.map_tensors(
        lambda x: x.new_empty_strided(x.shape, x.stride(), device="meta"), (args, kwargs)
    )
    return private.map_tensors(lambda y: torch.zeros_like(y, device="cpu"), op(*args, **kwargs))


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: collections.Counter[str] = collections.Counter()
        self.bytes = self.waits = self.wide_products = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        is_product = name.startswith(_PRODUCTS)
        result = _without_arithmetic(op, args, kwargs) if is_product else op(*args, **kwargs)
        if name in ("_local_scalar_dense", "nonzero", "equal"):
            self.waits += 1
        elif name == "convolution_backward":  # each gradient is a launch, and reads dy and the other operand
            for gradient, other, wanted in zip(result, (args[2], args[1], None), args[-1], strict=True):
                self.launches[name] += wanted
                self.bytes += _bytes(args[0], other, gradient) * wanted
        elif not (op.is_view or name.startswith(_FREE) or all(x.is_meta for x in private.tensor_leaves(result))):
            self.launches[name] += 1
            self.bytes += _bytes(args, result)
        self.wide_products += is_product and args[0].dtype is torch.float32
        return result

    def triton(self, kernel: Any, _: Any, *args: Any, **__: Any) -> None:
        given = dict(zip(inspect.signature(kernel.jit.fn).parameters, args, strict=False))
        unwritten = ("y", "dx") if given.get("phase") == 1 else ()  # the first of a norm's two launches only sums
        self.launches[f"triton {kernel.jit.fn.__name__}"] += 1
        self.bytes += _bytes([value for name, value in given.items() if name not in unwritten])


@contextlib.contextmanager
def as_on_a_gpu(policy: str, count: Count) -> Iterator[None]:
    """On the CPU, PyTorch fuses neither dropout nor attention with it. We would also stand aside for a mode."""
    attention = F.scaled_dot_product_attention

    def fused_attention(
        q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, dropout_p: float = 0, *a: Any, **kw: Any
    ) -> Tensor:
        return attention(q, k, v, attn_mask, 0.0, *a, **kw)

    def fused_dropout(x: Tensor, p: float, training: bool) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if training and p else x

    changes = {
        "torch.nn.functional.scaled_dot_product_attention": fused_attention,
        "torch._VF.dropout": fused_dropout,
        "torch_backprop.core.private.watched": lambda: False,
        "torch_backprop.core.private.tracer_active": lambda: False,
        "torch_backprop.twins.arguments.readable": lambda _: False,
        "torch_backprop.memory.saving._checksum": lambda _: 0,
        "torch_backprop.kernels.has_triton": lambda _: True,
    }
    if policy == "fused":
        changes["torch_backprop.kernels.triton.launch.Kernel.__call__"] = lambda *args, **kw: count.triton(*args, **kw)
        changes["torch_backprop.kernels.triton.trials.check"] = lambda *_: None
        changes["torch_backprop.kernels.triton.trials._wins"] = lambda *_: True
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, TORCH_BACKPROP_KERNELS=policy))
        for name, value in changes.items():
            stack.enter_context(mock.patch(name, value))
        yield


def counted(workload: Workload, mode: str, policy: str | None) -> Count:
    """With no policy, stock PyTorch's step."""
    step, count = Step("eager" if policy is None else "ours", *workload, mode), Count()
    with as_on_a_gpu(policy or "aten", count), count:
        step()
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS | EVERYDAY))
    parser.add_argument("--bfloat16", action="store_true", help="under autocast")
    parser.add_argument("--detail", action="store_true", help="also list the ops whose counts differ")
    options = parser.parse_args()

    columns = ["Step", "Stock: launches", "MiB", *[each for path in PATHS for each in (f"{path}: launches", "bytes")]]
    print_row([*columns, "More waits", "More float32 products"])
    print_row(["---"] * (len(columns) + 2))
    for name in options.workloads:
        torch.manual_seed(0)
        built, mode = (WORKLOADS | EVERYDAY)[name](), "bfloat16" if options.bfloat16 else "train"
        stock, *ours = [counted(built, mode, policy) for policy in (None, *PATHS.values())]
        cells = [name, str(stock.launches.total()), f"{stock.bytes >> 20}"]
        for each in ours:
            cells += f"{each.launches.total() / stock.launches.total():.2f}x", f"{each.bytes / stock.bytes:.2f}x"
        cells.append(str(max(each.waits for each in ours) - stock.waits))
        print_row(
            [*cells, str(max(each.wide_products for each in ours) - stock.wide_products) if options.bfloat16 else ""]
        )
        for each in ours if options.detail else ():
            print(f"  more: {dict(each.launches - stock.launches)}\n  fewer: {dict(stock.launches - each.launches)}")


if __name__ == "__main__":
    main()
