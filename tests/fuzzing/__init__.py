"""A differential fuzzer: whole programs, drawn by Hypothesis, run on stock PyTorch and on this library."""
