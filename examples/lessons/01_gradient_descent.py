"""Gradient descent.

A derivative says how fast f changes as x does. A step against it lowers f, and the steps shrink by themselves as the
slope flattens. Where the slope is 0, the second derivative tells a valley from a hill.
"""

import torch
from lesson import finish, panels, rounded, start

from torch_backprop.core import Function

options = start(__doc__)


class Quartic(Function):
    """f = 0.5 x^4 - 2 x^2 + x + 5, so df/dx = 2 x^3 - 4 x + 1."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 0.5 * x**4 - 2 * x**2 + x + 5

    @staticmethod
    def backward(ctx, df):
        (x,) = ctx.saved_tensors
        return df * (2 * x**3 - 4 * x + 1)


f = Quartic.apply


def slope(x):
    return torch.autograd.functional.jacobian(f, x)


# A difference quotient only approximates the derivative. Too large an h sees the curve, and too small a one rounding.
two = torch.tensor(2.0)
derivative, quotient = slope(two).item(), ((f(two + 0.001) - f(two)) / 0.001).item()
print(f"At x = 2 the derivative is {derivative:g}, and a forward difference with h = 0.001 gives {quotient:.6f}.")
h = torch.logspace(-14, -1, 40)
forward_error = ((f(two + h) - f(two)) / h - derivative).abs()
central_error = ((f(two + h) - f(two - h)) / (2 * h) - derivative).abs()


def descend(step, most_steps=40):
    """There are three usual reasons to stop."""
    path = [two]
    for _ in range(most_steps):
        if slope(path[-1]).abs() < 1e-3:
            return torch.stack(path), "the slope was flat"
        path.append(path[-1] - step(slope(path[-1])))
        if (f(path[-1]) - f(path[-2])).abs() < 1e-9:
            return torch.stack(path), "f stopped changing"
    return torch.stack(path), "the steps ran out"


steps = {"0.05 times the slope": lambda g: 0.05 * g, "0.2 times its sign": lambda g: 0.2 * g.sign()}
descents = {name: descend(step) for name, step in steps.items()}
for name, (path, reason) in descents.items():
    print(f"Steps of {name} ended at x = {path[-1]:.4f} after {len(path) - 1}, because {reason}.")

# Newton's method finds the points where the slope is 0. Descent found the nearer valley, not the deeper one.
critical = torch.tensor([-2.0, 0.0, 2.0])
for _ in range(8):
    curvature = torch.autograd.functional.hessian(lambda x: f(x).sum(), critical).diag()
    critical = critical - slope(critical).diag() / curvature
print(f"The slope is 0 at {rounded(critical)}, where the second derivative is {rounded(curvature)}.")

# With two variables the second derivatives make a matrix, the Hessian. Its eigenvalues' signs name the point.
kinds = []
for pair in ([0, 2], [0, 1], [1, 1]):
    eigenvalues = torch.linalg.eigvalsh(torch.autograd.functional.hessian(lambda x: f(x).sum(), critical[pair]))
    kinds.append("minimum" if eigenvalues.min() > 0 else "maximum" if eigenvalues.max() < 0 else "saddle")
    print(f"f(x) + f(y) at {rounded(critical[pair], 2)} has eigenvalues {rounded(eigenvalues, 2)}: a {kinds[-1]}.")

figure, (curve, progress, errors) = panels(3)
x, path = torch.linspace(-2.2, 2.1, 200), descents["0.05 times the slope"][0]
curve.plot(x, f(x), "grey")
curve.plot(path, f(path), "o-", markersize=4, label="descent from x = 2")
curve.plot(critical, f(critical), "k+", markersize=12, label="slope 0")
curve.set(title="Descent finds the nearest valley", xlabel="x", ylabel="f")
for name, (path, _) in descents.items():
    progress.plot(path, ".-", label=name)
progress.set(title="Steps of one size never settle", xlabel="step", ylabel="x")
errors.loglog(h, forward_error, label="forward")
errors.loglog(h, central_error, label="central")
errors.set(title="The error of a difference quotient", xlabel="h")
for axes in (curve, progress, errors):
    axes.legend()
finish(figure, options)
