"""PyTorch's interface to our ops: for each function of `torch.nn.functional` that we cover, one of the same signature.

A twin checks its arguments, draws seeds and updates running statistics, then applies an op of `layers/` or `losses/`.
For anything that it does not cover it returns `NotImplemented`, and PyTorch's own function runs or raises.
"""
