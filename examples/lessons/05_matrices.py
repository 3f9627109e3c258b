"""Backpropagation in matrices.

With a row for each example, a layer's backward pass is three lines. The error that reaches it, times its activation's
slope, is its delta. Its inputs times its delta give the weights' gradient. Its delta times its weights is the error for
the layer before. That is two matrix products for each one going forward.
"""

import torch
from lesson import finish, panels, start
from torch.utils.flop_counter import FlopCounterMode

from torch_backprop import nn

options = start(__doc__)
N = 8
X, T = torch.randn(N, 3), torch.rand(N, 2)


def gap_to_the_library(activation, f, slope):
    net = nn.Sequential(nn.Linear(3, 4, bias=False), activation(), nn.Linear(4, 2, bias=False), activation())
    # Textbooks halve the squared error and average over examples. MSELoss does not halve, and averages over elements.
    (nn.functional.mse_loss(net(X), T, reduction="sum") / (2 * N)).backward()

    W1, W2 = net[0].weight.T, net[2].weight.T  # PyTorch stores (out, in), and textbooks (in, out)
    H = f(X @ W1)
    o = f(H @ W2)
    error = o - T
    delta2 = error * slope(o)
    dW2 = H.T @ delta2 / N
    delta1 = delta2 @ W2.T * slope(H)
    dW1 = X.T @ delta1 / N
    return max((dW1 - net[0].weight.grad.T).abs().max(), (dW2 - net[2].weight.grad.T).abs().max()).item()


gaps = {
    "sigmoid": gap_to_the_library(nn.Sigmoid, torch.sigmoid, lambda o: o * (1 - o)),
    "tanh": gap_to_the_library(nn.Tanh, torch.tanh, lambda o: 1 - o * o),
}
for name, gap in gaps.items():
    print(f"With {name}, the gradients by hand and the library's differ by {gap:.1g}.")

# Without an activation between them, two layers are one: their product.
two = nn.Sequential(nn.Linear(3, 50, bias=False), nn.Linear(50, 2, bias=False))
collapse_gap = (two(X) - X @ (two[1].weight @ two[0].weight).T).abs().max().item()
print(f"Two linear layers and the product of their weights differ by {collapse_gap:.1g}.")

# With one, each hidden unit makes a soft step, and enough steps add up to any curve.
x = torch.linspace(-3, 3, 100)[:, None]
curve, nets, errors = (2 * x).sin() + 0.3 * x, {}, {}
for name, activation in {"no activation": nn.Identity, "tanh": nn.Tanh}.items():
    net = nets[name] = nn.Sequential(nn.Linear(1, 8), activation(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    for _ in range(600):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(net(x), curve)).backward()
        optimizer.step()
    errors[name] = loss.item()
    print(f"Eight hidden units with {name} fit the curve with a squared error of {errors[name]:.4f}.")


def backward_over_forward(depth):
    """In multiplications and additions. It falls short of 2 because nobody wants the gradient of the data."""
    net = nn.Sequential(*[layer for _ in range(depth) for layer in (nn.Linear(32, 32), nn.Sigmoid())])
    with FlopCounterMode(display=False) as forward:
        y = net(torch.randn(N, 32))
    with FlopCounterMode(display=False) as backward:
        y.sum().backward()
    return backward.get_total_flops() / forward.get_total_flops()


costs = {depth: backward_over_forward(depth) for depth in (1, 2, 5, 10, 20)}
print(f"Backward's arithmetic over forward's, by depth: {costs}.")

figure, (fits, units, cost) = panels(3)
for net in nets.values():
    net.requires_grad_(False)
fits.plot(x, curve, color="silver", linewidth=6, label="the curve")
for name, net in nets.items():
    fits.plot(x, net(x), label=name)
fits.set(title="One hidden layer of eight units", xlabel="x")
fits.legend()
units.plot(x, nets["tanh"][:2](x) * nets["tanh"][2].weight)
units.set(title="What each tanh unit adds", xlabel="x")
cost.bar(list(map(str, costs)), costs.values())
cost.set(title="Backward's cost over forward's", xlabel="layers", ylim=(0, 2))
finish(figure, options)
