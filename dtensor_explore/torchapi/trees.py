"""Walking the nested lists, tuples and dicts that hold a call's arguments."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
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


def result_leaves(result: Any, by_name: bool = False) -> list[Any]:
    """What a call returns, also from inside dataclasses and other plain records.

    `by_name` sorts the keys, for results whose dicts may have been filled in different orders.
    """
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, SimpleNamespace):
        result = vars(result)
    elif dataclasses.is_dataclass(result) and not isinstance(result, (type, Mapping)):
        result = {f.name: getattr(result, f.name) for f in dataclasses.fields(result)}
    if isinstance(result, Mapping):
        result = [result[key] for key in (sorted(result, key=str) if by_name else result)]
    if isinstance(result, (list, tuple)):
        return [leaf for item in result for leaf in result_leaves(item, by_name)]
    return [result]


def in_name_order(result: Any) -> Any:
    return result if result is None else result_leaves(result, by_name=True)


def outputs_in(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in result_leaves(result) if isinstance(leaf, torch.Tensor)]


def numbers_in(result: Any) -> list[Any]:
    return [leaf for leaf in result_leaves(result) if isinstance(leaf, (Number, np.bool_))]


def unreadable_in(result: Any) -> list[str]:
    """The types of the results that cannot be compared."""
    known = (torch.Tensor, Number, np.bool_, str, type(None), torch.dtype, torch.device)
    return sorted({type(x).__name__ for x in result_leaves(result) if not isinstance(x, known)})
