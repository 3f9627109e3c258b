"""Losses.

A loss is judged by the gradient that it sends back. Behind a sigmoid, squared error sends almost nothing just when the
answer is most wrong. The logarithm in cross-entropy cancels the sigmoid's or the softmax's slope, which leaves the
prediction minus the target.
"""

import torch
from lesson import finish, panels, rounded, start
from torch.autograd.functional import jacobian

from torch_backprop.nn import functional as F

options = start(__doc__)


def half_squared_error(logits):
    return 0.5 * F.mse_loss(F.sigmoid(logits), torch.ones_like(logits), reduction="sum")  # MSELoss has no 1/2


def cross_entropy(logits):
    return F.binary_cross_entropy_with_logits(logits, torch.ones_like(logits), reduction="sum")


losses = {"half squared error": half_squared_error, "cross-entropy": cross_entropy}
pulls = {name: jacobian(loss, torch.tensor(1e-8).logit()).item() for name, loss in losses.items()}
for name, pull in pulls.items():
    print(f"With target 1 and output 1e-8, {name} gives the logit a gradient of {pull:.3g}.")

# A label is short for a one-hot target t. With y = softmax(scores), the gradient is y - t.
K, label = 4, torch.tensor(2)
scores, t = torch.tensor([2.0, 0.5, 1.0, -1.0]), F.one_hot(label, K).double()
y, gradient = F.softmax(scores, 0), jacobian(lambda scores: F.cross_entropy(scores, label), scores)
print(f"y - t is {rounded(y - t)}, and the gradient is {rounded(gradient)}.")

# Cross-entropy is the KL divergence plus the target's own entropy, a constant. So the two have one gradient.
soft = torch.tensor([0.1, 0.2, 0.6, 0.1])
total, entropy = F.cross_entropy(scores, soft).item(), -(soft * soft.log()).sum().item()
divergence = F.kl_div(F.log_softmax(scores, 0), soft, reduction="sum").item()
print(f"On a soft target, cross-entropy {total:.4f} = KL divergence {divergence:.4f} + entropy {entropy:.4f}.")

# Smoothing asks for less than certainty, so the loss has a least value at a finite score. Textbooks give each wrong
# class eps / (K - 1). PyTorch spreads its eps over all K, so the same target needs eps K / (K - 1).
eps = 0.1
spread = eps * K / (K - 1)
textbook = F.cross_entropy(scores, t * (1 - eps) + (1 - t) * eps / (K - 1)).item()
pytorch = F.cross_entropy(scores, label, label_smoothing=spread).item()
print(f"A textbook's smoothing of {eps} gives {textbook:.6f}, and PyTorch's of {spread:.4f} gives {pytorch:.6f}.")

figure, (pull, bars, smoothing) = panels(3)
logits = torch.linspace(-10, 6, 100)
for name, loss in losses.items():
    pull.plot(logits, jacobian(loss, logits), label=name)
pull.set(title="The logit's gradient, for target 1", xlabel="logit (very wrong on the left)")
for shift, (name, heights) in enumerate({"y": y, "t": t, "gradient": gradient}.items()):
    bars.bar(torch.arange(K) + (shift - 1) / 4, heights, 0.25, label=name)
bars.set(title="Softmax with cross-entropy", xlabel="class", xticks=range(K))
leads = torch.linspace(0, 12, 100)
for each in (0, 0.1, 0.2):
    heights = F.cross_entropy(leads[:, None] * t, label.expand(100), reduction="none", label_smoothing=each)
    smoothing.plot(leads, heights, label=f"smoothing {each}")
smoothing.set(title="The loss", xlabel="the right class's lead")
for axes in (pull, bars, smoothing):
    axes.legend()
finish(figure, options)
