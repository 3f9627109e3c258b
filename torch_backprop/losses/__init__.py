"""The losses: for each family, its formulas and its `torch.autograd.Function`, written as `layers/` is.

`x` is the prediction and `target` what it should be. `dloss` is the gradient that arrives at the loss: 1 when the loss
is where backward starts.
"""
