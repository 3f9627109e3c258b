"""Write your own layer.

This one centres each row and scales each column: y = (x - mean(x)) * weight. To derive its backward pass, ask what each
input touches. A weight touches its column, so dweight = sum(dy * (x - mean(x))). With g = dy * weight, an x touches its
own output by g, and every output in its row through the mean, by -g / N each. So dx = g - mean(g).
"""

import torch
from lesson import finish, panels, start

import torch_backprop as tb
from torch_backprop.core import Function

options = start(__doc__)


class Centre(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x - x.mean(1, keepdim=True)) * weight

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        g = dy * weight
        return g - g.mean(1, keepdim=True), (dy * (x - x.mean(1, keepdim=True))).sum(0)


class FirstTry(Centre):
    """The loss is averaged over the batch, so it is tempting to average here too. But dy already has that 1 / N."""

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        g = dy * weight
        return g - g.mean(1, keepdim=True), (dy * (x - x.mean(1, keepdim=True))).mean(0)


# The mistake raises no error, and a net with it would still learn. `check` compares with finite differences.
x, weight = torch.randn(6, 20, requires_grad=True), torch.randn(20, requires_grad=True)
reports = {op: tb.check(op.apply, x, weight) for op in (FirstTry, Centre)}
for report in reports.values():
    print(report, end="\n\n")
tb.assert_gradients(Centre.apply, x, weight)  # the same as a test

figure, each = panels(2, height=4)
dy, nudges = torch.randn(6, 20), 1e-6 * torch.eye(20)
measured = [((Centre.apply(x, weight + h) - Centre.apply(x, weight - h)) * dy).sum().item() / 2e-6 for h in nudges]
for axes, op in zip(each, reports, strict=True):
    axes.axline((0, 0), slope=1, color="silver")
    axes.plot(measured, torch.autograd.grad(op.apply(x, weight), weight, dy)[0], "o")
    axes.set(title=f"dweight in {op.__name__}", xlabel="by finite differences", ylabel="by backward")
    axes.set(ylim=axes.get_xlim())
finish(figure, options)
