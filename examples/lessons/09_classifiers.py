"""What a classifier learns.

A linear model scores an image by its product with one template for each class, so its weights can be looked at. A
generative model learns what each class looks like, and picks the class that is most probable given the image (MAP).
Naive Bayes does that as if pixels were independent. A hidden layer can hold several templates for a class.
"""

import itertools

import torch
from lesson import finish, images, start
from matplotlib.figure import Figure

from torch_backprop import nn

options = start(__doc__, "cifar10")
classes, (train_images, train_labels), (test_images, test_labels) = images(options)
shape, centre = train_images.shape[1:], train_images.mean(0)
x, test_x = ((each - centre).flatten(1) for each in (train_images, test_images))


def accuracy(scores):
    return (scores.argmax(1) == test_labels).double().mean().item()


def trained(sizes):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    net, steps = nn.Sequential(*layers[:-1]), 4000 if options.data else 600
    rate, decay = (0.002, 0.01) if options.data else (0.02, 1e-4)  # decay keeps noise out of the templates
    optimizer = torch.optim.Adam(net.parameters(), rate, weight_decay=decay)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for rows in torch.randint(len(x), (steps, 128)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), train_labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return net.requires_grad_(False)


# log p(class | image) = log p(class) + the sum over pixels of log p(pixel | class), up to a constant.
members = [x[train_labels == label] for label in range(len(classes))]
bells = [torch.distributions.Normal(each.mean(0), (each.var(0) + 0.01).sqrt()) for each in members]
log_priors = torch.tensor([len(each) / len(x) for each in members]).log()
accuracies = {"naive Bayes": accuracy(log_priors + torch.stack([bell.log_prob(test_x).sum(1) for bell in bells], 1))}

shapes = [(x.shape[1], *hidden, len(classes)) for hidden in ((), (50,), (50, 20))]
nets = {"-".join(map(str, sizes)): trained(sizes) for sizes in shapes}
accuracies |= {name: accuracy(net(test_x)) for name, net in nets.items()}
for name, value in accuracies.items():
    print(f"{name}: {value:.1%} of the test images right")

linear, hidden, _ = nets.values()
rows = {
    "Naive Bayes: each class's mean, less the mean of all": torch.stack([bell.mean for bell in bells]),
    "The linear model's templates": linear[0].weight,
    "Some first-layer units of the net with one hidden layer": hidden[0].weight,
}
figure = Figure(figsize=(11, 4.4), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[3, 1])
for number, (part, (title, weights)) in enumerate(zip(left.subfigures(3), rows.items(), strict=True)):
    part.suptitle(title)
    for axes, name, weight in zip(part.subplots(1, min(len(classes), 10)), classes, weights, strict=False):
        picture = (weight / weight.abs().max() / 2 + 0.5).view(shape).permute(1, 2, 0).squeeze(2)
        axes.imshow(picture, cmap="RdBu_r", vmin=0, vmax=1)
        axes.set_title(name if number < 2 else "", fontsize=9, parse_math=False)
        axes.axis("off")
axes = right.subplots()
axes.bar_label(axes.bar(accuracies.keys(), accuracies.values()), fmt="{:.1%}")
axes.set(title="Test accuracy", ylim=(0, 1.08))
axes.tick_params("x", rotation=60)
finish(figure, options)
