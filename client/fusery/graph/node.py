"""A node is a primitive applied to other nodes."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, dataclass_transform

import numpy as np

from fusery.errors import FuseryError
from fusery.graph.spec import Array, DType, Shape, Spec
from fusery.sizes import Condition, Dim, is_open, substitute

PRIMITIVES: dict[str, type["Primitive"]] = {}

_PACKAGES = Path(__file__).parents[1], Path(np.__file__).parent
_LIBRARIES = *(f"{folder}{os.sep}" for folder in _PACKAGES), contextlib.__file__
_origin: ContextVar[str | None] = ContextVar("origin", default=None)
_made: ContextVar["Made | None"] = ContextVar("made", default=None)
_device: ContextVar[str] = ContextVar("device", default="")


class Primitive:
    """An operation. Its attributes are frozen fields, and calling it makes a node."""

    tag: ClassVar[str]  # its name in files and dumps
    distinct: ClassVar[bool] = False  # whether equal nodes still stand for different values
    raises: ClassVar[bool] = False  # whether a call may fail here, with an error that has its line
    sized: ClassVar[tuple[str, ...]] = ()  # the attributes that may hold open sizes
    version: ClassVar[int] = 1  # of the graph format that brought it
    bodies: tuple[Any, ...] = ()  # the graphs that a loop or a branch holds
    body_type: ClassVar[Any] = None  # their class

    @property
    def results(self) -> tuple[Spec, ...]:
        """The types of what a loop or a branch gives."""
        return ()

    def infer(self, *operands: Any, **_: Any) -> Spec:
        """The type of the result from those of the operands, or an error if they do not suit."""
        raise TypeError(f"{type(self).__name__} has no type rule")

    def evaluate(self, *operands: Any, **_: Any) -> Array:
        """The result, computed with NumPy. This is the definition of the primitive."""
        raise TypeError(f"{type(self).__name__} has no evaluation")

    def conditions(self, *operands: Any, **_: Any) -> Iterable[Condition]:
        """What the sizes must meet. `infer` refuses what never does; a call checks the rest."""
        return ()

    def open_sizes(self) -> list[int]:
        """Those in its attributes. Every other size in a graph follows from these."""
        found = (getattr(self, name) for name in self.sized)
        return [size for value in found for size in _sizes_in(value) if is_open(size)]

    def at(self, values: Mapping[Dim, int]) -> Self:
        """With numbers, or other sizes, in place of some dims."""
        if not (values and self.open_sizes()):
            return self
        changes = {name: _substituted(getattr(self, name), values) for name in self.sized}
        return replace(self, **changes)  # type: ignore[type-var]

    def __call__(self, *operands: "Node") -> "Node":
        where = current_origin()
        try:
            spec = self.infer(*[x.spec for x in operands])
        except FuseryError as error:
            error.where = error.where or where
            raise
        node = Node(self, operands, spec, where, _device.get())
        if (made := _made.get()) is not None:
            made.append(node)
        return node


def _sizes_in(attribute: Spec | Shape | int) -> Shape:
    if isinstance(attribute, Spec):
        return attribute.shape
    return attribute if isinstance(attribute, tuple) else (attribute,)


def _substituted(attribute: Spec | Shape | int, values: Mapping[Dim, int]) -> Spec | Shape | int:
    if isinstance(attribute, Spec):
        return attribute.at(values)
    sizes = tuple(substitute(size, values) for size in _sizes_in(attribute))
    return sizes if isinstance(attribute, tuple) else sizes[0]


P = TypeVar("P", bound=Primitive)


@dataclass_transform(frozen_default=True)
def primitive(cls: type[P]) -> type[P]:
    """Make a class a frozen dataclass and enter it in the table of primitives."""
    cls.tag = cls.__name__.lower()
    PRIMITIVES[cls.tag] = cls
    return dataclass(frozen=True)(cls)


Operand: TypeAlias = "Node | int | float | bool"


def _operator(fn: str, reflected: bool = False) -> Callable[["Node", Operand], "Node"]:
    def apply(self: "Node", other: Operand) -> "Node":
        return Node.binary(fn, other, self) if reflected else Node.binary(fn, self, other)

    return apply


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """One value. Nodes compare by identity; their operators broadcast but never promote."""

    op: Primitive
    operands: tuple["Node", ...]
    spec: Spec
    origin: str = ""  # the user's line or ONNX node, for messages only
    device: str = ""  # what runs it, once the compiler has placed it

    __array_ufunc__ = None  # so that `np.float32(2) * node` comes to __rmul__

    # What the operators call. `ops` sets them, since it needs the primitives, and they need us.
    unary: ClassVar[Callable[[str, "Node"], "Node"]]
    binary: ClassVar[Callable[[str, Operand, Operand], "Node"]]

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    def with_operands(self, operands: Iterable["Node"]) -> "Node":
        """This node over other operands of the same types."""
        new = tuple(operands)
        if new == self.operands:
            return self
        return Node(self.op, new, self.spec, self.origin, self.device)

    def __repr__(self) -> str:
        return f"<{self.op.tag} {self.spec}>"

    def __neg__(self) -> "Node":
        return Node.unary("neg", self)

    def __invert__(self) -> "Node":
        return Node.unary("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")


def topological(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that the roots need, operands first, in an order set by structure alone.
    With `enter`, the walk stops at the nodes for which it is false."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                if (enter is None or enter(node)) and node.operands:
                    stack.append((node, iter(node.operands)))
                    break
                order.append(node)
        else:
            order.append(stack.pop()[0])
    return order[:-1]


@contextmanager
def origin(where: str) -> Iterator[None]:
    """Attribute the nodes made in this block to `where`."""
    token = _origin.set(where)
    try:
        yield
    finally:
        _origin.reset(token)


@contextmanager
def on_device(device: str) -> Iterator[None]:
    """Place the nodes made in this block."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


class Made(list[Node]):
    """The nodes that a block made. Those of the blocks within it, which may not run, are apart."""

    def __init__(self) -> None:
        self.nested: list[Node] = []


@contextmanager
def collecting(made: Made | None = None) -> Iterator[Made]:
    """Gives a list of the nodes made in this block, or adds to one."""
    made, outer = Made() if made is None else made, _made.get()
    token, own, nested = _made.set(made), len(made), len(made.nested)
    try:
        yield made
    finally:
        _made.reset(token)
        if outer is not None:
            outer.nested += made[own:] + made.nested[nested:]


def made_so_far() -> int:
    return len(_made.get() or ())


def adopt(made: Made) -> None:
    """Count the nodes of a block that has ended as the present block's own."""
    if (outer := _made.get()) is not None:
        outer += made


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def current_origin() -> str:
    """What `origin` set, or else the nearest line of the user's code."""
    if (where := _origin.get()) is not None:
        return where
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
