"""Winograd convolution. `transforms.py` has the mathematics."""
