"""Computation graphs.

Break a formula into nodes that are each easy to differentiate. Going backward, a node multiplies the gradient that
reaches it by its own slope: that is the chain rule. An add hands the gradient to both inputs, and a multiply scales it
by the other input. Where paths meet, their gradients add up.
"""

from typing import ClassVar

import torch
from lesson import finish, panels, rounded, start

import torch_backprop as tb
from torch_backprop import nn

options = start(__doc__)
add, multiply = nn.Add(), nn.Multiply()


def variables(*values):
    return [torch.tensor(value, requires_grad=True) for value in values]


def gradients(output, *nodes):
    return [each.item() for each in torch.autograd.grad(output, nodes)]


x, y, z = variables(-2.0, 5.0, -4.0)
q = add(x, y)
f = multiply(q, z)
simple = gradients(f, x, y, z, q, f)
print(f"f = (x + y) z is {f:g} at (-2, 5, -4), and its gradient is {simple[:3]}.")

# Here x reaches the output by two paths: directly, with slope x + y, and through the sum, with slope x.
(two_paths,) = gradients(multiply(add(x, y), x), x)
print(f"(x + y) x has the slope 3 + -2 = {two_paths:g} along x.")

# Copying and summing are each other's backward pass. Broadcasting is a copy.
row, (one,) = torch.zeros(3, requires_grad=True), variables(1.0)
(of_a_copy,) = torch.autograd.grad(add(row, one), one, torch.tensor([1.0, 2.0, 4.0]))
(of_a_sum,) = torch.autograd.grad(row.sum(), row, torch.tensor(7.0))
print(f"A copy sums the gradients [1, 2, 4] to {of_a_copy:g}, and a sum copies the gradient 7 to {of_a_sum.tolist()}.")

# Logistic regression is a cascade of three nodes. The last two slopes multiply to p - target.
w, b = variables([[2.0, -3.0]], [-3.0])
score = nn.functional.linear(torch.tensor([-1.0, -2.0]), w, b)
p = nn.functional.sigmoid(score)
loss = nn.functional.binary_cross_entropy(p, torch.ones(1))
dloss, dp, dscore, dw = torch.autograd.grad(loss, (loss, p, score, w))
print(f"p = {p.item():.4f}, so the score's gradient is {dscore.item():.4f} and the weights' is {rounded(dw[0])}.")


class Forgetful(torch.autograd.Function):
    """A multiply that keeps its inputs on the layer, as many a first attempt does."""

    inputs: ClassVar[list] = []

    @staticmethod
    def forward(ctx, a, b):
        Forgetful.inputs[:] = a, b
        return a * b

    @staticmethod
    def backward(ctx, dy):
        a, b = Forgetful.inputs
        return dy * b, dy * a


# Its second call overwrites what its first saved. Saved values belong to the call, which is what `ctx` is for.
(right,), (wrong,) = (gradients(times(times(x, y), z), x) for times in (multiply, Forgetful.apply))
print(f"x y z has the slope {right:g} along x. A layer that saves on itself says {wrong:g}.\n")
report = tb.check(Forgetful.apply, x, y)
print(report)


def draw(axes, title, nodes, edges):
    for start_at, end_at in edges:
        arrow = {"arrowstyle": "->", "shrinkA": 26, "shrinkB": 32, "color": "grey"}
        axes.annotate("", nodes[end_at][0], nodes[start_at][0], arrowprops=arrow)
    for name, ((left, top), value, gradient) in nodes.items():
        axes.text(left, top, name, ha="center", va="center", bbox={"boxstyle": "round,pad=0.5", "fc": "aliceblue"})
        axes.text(left, top + 0.25, value, ha="center")
        axes.text(left, top - 0.36, gradient, ha="center", color="crimson")
    axes.set(title=title, xlim=(-0.4, 3.4), ylim=(-0.5, 2.5))
    axes.axis("off")


figure, (first, second) = panels(2, height=3.8)
places = {"x": (0, 2), "y": (0, 1), "z": (0, 0), "add": (1.4, 1.5), "multiply": (2.8, 0.75)}
shown = zip(places.items(), (x, y, z, q, f), simple, strict=True)
nodes = {name: (place, f"{value:g}", f"{gradient:g}") for (name, place), value, gradient in shown}
edges = [("x", "add"), ("y", "add"), ("add", "multiply"), ("z", "multiply")]
draw(first, "(x + y) z: values above, gradients below", nodes, edges)
shown = {"w": (w, dw), "linear": (score, dscore), "sigmoid": (p, dp), "loss": (loss, dloss)}
nodes = {
    name: ((place, 1), *(", ".join(f"{number:.2g}" for number in each.flatten()) for each in pair))
    for place, (name, pair) in enumerate(shown.items())
}
draw(second, "Logistic regression", nodes, [("w", "linear"), ("linear", "sigmoid"), ("sigmoid", "loss")])
finish(figure, options)
