"""Pooling: the maximum or the mean of each window."""
