"""Activations.

The gradient that passes an activation is multiplied by its slope. A sigmoid's is at most 1/4, and nearly 0 where it
saturates, so a deep stack of them leaves the first layers nothing to learn from. ReLU's is 0 or 1, with a corner
between. Most activations treat each unit alone. Softmax does not: each of its outputs depends on every input.
"""

import torch
from lesson import finish, panels, rounded, start
from torch.autograd.functional import jacobian

import torch_backprop as tb
from torch_backprop import nn

options = start(__doc__)
activations = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}


def slope(layer, x):
    return jacobian(lambda x: layer(x).sum(), x)


places = torch.tensor([0.0, 2.0, 10.0])
slopes = {name: slope(kind(), places) for name, kind in activations.items()}
for name, values in slopes.items():
    print(f"The slope of {name} at 0, 2 and 10 is {rounded(values, 5)}.")


def gradient_by_depth(kind, depth=20, width=64):
    """The gradient's norm at each layer's input, as a share of that at the output."""
    h, inputs = torch.randn(32, width, requires_grad=True), []
    for _ in range(depth):
        layer = nn.Linear(width, width, bias=False)
        nn.init.normal_(layer.weight, std=((2 if kind in (nn.ReLU, nn.GELU) else 1) / width) ** 0.5)  # ReLU drops half
        inputs.append(h)
        h = kind()(layer(h))
    dy = torch.randn_like(h)
    return torch.stack([each.norm() / dy.norm() for each in torch.autograd.grad(h, inputs, dy)])


reaching = {name: gradient_by_depth(kind) for name, kind in activations.items()}
for name, norms in reaching.items():
    print(f"Through 20 layers of {name}, the gradient is scaled by {norms[0]:.1g}.")

# At ReLU's corner every slope from 0 to 1 gives a line that stays under the graph: each is a subgradient.
relu, zero = nn.ReLU(), torch.zeros(1)
at_the_corner = [slope(relu, zero).item()]
with tb.use_rule(relu, tb.rules.Subgradient(at_zero=1.0)):
    at_the_corner.append(slope(relu, zero).item())
print("At 0, PyTorch gives ReLU the slope {:g}, and many lectures give it {:g}.".format(*at_the_corner))

scores = torch.tensor([1.0, 0.2, -0.5, 1.5, 0.0])
jacobians = {"sigmoid": jacobian(nn.Sigmoid(), scores), "softmax": jacobian(nn.Softmax(0), scores)}
y = scores.softmax(0)
softmax_gap = (jacobians["softmax"] - (y.diag() - y.outer(y))).abs().max().item()
for name, matrix in jacobians.items():
    print(f"The Jacobian of {name} has {matrix.count_nonzero()} of 25 entries that are not 0.")
print(f"Softmax's differs from diag(y) - y y' by {softmax_gap:.1g}.")

figure, (values, derivatives, depths, corner, *matrices) = panels(3, rows=2, height=3)
x = torch.linspace(-5, 5, 401)
for name, kind in activations.items():
    values.plot(x, kind()(x), label=name)
    derivatives.plot(x, slope(kind(), x))
    depths.semilogy(range(1, 21), reaching[name])
values.set(title="Activations", ylim=(-1.2, 2.5))
values.legend()
derivatives.set(title="Their slopes")
depths.set(title="The gradient that reaches each layer", xlabel="layer", xticks=[1, 5, 10, 15, 20])
corner.plot(x, relu(x), "C2", linewidth=4)
for each in (0, 0.25, 0.5, 0.75, 1):
    corner.plot(x, each * x, "k:", linewidth=1)
corner.set(title="Subgradients at ReLU's corner")
for axes, (name, matrix) in zip(matrices, jacobians.items(), strict=True):
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-0.25, vmax=0.25)
    axes.set(title=f"The Jacobian of {name}", xlabel="input", ylabel="output")
figure.colorbar(image)
finish(figure, options)
