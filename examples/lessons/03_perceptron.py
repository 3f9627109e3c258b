"""The perceptron.

It answers 1 if a weighted sum of its inputs is above 0. After each mistake it moves its weights by
rate * (target - answer) * input. That is gradient descent on half the squared error, if the backward pass treats the
step as a straight line. It finds a separating line whenever there is one. For XOR there is none.
"""

import torch
from lesson import finish, panels, rounded, start

import torch_backprop as tb
from torch_backprop import nn

options = start(__doc__)
inputs = torch.tensor([[-1.0, 0, 0], [-1, 0, 1], [-1, 1, 0], [-1, 1, 1]])  # the constant -1 carries the bias


def learn(targets, epochs=8):
    """The weights after each update, and the mistakes in each epoch."""
    perceptron = nn.Sequential(nn.Linear(3, 1, bias=False), nn.Step())
    perceptron.load_state_dict({"0.weight": torch.tensor([[-0.05, -0.02, 0.02]])})
    tb.use_rule(perceptron, tb.rules.StraightThrough())  # a step's true slope is 0, and nothing would be learned
    optimizer, updates, mistakes = torch.optim.SGD(perceptron.parameters(), lr=0.25), [], [0] * epochs
    for epoch in range(epochs):
        for x, target in zip(inputs, targets, strict=True):
            loss = 0.5 * nn.functional.mse_loss(perceptron(x), torch.tensor([target]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loss > 0:
                mistakes[epoch] += 1
                updates.append(rounded(perceptron[0].weight[0]))
    return updates, mistakes


problems = {"OR": [0.0, 1.0, 1.0, 1.0], "XOR": [0.0, 1.0, 1.0, 0.0]}
results = {name: learn(targets) for name, targets in problems.items()}
for name, (updates, mistakes) in results.items():
    print(f"{name}: the first update gives {updates[0]}, and the last {updates[-1]}. Mistakes by epoch: {mistakes}.")

figure, (*planes, progress) = panels(3)
grid = torch.linspace(-0.5, 1.5, 200)
for axes, (name, (updates, mistakes)) in zip(planes, results.items(), strict=True):
    bias, first, second = updates[-1]
    axes.contourf(grid, grid, first * grid + second * grid[:, None] - bias, [-9, 0, 9], colors=["white", "moccasin"])
    for (_, left, top), target in zip(inputs, problems[name], strict=True):
        axes.plot(left, top, "ko", markersize=12, markerfacecolor="darkorange" if target else "white")
    axes.set(title=f"{name}: shaded where it answers 1", xlabel="first input", ylabel="second input")
    progress.plot(range(1, len(mistakes) + 1), mistakes, "o-", label=name)
progress.set(title="Mistakes", xlabel="epoch", yticks=range(5))
progress.legend()
finish(figure, options)
