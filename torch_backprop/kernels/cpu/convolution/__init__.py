"""Convolution and its two gradients. `methods.py` chooses among the rest."""
