"""Why backpropagation wins.

A net can learn without it: shake the weights, or the units, and keep the direction in which the loss fell. But one
number comes back from each try, however many things were shaken, so the useful share of a step shrinks as the net
grows. There are fewer units than weights, which helps. Backpropagation gets every slope for about three passes.
"""

import copy

import torch
from lesson import finish, panels, start

from torch_backprop import nn, rules

options = start(__doc__)
widths, rates = [2, 4, 8, 16, 32, 64], torch.logspace(-3, 1.5, 12)


def random_net(width):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def losses(net):
    """One for each example, so that node perturbation can credit each with its own noise."""
    return nn.functional.mse_loss(net(x), targets, reduction="none").mean(1)


def backpropagation(net, loss):
    loss().mean().backward()


# How to fill the gradients, and what that costs in forward passes.
methods = {
    "backpropagation": (backpropagation, 3),
    "node perturbation": (rules.NodePerturbation(), 3),  # two tries, and each layer's own dweight
    "weight perturbation": (rules.WeightPerturbation(), 2),
}


def try_a_step(net, method):
    """The share of the loss that a step removes at each learning rate, and the gradient that it followed."""
    net.zero_grad()
    method(net, lambda: losses(net))
    moved, falls = copy.deepcopy(net).requires_grad_(False), []
    with torch.no_grad():
        before = losses(net).mean()
        for rate in rates:
            for new, old in zip(moved.parameters(), net.parameters(), strict=True):
                new.copy_(old - rate * old.grad)
            falls.append(1 - losses(moved).mean() / before)
    return torch.stack(falls), torch.cat([each.grad.flatten() for each in net.parameters()])


progress, angles = {name: [] for name in methods}, {name: [] for name in methods}
for width in widths:
    net, x = random_net(width), 2 * torch.randn(64, width)
    targets = random_net(width)(x).detach()  # it learns to imitate another net
    _, true = try_a_step(net, backpropagation)
    for name, (method, passes) in methods.items():
        tries = [try_a_step(net, method) for _ in range(1 if method is backpropagation else 30)]
        falls, estimates = map(torch.stack, zip(*tries, strict=True))
        progress[name].append(falls.mean(0).max().item() / passes)  # each method gets its best learning rate
        angles[name].append(torch.cosine_similarity(estimates, true).clamp(max=1).acos().rad2deg().mean().item())
    print(
        f"Share of the loss that a pass removes at width {width:2}:",
        ", ".join(f"{n} {p[-1]:.1e}" for n, p in progress.items()),
    )

figure, (speed, direction) = panels(2)
for name in methods:
    speed.loglog(widths, progress[name], "o-", label=name)
    direction.semilogx(widths, angles[name], "o-", label=name)
speed.set(title="Share of the loss removed for each forward pass")
direction.set(title="Degrees from the true gradient")
direction.legend()
for axes in (speed, direction):
    axes.minorticks_off()
    axes.set(xlabel="units in each layer", xticks=widths, xticklabels=widths)
finish(figure, options)
