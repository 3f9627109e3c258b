"""The delta rule.

For a linear unit the squared error is a bowl, and its gradient is (output - target) * input. Inputs that move together
stretch the bowl into a valley. The gradient is at right angles to the contours, so it points across the valley more
than along it. Steps on one example or a few are noisy but cheap, and momentum gathers speed along the valley's floor.
"""

import torch
from lesson import finish, panels, start

from torch_backprop.nn import functional as F

options = start(__doc__)
x = torch.randn(32, 2) @ torch.tensor([[1.5, 0.9], [-0.15, 0.3]])
targets = x @ torch.tensor([[1.0], [-1.0]]) + 0.3 * torch.randn(32, 1)
best, beginning = torch.linalg.lstsq(x, targets).solution[:, 0], torch.tensor([1.0, 3.0])


def error(w, rows=slice(None)):
    return 0.5 * F.mse_loss(F.linear(x[rows], w[None]), targets[rows])


def gradient(w, rows=slice(None)):
    return torch.autograd.functional.jacobian(lambda w: error(w, rows), w)


by_hand = ((x @ beginning[:, None] - targets) * x).mean(0)
delta_rule_gap = (gradient(beginning) - by_hand).norm().item()
print(f"The delta rule and the library's gradient differ by {delta_rule_gap:.1g}.")


def descend(batch_size, rate, momentum=0.0, epochs=16):
    path, velocity = [beginning], 0
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(batch_size):
            velocity = momentum * velocity - rate * gradient(path[-1], rows)
            path.append(path[-1] + velocity)
    return torch.stack(path)


paths = {
    "batch": descend(32, 0.42),
    "online": descend(1, 0.1),
    "mini-batches of 8": descend(8, 0.3),
    "batch, with momentum": descend(32, 0.42, momentum=0.55),
}
excess = {name: (error(path[-1]) - error(best)).item() for name, path in paths.items()}
for name, path in paths.items():
    print(f"{name}: after 16 epochs, in {len(path) - 1} steps, the error is {excess[name]:.4f} above the least.")

# A contour is an ellipse. Walk around one, and compare the way that it runs with the gradient.
curvatures, directions = torch.linalg.eigh(x.T @ x / len(x))
turns, to_ellipse = torch.linspace(0, 2 * torch.pi, 17)[:-1], directions.T / curvatures.sqrt()[:, None]
points = best + torch.stack([turns.cos(), turns.sin()], 1) @ to_ellipse
tangents = torch.stack([-turns.sin(), turns.cos()], 1) @ to_ellipse
slopes = torch.stack([gradient(point) for point in points])
angles = torch.cosine_similarity(tangents, slopes).acos().rad2deg()
print(f"Around a contour, the gradient meets it at {angles.min():.1f} to {angles.max():.1f} degrees.")

figure, each = panels(4, height=4)
across, up = torch.linspace(-2.6, 3.4, 60), torch.linspace(-4.6, 3.6, 80)
heights = 0.5 * (F.linear(x, torch.cartesian_prod(across, up)) - targets).square().mean(0).view(60, 80).T
for axes, (name, path) in zip(each, paths.items(), strict=True):
    axes.contour(across, up, heights - error(best), [0.03, 0.15, 0.5, 1.3, 3, 6, 11], colors="silver", linewidths=1)
    axes.plot(*path.T, ".-", markersize=3, linewidth=1)
    axes.plot(*best, "k+", markersize=12)
    axes.set(title=name, xlabel="first weight", aspect="equal")
each[0].quiver(*points.T, *F.normalize(slopes).T, color="crimson", scale=12, label="gradient")
each[0].set(ylabel="second weight")
each[0].legend(loc="lower left")
finish(figure, options)
