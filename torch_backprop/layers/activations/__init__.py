"""Activations. All but softmax and GLU act on each element alone, so dx = dy f'(x)."""
