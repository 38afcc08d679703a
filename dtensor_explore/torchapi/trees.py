"""Walking the nested lists, tuples and dicts that hold a call's arguments."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

Tree = Any  # nested lists, tuples and dicts, with anything in them
Args = Sequence[Any]  # the positional arguments of a call
Kwargs = dict[str, Any]  # its keyword arguments, or all of them by name


def leaves(tree: Tree, opened: Callable[[Any], Any] | None = None) -> Iterator[Any]:
    """What nested lists, tuples and dicts hold. `opened` may first turn any node into one of those."""
    node = opened(tree) if opened else tree
    if isinstance(node, (list, tuple, dict)):
        for item in node.values() if isinstance(node, dict) else node:
            yield from leaves(item, opened)
    else:
        yield node


def tensors_in(tree: Tree) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def replace(tree: Tree, kind: Any, change: Callable[[Any], Any]) -> Any:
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


def result_leaves(result: Tree, by_name: bool = False) -> list[Any]:
    """What a call returns, also from inside dataclasses and other plain records.

    `by_name` sorts the keys, for results whose dicts may have been filled in different orders.
    """

    def opened(node: Any) -> Any:
        if isinstance(node, SimpleNamespace):
            node = vars(node)
        elif dataclasses.is_dataclass(node) and not isinstance(node, (type, Mapping)):
            node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        if isinstance(node, Mapping):
            return [node[key] for key in (sorted(node, key=str) if by_name else node)]
        return node

    return [result] if isinstance(result, torch.Tensor) else list(leaves(result, opened))


def in_name_order(result: Tree) -> Any:
    return result if result is None else result_leaves(result, by_name=True)


def outputs_in(result: Tree) -> list[torch.Tensor]:
    return [leaf for leaf in result_leaves(result) if isinstance(leaf, torch.Tensor)]


def numbers_in(result: Tree) -> list[Any]:
    return [leaf for leaf in result_leaves(result) if isinstance(leaf, (Number, np.bool_))]


def unreadable_in(result: Tree) -> list[str]:
    """The types of the results that cannot be compared."""
    known = (torch.Tensor, Number, np.bool_, str, type(None), torch.dtype, torch.device)
    return sorted({type(x).__name__ for x in result_leaves(result) if not isinstance(x, known)})
