"""Generalisation.

A large enough model learns its training examples by heart, noise included, so training error says little. Train on 60%
of the data, choose the model on another 20%, and look at the last 20% once. With little data, cross-validation lets
each example take a turn at being held out. Then ask which kind of mistake the model makes.
"""

import torch
from lesson import finish, panels, start
from sklearn import datasets, metrics, model_selection

from torch_backprop import nn

options = start(__doc__)
x, labels = map(torch.as_tensor, datasets.make_moons(300, noise=0.35, random_state=0))
order = torch.randperm(len(x))
train, validation, test = order.split([180, 60, 60])
known = torch.cat([train, validation])
widths = [1, 4, 16, 64]


def fit(width, rows):
    net = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(250):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(net(x[rows])[:, 0], labels[rows].double()).backward()
        optimizer.step()
    return net.requires_grad_(False)


def error(net, rows):
    return ((net(x[rows])[:, 0] > 0) != labels[rows]).double().mean().item()


nets = {width: fit(width, train) for width in widths}
folds = list(model_selection.StratifiedKFold(4).split(known, labels[known]))
errors = {
    "training": [error(net, train) for net in nets.values()],
    "validation": [error(net, validation) for net in nets.values()],
    "4-fold": [sum(error(fit(width, known[rest]), known[held]) for rest, held in folds) / 4 for width in widths],
}
chosen = widths[torch.tensor(errors["4-fold"]).argmin()]
errors["test"] = [error(net, test) for net in nets.values()]  # only for the picture: the choice is already made
for name, values in errors.items():
    print(f"{name:>10} error at widths {widths}:", ", ".join(f"{value:.0%}" for value in values))

scores, truth = nets[chosen](x[test])[:, 0], labels[test] == 1
hits, misses = ((scores > 0) & truth).sum().item(), ((scores <= 0) & truth).sum().item()
false_alarms, rejections = ((scores > 0) & ~truth).sum().item(), ((scores <= 0) & ~truth).sum().item()
figures = {
    "precision": hits / (hits + false_alarms),  # of those that it called positive, how many were
    "recall": hits / (hits + misses),  # of the positives, how many it found
    "specificity": rejections / (rejections + false_alarms),  # of the negatives, how many it left alone
    "AUC": (scores[truth][:, None] > scores[~truth])
    .double()
    .mean()
    .item(),  # how often a positive outscores a negative
}
print(f"Cross-validation chose width {chosen}. On the test set:", ", ".join(f"{k} {v:.2f}" for k, v in figures.items()))

figure, (*planes, curves, roc) = panels(2, rows=2, height=3)
across, up = torch.linspace(-2, 3, 100), torch.linspace(-1.5, 2, 70)
for axes, width in zip(planes, (chosen, widths[-1]), strict=True):
    regions = nets[width](torch.cartesian_prod(across, up)).view(100, 70).T
    axes.contourf(across, up, regions, [-1e9, 0, 1e9], colors=["lightblue", "moccasin"])
    axes.scatter(*x[train].T, s=10, c=[f"C{label}" for label in labels[train]])
    axes.set(title=f"Width {width}, and its training examples")
for name, values in errors.items():
    curves.plot(list(map(str, widths)), values, "o-", label=name)
curves.set(title="Error", xlabel="width")
curves.legend(ncols=2, loc="upper right")
roc.plot(*metrics.roc_curve(truth, scores)[:2], label=f"every threshold: AUC {figures['AUC']:.2f}")
roc.plot(1 - figures["specificity"], figures["recall"], "ko", label="a threshold of 0")
roc.set(title="The ROC curve", xlabel="1 - specificity", ylabel="recall")
roc.legend()
finish(figure, options)
