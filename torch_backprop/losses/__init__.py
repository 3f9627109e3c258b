"""The losses: one file per family, each with its Function, functional and Module.

`x` is the prediction and `target` what it should be. `dloss` is the gradient that arrives at the loss: 1 when the loss
is where backward starts.
"""
