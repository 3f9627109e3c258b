"""Reading autograd's graph, and telling which module made each part of it."""

from collections.abc import Iterable

from torch import Tensor
from torch.autograd.graph import Node

from torch_backprop.core import private

# Nodes that only alias, copy or cast. They say nothing about whose mathematics runs.
_PLUMBING = (
    *("AccumulateGrad", "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute", "TBackward"),
    *("Expand", "Slice", "Select", "Split", "Unbind", "AsStrided", "Alias", "Clone", "Copy", "ToCopy"),
)


def new_nodes(tensors: Iterable[Tensor], seen: set[Node]) -> list[Node]:
    """The nodes behind these tensors, last made first, as far back as those already seen. They join `seen`."""
    found, waiting = [], [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found


def is_plumbing(node: Node) -> bool:
    return type(node).__name__.startswith(_PLUMBING) and private.function_of(node) is None


def op_name(node: Node) -> str:
    return type(node).__name__.split("Backward")[0].removesuffix("Function")


def op_names(nodes: list[Node]) -> str:
    """In the order of the forward pass."""
    return ", ".join(dict.fromkeys(map(op_name, reversed(nodes))))
