"""Tools for looking at a model's backward pass. They work on any PyTorch model, converted or not."""
