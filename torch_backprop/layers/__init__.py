"""The textbook: one file per family of layers, each with its Function, functional and Module.

Throughout, `x` is an input, `y` the output, and `dy`, `dx`, `dweight` the gradients of the loss with respect to them.
Functions marked `@pointwise` or `@accelerated` are ordinary PyTorch code, for which a faster kernel may
stand in. Edit one, and your version runs.
"""
