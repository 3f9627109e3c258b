"""The textbook: for each family of layers, its derivation, its formulas and its `torch.autograd.Function`.

Throughout, `x` is an input, `y` the output, and `dy`, `dx`, `dweight` the gradients of the loss with respect to them.
A prime transposes. Edit anything here and your version runs, at every size.

These ideas are ours, and no file needs more than six of them:

- `@formula` and `@pointwise` mark plain PyTorch functions for which a faster kernel may run. A pointwise one treats
  each element alone, `.sum` adds up its results, and `Positions(x)` hands it each element's number.
- `family` names the kind of layer, by which a rule finds it.
- `replayable`, `overwrites`, `joins_inputs` and `needs_float32` opt in to ways of saving memory or keeping precision.
  None changes the mathematics. `core/function.py` describes them.
- `differentiating()` is true in a backward pass that is itself being differentiated.
- `widen` turns half precision into float32.
- The helpers of `core/layout.py` give a result the strides that PyTorch would give it, and change no value.
"""
