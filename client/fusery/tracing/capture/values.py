"""The stand-in for each kind of value."""

import contextvars
import functools
import inspect
import weakref
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from fusery.array import Tensor, lazy
from fusery.array.tensor import traced
from fusery.errors import DTypeError
from fusery.graph.graph import input_of
from fusery.graph.spec import SHORT_NAMES, Array, Spec
from fusery.sizes import Dim, OpenSize
from fusery.tracing import effects, ownership
from fusery.tracing.capture import classes, containers, holders, libraries, objects, opaque
from fusery.tracing.capture.functions import Functions, Module, Namespace
from fusery.tracing.capture.questions import Questions
from fusery.tracing.capture.rebinder import Rebinder
from fusery.tracing.capture.wrappers import Effectful, Substitute, Wrapper
from fusery.tracing.guards import Numbers, Provenance, Role
from fusery.tracing.session import Session

_IMMUTABLE = (bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
_MAPPINGS = (MappingProxyType, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_ROLELESS = (FunctionType, *holders.KINDS)  # what these hold is captured, wherever they are found


class Values(Rebinder):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.questions = Questions(self)
        self.functions = Functions(self, self.questions)
        self._seen: dict[tuple[int, Role], tuple[Provenance, Any, Any]] = {}
        self._library: dict[int, tuple[Any, Any]] = {}

    def entry_point(self, function: Any) -> Any:
        """The function to trace. If it is in an installed package, so may its helpers be."""
        inner: Any = function.func if isinstance(function, functools.partial) else function
        code = getattr(inner, "__code__", None) or getattr(inner.__call__, "__code__", None)
        if code and (package := ownership.installed_package(code.co_filename)):
            self.own_packages.add(package)
        return self.rebind(function, self.guards.fixed(function))

    def rebind(self, value: Any, source: Provenance) -> Any:
        if isinstance(value, _IMMUTABLE) or value is None:
            return self._immutable(value, source)
        if isinstance(value, OpenSize):
            return self._size(value, source)
        if classes.is_made_here(value) or isinstance(value, containers.Outside | Wrapper):
            return value
        role = _role_of(value, source)
        # The same array may be passed twice in one call and not in the next.
        if role is not Role.ARGUMENT and (id(value), role) in self._seen:
            return self._again(value, source, role)
        result = self._stand_in(value, source)
        if isinstance(value, tuple | frozenset):
            self.note_origin(result, value, source)
        else:
            self.remember(value, source, result)
        return result

    def remember(self, value: Any, source: Provenance, stand_in: Any) -> None:
        self._seen[id(value), _role_of(value, source)] = source, stand_in, value
        if self.session.reusable or not isinstance(stand_in, Tensor):  # a graph's inputs differ
            self.note_origin(stand_in, value, source)

    def _again(self, value: Any, source: Provenance, role: Role) -> Any:
        first, stand_in, _ = self._seen[id(value), role]
        self.guards.require_alias(source, first)
        return stand_in

    def _stand_in(self, value: Any, source: Provenance) -> Any:
        guards, kind = self.guards, type(value)
        if isinstance(value, Spec) and source.role is not Role.CAPTURED:
            return self._spec(value, source)
        if isinstance(value, Tensor):
            return self._tensor(value, source)
        if isinstance(value, np.ndarray) or _is_foreign_array(value):
            return self._array(value, source)
        if isinstance(value, tuple):
            return self._tuple(value, source)
        if isinstance(value, frozenset):
            return self._frozenset(value, source)
        if isinstance(value, containers.KINDS):
            return containers.stand_in(value, source, self)
        if kind in _MAPPINGS:
            guards.require_type(source, value)
            items = self.rebind(dict(value), guards.converted(source, dict))
            return MappingProxyType(items) if kind is MappingProxyType else items
        if isinstance(value, FunctionType):
            return self._function(value, source)
        if kind.__module__.startswith("numba.") and hasattr(value, "py_func"):  # as @njit gives
            guards.require_identity(source, value)
            return self.rebind(value.py_func, guards.fixed(value.py_func, source.name))
        if isinstance(value, MethodType | BuiltinMethodType) and _is_bound_to_object(value):
            return self._method(value, source)
        if isinstance(value, holders.KINDS):
            return holders.copy(value, source, self)
        if objects.has_stand_in(kind, self):
            guards.require_type(source, value)
            return objects.stand_in(value, source, self)
        guards.require_identity(source, value)
        if isinstance(value, functools.singledispatchmethod):
            return holders.SingleDispatch(value, self.questions)
        if isinstance(value, type) and classes.has_twin(value, self):
            return classes.twin(value, self)
        if not effects.effect_of(value, source.name):
            opaque.require_unchanged(value, self)
        return self.from_library(value, source.name)

    def from_library(self, value: Any, name: str) -> Any:
        if isinstance(value, (*_IMMUTABLE, frozenset)) or value is None:
            return value
        if id(value) not in self._library:
            if isinstance(value, ModuleType):
                result: Any = Module(value, self, lambda: self.functions.namespace(vars(value)))
            elif effect := effects.effect_of(value, name):
                result = Effectful(value, effect, self.session)
            else:
                result = self.questions.stand_ins.get(id(value)) or libraries.stand_in(value)
            self._library[id(value)] = value, result
            self.note_origin(result, value)
        return self._library[id(value)][1]

    def _immutable(self, value: Any, source: Provenance) -> Any:
        if not self._is_input(value, source):
            return self._constant(value, source)
        self.guards.require_type(source, value)
        array, converted = np.asarray(value), self.guards.converted(source, np.asarray)
        tensor = self.session.add_input(converted, Spec((), array.dtype), array, scalar=True)
        tensor.weak = not isinstance(value, np.generic)
        if self.session.reusable:
            self.note_origin(tensor, value, source)
        return tensor

    def _constant(self, value: Any, source: Provenance) -> Any:
        is_users_tuple = isinstance(value, tuple) and self.is_users(type(value))
        if is_users_tuple or getattr(value, "__dict__", None):  # as a member of an IntEnum has
            self.guards.require_identity(source, value)
            opaque.require_unchanged(value, self)
        else:
            self.guards.require_same(source, value)
            opaque.require_unchanged(type(value), self)
            if hasattr(value, "__dict__"):
                self.guards.require_names(self.guards.attribute(source, "__dict__"), ())
        return value

    def _is_input(self, value: Any, source: Provenance) -> bool:
        if isinstance(value, np.generic):
            is_number, is_float = value.dtype in SHORT_NAMES, isinstance(value, np.inexact)
        elif type(value) is bool:
            # jit compiles for both values, so that a flag may choose a branch. A graph cannot.
            is_number, is_float = not self.session.reusable, False
        else:
            is_float = type(value) in (float, complex)
            is_number = is_float or (type(value) is int and -(2**63) <= value < 2**63)
        if source.role is not Role.CAPTURED and source.name in self.session.compiled_in:
            return False
        if source.numbers is Numbers.CHANGING and is_float and is_number:
            self.session.floats[source.name] = value
            return bool(self.session.floats_seen.get(source.name, value) != value)
        if isinstance(value, np.generic) and source.role is not Role.CAPTURED:
            return is_number
        if source.numbers is Numbers.FLOATS:
            return is_float
        return is_number and source.numbers is Numbers.ALL

    def _size(self, size: int, source: Provenance) -> Any:
        self.guards.require_same(source, size)
        if isinstance(size, Dim) and source.role is not Role.CAPTURED:
            return self.session.add_size(source, size)
        return traced(size)

    def _spec(self, spec: Spec, source: Provenance) -> Tensor:
        self.guards.require_same(source, spec)
        return self.session.add_input(source, spec, None)

    def _array(self, value: Any, source: Provenance) -> Any:
        from fusery.runtime import as_array

        if isinstance(value, np.matrix) or hasattr(value, "mask"):
            raise DTypeError(
                f"'{source.name}' is a {type(value).__name__}, which cannot be traced",
                hint="pass a plain array",
            )
        if type(value) is not np.ndarray:
            self.guards.require_type(source, value)
            source, value = self.guards.converted(source, as_array), as_array(value)
        return self._input(value, source)

    def _input(self, array: Array, source: Provenance) -> Any:
        try:
            spec = Spec(array.shape, array.dtype)
        except DTypeError as error:
            if source.role is not Role.CAPTURED:
                error.where = f"argument '{source.name}'"
                raise
            before, copy = array.copy(), array.copy()  # such as a list of names
            self.guards.require_same(source, before)
            if array.dtype == object:
                opaque.require_unchanged(before, self)
            self.watch(source, lambda: copy.tobytes() != before.tobytes())
            return copy
        return self.session.add_input(source, spec, array)

    def _tensor(self, tensor: Tensor, source: Provenance) -> Any:
        inputs = lazy.inputs_of([tensor.node])
        if any(node in self.session.entries or not input_of(node).lazy for node in inputs):
            self.guards.require_identity(source, tensor)
            return tensor
        self.guards.require_type(source, tensor)
        array = contextvars.Context().run(tensor.numpy)  # as if outside this trace
        return self._input(array, self.guards.converted(source, Tensor.numpy))

    def _tuple(self, value: tuple[Any, ...], source: Provenance) -> Any:
        kind: Any = type(value)
        if kind is not tuple and not hasattr(kind, "_fields"):
            return self._constant(value, source)
        self.guards.require("type({0}) is {1} and len({0}) == {2}", source, kind, len(value))
        items = [self.rebind(x, self.guards.item(source, i)) for i, x in enumerate(value)]
        result: Any = tuple.__new__(kind if kind is tuple else classes.twin(kind, self), items)
        if hasattr(value, "__dict__"):
            self.copy_attributes(value, result, source)
        return result

    def _frozenset(self, value: frozenset[Any], source: Provenance) -> Any:
        self.guards.require_type(source, value)
        items = containers.keys_of(value, source, self)
        is_plain = all(a is b for a, b in zip(items, value))
        return value if is_plain else frozenset.__new__(type(value), items)

    def _function(self, function: FunctionType, source: Provenance) -> Any:
        if isinstance(function.__globals__, Namespace):  # a copy, or made by one
            return function
        if self._is_users(function):
            # Reloading a module, as IPython does, gives its functions new code in place.
            same = "{0}.__code__ is {2} and ({0} is {1} or same_code({0}, {1}))"
            self.guards.require(same, source, function, function.__code__)
            self.guards.require_distinct(source, function.__code__)
            return self.functions.copy(function, source)
        self.guards.require_identity(source, function)
        if hasattr(function, "dispatch") and hasattr(function, "registry"):
            return Substitute(function, functools.partial(self._dispatch_by_class, function))
        if self._is_users(inspect.unwrap(function)):
            return self.functions.rewrap(function, source)
        return self.from_library(function, source.name)

    def _dispatch_by_class(self, function: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        """functools.singledispatch, by the class that the first argument stands for."""
        return self.questions.implementation(function, first)(first, *args, **kwargs)

    def _is_users(self, function: Any) -> bool:
        code = getattr(function, "__code__", None)
        return code is not None and ownership.is_users_file(code.co_filename, self.own_packages)

    def _method(self, method: Any, source: Provenance) -> Any:
        self.guards.require_type(source, method)
        if effects.effect_of(method, source.name):
            self.guards.require("{0} == {1}", source, method)
            return self.from_library(method, source.name)
        if (id(method.__self__), source.role) in self._seen:  # as in `self.act = self.relu`
            place = self.guards.attribute(source, "__self__")
            owner = self._again(method.__self__, place, source.role)
        else:
            owner = self.part(method, source, "__self__")
        if isinstance(method, MethodType):
            return MethodType(self.part(method, source, "__func__"), owner)
        return getattr(owner, self.part(method, source, "__name__"))


def _role_of(value: Any, source: Provenance) -> Role:
    return Role.CAPTURED if isinstance(value, _ROLELESS) else source.role


def _is_bound_to_object(method: Any) -> bool:
    return method.__self__ is not None and not isinstance(method.__self__, ModuleType)


def _is_foreign_array(value: Any) -> bool:
    """A torch tensor, a memoryview or the like."""
    kind = type(value)
    return kind is memoryview or hasattr(kind, "__dlpack__") or kind.__module__ == "array"
