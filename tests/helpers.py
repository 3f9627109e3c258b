import contextlib
import copy
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import torch_backprop as tb
from torch_backprop.core import Function
from torch_backprop.inspection.isolation import tensors_in

ROOT = Path(__file__).parents[1]
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_near(got, want, tolerance=None):
    """Equal by norm, to the tolerance of `got`'s dtype, with NaN and infinity in the same places."""
    if got is None or want is None:
        assert got is want
        return
    assert got.shape == want.shape
    if not got.is_floating_point():
        assert torch.equal(got, want)
        return
    tolerance = tolerance or TOLERANCE[got.dtype]
    got, want = (each.detach().to_dense().double() for each in (got, want))
    finite = want.isfinite()
    torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
    assert (got - want)[finite].norm() <= tolerance * want[finite].norm()


def assert_all_near(got, want, tolerance=None):
    for one, other in zip(got, want, strict=True):
        assert_near(one, other, tolerance)


def graph_nodes(outputs):
    seen, waiting = set(), [tensor.grad_fn for tensor in tensors_in(outputs)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


def our_nodes(outputs):
    return [node for node in graph_nodes(outputs) if issubclass(getattr(node, "_forward_cls", object), Function)]


def watch_backward(outputs):
    """A list that backward fills with the names of our Functions as they run."""
    ran = []
    for node in our_nodes(outputs):
        node.register_hook(lambda *_, name=node._forward_cls.__name__: ran.append(name))
    return ran


def cotangents(outputs):
    generator = torch.Generator().manual_seed(2)
    return [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]


def run(module, *inputs, ours):
    """Outputs, then the gradients of inputs and parameters, then buffers. Asserts whose backward ran."""
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    outputs = list(tensors_in(module(*inputs)))
    ran = watch_backward(outputs)
    sources = [each for each in (*inputs, *module.parameters()) if each.requires_grad]
    differentiable = [y for y in outputs if y.requires_grad]
    gradients = torch.autograd.grad(differentiable, sources, cotangents(differentiable), allow_unused=True)
    assert bool(ran) == ours
    return [*outputs, *gradients, *module.buffers()]


def kernels(policy):
    return mock.patch.dict(os.environ, TORCH_BACKPROP_KERNELS=policy)


@contextlib.contextmanager
def launches():
    """Yields a list of the names of the kernels that run."""
    from torch_backprop.kernels.cpu.runtime.launch import Launch

    names, launch = [], Launch.__call__

    def recorded(kernel, *args):
        names.append(kernel.name)
        return launch(kernel, *args)

    with mock.patch.object(Launch, "__call__", recorded):
        yield names


def python(*arguments, cwd=ROOT, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def run_script(name, *arguments):
    """Run one of the examples as a program, but in this process, and return its variables."""
    path = ROOT / "examples" / name
    with mock.patch.multiple(sys, argv=[name, *map(str, arguments)], path=[str(path.parent), *sys.path]):
        return runpy.run_path(str(path), run_name="__main__")


class Call(torch.nn.Module):
    """Holds layers under their given names, and computes how(self, *inputs)."""

    def __init__(self, how, **layers):
        super().__init__()
        self.how = how
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.how(self, *inputs)


INF, NAN = math.inf, math.nan


def same_as_stock(layer, *inputs, tolerance=None):
    layer = layer if isinstance(layer, nn.Module) else Call(lambda _, *inputs, function=layer: function(*inputs))
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    got, want = run(tb.convert(copy.deepcopy(layer)), *inputs, ours=True), run(layer, *inputs, ours=False)
    for mine, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=tolerance or 2e-5, atol=tolerance or 2e-6, equal_nan=True)
