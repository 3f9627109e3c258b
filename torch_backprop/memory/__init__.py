"""What is kept for backward: recipes in place of tensors, masks as bits, and a pool of buffers."""

from torch_backprop.core import extensions
from torch_backprop.memory import policy

extensions.memory = policy
