"""Walking the nested lists, tuples and dicts that hold a call's arguments."""

from collections.abc import Callable, Iterator
from typing import Any

import torch


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def replace(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the tree in which `change` has been applied to every leaf of that kind."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, (list, tuple)):
        items = [replace(item, kind, change) for item in tree]
        if hasattr(tree, "_fields"):
            return type(tree)(*items)
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: replace(item, kind, change) for key, item in tree.items()}
    return tree
