"""Nested lists, tuples and dicts of arrays, taken apart and put back together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

_KINDS: dict[str, type | None] = {
    "leaf": None,
    "none": type(None),
    "tuple": tuple,
    "list": list,
    "dict": dict,
}


@dataclass(frozen=True, slots=True)
class Tree:
    """The nesting of a value, without its leaves."""

    kind: type | None = None  # None for a leaf
    children: tuple["Tree", ...] = ()
    keys: tuple[Any, ...] = ()

    @property
    def size(self) -> int:
        return 1 if self.kind is None else sum(child.size for child in self.children)

    def paths(self, prefix: str = "") -> Iterator[str]:
        """A dotted name for each leaf, such as `layers.0.weight`."""
        if self.kind is None:
            yield prefix
        for key, child in zip(self.keys or range(len(self.children)), self.children):
            yield from child.paths(f"{prefix}.{key}" if prefix else str(key))

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        rest = iter(leaves)
        if self.kind is None:
            return next(rest)
        if self.kind is type(None):
            return None
        items = [child.unflatten(rest) for child in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, items))
        return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)

    def to_data(self) -> Any:
        """The JSON form, in which a named tuple is a plain one."""
        name = next((name for name, kind in _KINDS.items() if kind is self.kind), "tuple")
        return [name, [child.to_data() for child in self.children], list(self.keys)]

    @staticmethod
    def from_data(data: Any) -> "Tree":
        name, children, keys = data
        if len(keys) != (len(children) if name == "dict" else 0):
            raise ValueError("a dict needs one key for each child")
        if not all(isinstance(key, str | int) for key in keys):
            raise ValueError("keys must be strings or integers")
        return Tree(_KINDS[name], tuple(map(Tree.from_data, children)), tuple(keys))


LEAF = Tree()


def flatten(value: Any) -> tuple[list[Any], Tree]:
    """The leaves of a value, and its nesting. Dicts keep their own order."""
    leaves: list[Any] = []

    def visit(item: Any) -> Tree:
        if item is None:
            return Tree(type(None))
        if isinstance(item, dict):
            return Tree(dict, tuple(map(visit, item.values())), tuple(item))
        if isinstance(item, list | tuple):
            return Tree(type(item), tuple(map(visit, item)))
        leaves.append(item)
        return LEAF

    return leaves, visit(value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    leaves, tree = flatten(value)
    return tree.unflatten(map(function, leaves))
