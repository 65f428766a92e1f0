"""The array that records what is done to it."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from fusery.array import lazy, pending, recording, table
from fusery.array.layout import Layout, strides_of
from fusery.array.memory import ArrayMemory, ArrayView, Read, Storage, Write
from fusery.array.operators import Operators
from fusery.errors import ArgumentError, UnsupportedError
from fusery.graph import ops
from fusery.graph.node import Node, current_origin
from fusery.graph.primitives import SizeValue
from fusery.graph.spec import INT64, Array, DType, Shape
from fusery.sizes import is_open

ESCAPED = "make the other array traced too, with fy.asarray(a), and use NumPy's functions on both"
POSITION = "a size, axis or position"
_STATIC = "if it is an argument, list that in static_argnums"
_BRANCH = (
    "test it with `if`, `while`, `and` or `or`, in a function whose source is in a file and that "
    f"is no generator; or use fy.cond, fy.while_loop or np.where; {_STATIC}"
)
_ELEMENTS = "use .any() or .all(), or np.where for `if`, & for `and`, | for `or`"
_NUMBER = f"keep it as an array (x.astype, NumPy's functions), and return it; {_STATIC}"
_INDEX = (
    "sizes, the ends of slices and the range of a `for` statement may be traced, but not axes, "
    "steps or places in a list: use an array for a list, and fy.while_loop in a function whose "
    f"source is in no file; {_STATIC}"
)


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """Something that an ndarray has and a tensor lacks."""


class Tensor(Operators):
    """An array whose operations are recorded, not run. NumPy's functions all accept it.

    A traced function is given these. Elsewhere `Tensor(a)` is lazy: it shares the memory of `a`,
    and `.numpy()` compiles and runs what has been recorded.
    """

    __slots__ = ("scalar", "storage", "weak")

    storage: Storage
    scalar: bool  # it stands for a NumPy scalar or a Python number, and so is immutable
    weak: bool  # it stands for a Python number, which takes the dtype of the array beside it

    def __init__(self, value: Any) -> None:
        given = value
        if not isinstance(value, Node):
            lazy_literal = recording.active.get() is None and not isinstance(traced(value), Tensor)
            value = table.call(np.asarray, np.asarray(value) if lazy_literal else value).node
        self._hold(ArrayMemory(value), scalar=False, weak=False)
        if isinstance(given, np.ndarray):
            self.storage.strides = strides_of(given)

    @staticmethod
    def over(storage: Storage, scalar: bool = False, weak: bool = False) -> "Tensor":
        tensor = object.__new__(Tensor)
        tensor._hold(storage, scalar, weak)
        return tensor

    def _hold(self, storage: Storage, scalar: bool, weak: bool) -> None:
        self.storage, self.scalar, self.weak = storage, scalar, weak
        if recording.active.get() is None and isinstance(storage, ArrayMemory):
            pending.add(storage)

    def viewed(self, read: Read, write: Write | None, strides: Shape | None) -> "Tensor":
        return Tensor.over(ArrayView(self.storage, read, write, strides))

    @property
    def node(self) -> Node:
        """The graph node that holds this array's present value."""
        return self.storage.node

    @property
    def shape(self) -> Shape:
        """Rules get the node's own sizes. To all other code, an open one is a traced int."""
        spec = self.storage.value.spec
        if spec.is_open and not recording.is_asked_by_rule():
            return tuple(map(traced, spec.shape))
        return spec.shape

    @shape.setter
    def shape(self, new: Any) -> None:
        memory, trace = self.storage.memory, recording.active.get()
        view = self.reshape(new)
        # It is no argument, and no loop or branch has to take this back.
        is_own = trace and not self.scalar and memory.born > trace.last_scope
        if not is_own or view.storage.memory is not memory or type(self) is not Tensor:
            problem = "this array's shape cannot be set here"
            error = UnsupportedAttributeError(problem, hint="use .reshape", where=current_origin())
            raise recording.limit(error)
        self.storage = view.storage

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.storage.strides)

    @property
    def dtype(self) -> DType:
        return self.storage.value.spec.dtype

    @property
    def ndim(self) -> int:
        return self.storage.value.spec.ndim

    @property
    def size(self) -> int:
        size = self.storage.value.spec.size
        return size if recording.is_asked_by_rule() else cast(int, traced(size))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return cast(int, traced(self.storage.value.spec.nbytes))

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("an array without axes has no length", where=current_origin())
        if is_open(self.shape[0]):
            need = "a loop over it, or len() outside traced code,"
            raise recording.limit(recording.needs_number(self.shape[0], need))
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return table.call(getattr(np.ufunc, method), ufunc, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return table.call(function, *args, **kwargs)

    def numpy(self) -> Array:
        """Compile and run what has been recorded."""
        return lazy.concrete(self.node, ".numpy()", "return the array instead")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        value = lazy.concrete(self.node, "a NumPy array that is not traced", ESCAPED)
        return np.array(value, dtype, copy=copy)

    def _number(self, need: str, hint: str) -> Any:
        if self.size != 1:
            raise ArgumentError(
                f"{need} needs one element, not {self.node.spec}", hint=hint, where=current_origin()
            )
        return lazy.concrete(self.node, need, hint).item()

    def __bool__(self) -> bool:
        if self.weak and isinstance(self.node.op, SizeValue):
            return bool(self != 0)  # which its bounds may decide
        return bool(self._number("a branch", _BRANCH if self.size == 1 else _ELEMENTS))

    def __float__(self) -> float:
        return float(self._number("a Python float", _NUMBER))

    def __complex__(self) -> complex:
        return complex(self._number("a Python complex", _NUMBER))

    def __int__(self) -> int:
        return int(self._number("a Python int", _NUMBER))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise ArgumentError(f"{self.node.spec} is not an integer", where=current_origin())
        return int(self._number(POSITION, _INDEX))

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None and self.scalar and recording.is_left_to_program(self.node):
            whole = self if self.dtype.kind in "biu" else table.call(np.round, self)
            return number(ops.cast(whole.node, INT64))
        if digits is None or self.weak or recording.active.get() is None:
            # Python's own rounding is decimal, and gives an int.
            return round(self._number("round()", f"use np.round; {_STATIC}"), digits)
        return self.round(digits)

    def __hash__(self) -> int:
        if not self.scalar:
            raise ArgumentError("an array cannot be a key", where=current_origin())
        return hash(self._number("a key", _STATIC))

    def item(self, *index: Any) -> Any:
        if index:
            return (self.ravel() if len(index) == 1 else self)[index].item()
        is_single = self.node.spec.size == 1 and self.dtype != np.uint64
        if is_single and recording.meets_control() and recording.is_left_to_program(self.node):
            dtype = np.dtype(type(np.zeros((), self.dtype).item()))
            return number(ops.cast(ops.reshape(self.node, ()), dtype))
        return self._number(".item()", _NUMBER)

    def tolist(self) -> Any:
        return lazy.concrete(self.node, ".tolist()", _NUMBER).tolist()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """To traced code, and so to `isinstance` in any library, the class that it stands for."""
        return type(example_of(self) if recording.is_asked_by_user() else self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(type(example_of(self)), name):
            is_function = not name.startswith("_") and callable(vars(np).get(name))
            advice = f": write np.{name}(x)" if is_function else ""
            raise AttributeError(f"an array has no attribute '{name}'{advice}")
        hint = f"use it on the result, outside the function; {_STATIC}"
        problem = f"a traced {'number' if self.weak else 'array'} has no .{name}"
        raise recording.limit(UnsupportedAttributeError(problem, hint=hint, where=current_origin()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if recording.active.get() is None:
            return super().__reduce_ex__(protocol)
        return operator.getitem, ([serialised(self, "pickle")], 0)

    def __bytes__(self) -> bytes:
        return bytes(serialised(self, "bytes()"))

    def __format__(self, style: str) -> str:
        if recording.active.get() is None and not self.shape:
            return format(self.numpy().item(), style)
        return self._text(lambda value: format(value, style))

    def __str__(self) -> str:
        return self._text(str)

    def __repr__(self) -> str:
        return self._text(repr)

    def _text(self, render: Callable[[Any], str]) -> str:
        value = in_text(self)
        return f"Tensor({self.storage.value.spec})" if value is self else render(value)


def traced(size: Any) -> Any:
    """An open size as a traced Python int, whose `==` cannot lie. All else stays as it is."""
    return number(ops.constant(size)) if is_open(size) else size


def number(node: Node) -> Tensor:
    """A node without axes as a traced Python number."""
    return Tensor.over(ArrayMemory(node), scalar=True, weak=True)


def _as_given(tensor: Tensor, value: Array) -> Any:
    """A value in the class that a tensor stands for: ndarray, a NumPy scalar or a Python number."""
    return value.item() if tensor.weak else value[()] if tensor.scalar else value


def example_of(tensor: Tensor) -> Any:
    """Zeros of the shape, dtype and class that a tensor stands for. An open size counts as 1."""
    shape = [1 if is_open(size) else size for size in tensor.shape]
    return _as_given(tensor, np.broadcast_to(np.zeros((), tensor.dtype), shape))


def in_text(x: Any) -> Any:
    """A tensor's value, if the trace can make text of it. Otherwise `x` itself."""
    trace = recording.active.get()
    value = trace.value_for_text(x.node) if trace and isinstance(x, Tensor) else None
    return x if value is None else _as_given(x, np.asarray(value))


def serialised(tensor: Tensor, need: str) -> Any:
    """The same where nothing can stand in for the value."""
    value = in_text(tensor)
    return (
        _as_given(tensor, lazy.concrete(tensor.node, need, _NUMBER)) if value is tensor else value
    )
