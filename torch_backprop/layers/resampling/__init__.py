"""Layers that move or mix pixels with fixed weights."""
