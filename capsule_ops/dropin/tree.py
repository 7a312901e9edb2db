"""Takes nested arguments and results apart, and puts them together again."""

from collections.abc import Iterator
from typing import Any

Skeleton = Any  # None for a leaf, or (container type, keys, the skeleton of each item)


def flatten(value: Any, leaves: list[Any]) -> Skeleton:
    """Appends the leaves of nested tuples, lists and dicts to `leaves`."""
    kind = type(value)
    if kind is dict:
        return dict, tuple(value), tuple([flatten(x, leaves) for x in value.values()])
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return kind, (), tuple([flatten(x, leaves) for x in value])
    leaves.append(value)
    return None


def unflatten(skeleton: Skeleton, leaves: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(leaves)
    kind, keys, parts = skeleton
    items = [unflatten(part, leaves) for part in parts]
    if kind is dict:
        return {key: items[place] for place, key in enumerate(keys)}
    return kind(items) if kind is tuple or kind is list else kind(*items)
