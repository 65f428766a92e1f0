"""Stand-ins for NumPy, math and the like, which catch what NumPy's dispatch lets past."""

import functools
import heapq
import json
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fusery import sizes, trees
from fusery.array import Tensor, asarray, dispatch, erf, sizing, table
from fusery.array.convert import holds_arrays, provided, weak_type
from fusery.array.rules.ufuncs import as_size
from fusery.array.tensor import number, serialised
from fusery.array.tensor import traced as traced_size
from fusery.errors import DTypeError, UnsupportedError
from fusery.graph import complexes
from fusery.graph.spec import COMPLEX128, FLOAT64, INT64, SHORT_NAMES
from fusery.tracing import effects, session
from fusery.tracing.capture.containers import Outside
from fusery.tracing.capture.wrappers import Substitute, Wrapper, unwrapped
from fusery.tracing.effects import module_of
from fusery.tracing.flow import folds, kinds, lists

_SCALAR_TYPES = {dtype.type for dtype in SHORT_NAMES}
_JOINERS = {id(np.r_): np.hstack, id(np.c_): np.column_stack}
_GRIDS = (np.mgrid, np.ogrid, np.r_, np.c_)
_LIST_READERS = (np.block, np.histogramdd)  # to which a list is not the array of its items
_HEAP_WRITERS = (heapq.heappush, heapq.heappop, heapq.heappushpop, heapq.heapreplace, heapq.heapify)


def stand_in(value: Any) -> Any:
    """What a traced function is given in place of a library's function or object."""
    if value is complex:
        return _Complex(value)
    if isinstance(value, type):
        return NumPyFunction(value) if value in _SCALAR_TYPES or value is np.vectorize else value
    if isinstance(value, np.ufunc) and value.__name__ in _SCIPY:
        return Substitute(value, _SCIPY[value.__name__])
    if any(value is writer for writer in _HEAP_WRITERS):
        return _HeapWriter(value)
    if isinstance(value, np.ufunc) or any(value is grid for grid in _GRIDS):
        return NumPyFunction(value)
    module = module_of(value) if callable(value) else ""
    if value is json.dumps or value is warnings.warn:
        return Substitute(value, _dumps if value is json.dumps else _warn)
    if value is len:
        return Substitute(value, _length)
    if value is max or value is min:
        return _Extreme(value)
    if isinstance(value, np.vectorize) and _is_math(value.pyfunc) and not value.otypes:
        return _Vectorized(value)
    if _is_math(value):
        return _MathFunction(value)
    if module == "cmath" and value.__name__ in _CMATH:
        return _ComplexFunction(value)
    is_function = module.partition(".")[0] == "numpy" and isinstance(value, Hashable)
    return NumPyFunction(value) if is_function else value  # a polynomial is callable, too


def _length(x: Any, /) -> Any:
    """Python's own must give an int, which an open size is not."""
    if isinstance(x, lists.Rows):
        return x.length
    return x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x)


def _expit(x: Any) -> Any:
    x = asarray(x)
    x = x if x.dtype in (np.float32, np.float64) else x.astype(FLOAT64)
    small = np.exp(np.where(x > 0, -x, x))  # never overflows, so that the gradient is finite
    return np.where(x > 0, 1, small) / (1 + small)


_SCIPY = {"erf": erf, "expit": _expit}


def _dumps(obj: Any, **options: Any) -> str:
    if _has_tensors(obj):
        obj = trees.map_leaves(lambda x: serialised(x, "JSON") if isinstance(x, Tensor) else x, obj)
    return json.dumps(obj, **options)


def _warn(message: Any, category: Any = None, stacklevel: int = 1, *rest: Any, **more: Any) -> None:
    trace = session.current()
    effect = effects.Effect(effects.Purity.IO, "warns", "do that outside the function")
    if trace and trace.speculative:  # which may be traced again, and would then warn twice
        trace.use(effect)
    elif trace:
        trace.note_effect(effect)
    warnings.warn(message, category, stacklevel + 2, *rest, **more)  # past this and its stand-in
    if trace:
        trace.texts.shown()


class _HeapWriter(Wrapper):
    """These change a list without calling any of its methods."""

    def __call__(self, heap: Any, *rest: Any) -> Any:
        if isinstance(heap, Outside):
            heap._before_change(None, None)
        return self.__wrapped__(heap, *rest)


class NumPyFunction(Wrapper):
    """A function that sees tensors inside lists, and whose arrays are tensors too."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        real = self.__wrapped__
        args = tuple(map(unwrapped, args))
        if (trace := session.current()) and trace.listing.layouts:
            args = (lists.as_pythons if real in _LIST_READERS else lists.arrays_for_lists)(args)
        kwargs = {name: unwrapped(value) for name, value in kwargs.items()}
        if real is np.vectorize:
            return stand_in(real(*args, **kwargs))
        traced = holds_arrays([*args, *kwargs.values()])
        if isinstance(real, type) and traced:  # np.float32(x)
            x = asarray(args[0], real)
            return x if x.ndim else dispatch.fresh(x)
        if traced and isinstance(real, np.ufunc):
            return dispatch.call(np.ufunc.__call__, real, *args, **kwargs)
        if traced and isinstance(ufunc := getattr(real, "__self__", None), np.ufunc):
            return dispatch.call(getattr(np.ufunc, real.__name__), ufunc, *args, **kwargs)
        rule = table.RULES.get(real)
        if rule is not None and (traced or rule.creates):
            try:
                return dispatch.call(real, *args, **kwargs)
            except (DTypeError, UnsupportedError):
                if _has_tensors((args, kwargs)):
                    raise
        elif traced and _has_tensors((args, kwargs)):
            return dispatch.call(real, *args, **kwargs)
        return dispatch.as_literals(real(*args, **kwargs))

    def __getitem__(self, key: Any) -> Any:
        real, parts = self.__wrapped__, key if isinstance(key, tuple) else (key,)
        if not (any(map(_has_traced_end, parts)) or (id(real) in _JOINERS and holds_arrays(parts))):
            return dispatch.as_literals(real[key])
        arrays = [_spanned(part) if isinstance(part, slice) else part for part in parts]
        if id(real) not in _JOINERS:
            dtype = np.result_type(*[asarray(line).dtype for line in arrays])
            lines = [asarray(line, dtype) for line in arrays]
            grids = dispatch.call(np.meshgrid, *lines, sparse=real.sparse, indexing="ij")
            return lines[0] if key is parts[0] else grids if real.sparse else np.stack(grids)
        numbers = [part for part in arrays if weak_type(part)]
        dtype = np.result_type(*[asarray(x).dtype for x in arrays if not weak_type(x)], *numbers)
        return dispatch.call(_JOINERS[id(real)], [asarray(part, dtype) for part in arrays])

    def __getattr__(self, name: str) -> Any:
        real = self.__wrapped__
        if isinstance(real, type) and name == "dtype":  # which makes np.dtype accept this
            return np.dtype(real)
        if isinstance(real, type) and not name.startswith("__"):
            raise AttributeError(name)  # the rest belong to its instances
        value = getattr(real, name)
        return NumPyFunction(value) if callable(value) and not name.startswith("_") else value


def _has_traced_end(part: Any) -> bool:
    return isinstance(part, slice) and holds_arrays([part.start, part.stop])


def _spanned(part: slice) -> Any:
    """The numbers that a slice stands for in `np.r_` or `np.mgrid`."""
    if not _has_traced_end(part):
        return np.r_[part].tolist()
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):
        return dispatch.call(np.linspace, start, part.stop, int(abs(part.step)))
    return dispatch.call(np.arange, start, part.stop, part.step)


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in trees.flatten(value)[0])


class _Extreme(Wrapper):
    """The built-in max or min, which selects among traced scalars where it would have to branch."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        real = self.__wrapped__
        if kwargs or not args or (len(args) == 1 and isinstance(args[0], Tensor)):
            return real(*args, **kwargs)
        items = list(args[0] if len(args) == 1 else args)
        found: list[Any] = list(map(as_size, items))
        if found and None not in found:
            return traced_size(
                functools.reduce(sizes.maximum if real is max else sizes.minimum, found)
            )
        if not (items and all(map(kinds.is_number, items))):
            return real(items)
        return functools.reduce(functools.partial(folds.extreme, real is max), items)


def _whole_root(n: Any) -> Any:
    root = np.sqrt(n.astype(FLOAT64)).astype(INT64)  # which rounding may have made 1 too large
    return provided(n >= 0, root - (root * root > n), "isqrt() argument must be nonnegative")


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    allowed = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return (a == b) | (np.isfinite(a - b) & (abs(a - b) <= allowed))


_SAME_IN_NUMPY = """sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh
    cosh tanh asinh acosh atanh fabs fmod copysign pow degrees radians isnan isinf isfinite"""
_MATH: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "hypot": lambda *sides: np.hypot.reduce(asarray(sides)),
    "floor": lambda x: np.floor(x).astype(int),
    "ceil": lambda x: np.ceil(x).astype(int),
    "trunc": lambda x: np.trunc(x).astype(int),
    "erf": erf,
    "isclose": _is_close,
    "ldexp": lambda x, exponent: np.ldexp(x, exponent.astype(INT64)),
    "gcd": lambda *numbers: functools.reduce(np.gcd, numbers, 0),
    "lcm": lambda *numbers: functools.reduce(np.lcm, numbers, 1),
    "isqrt": _whole_root,
}
_OF_INTEGERS = ("gcd", "lcm", "isqrt")


def _is_math(value: Any) -> bool:
    return callable(value) and module_of(value) == "math" and value.__name__ in _MATH


def _in_float64(function: Any, args: Sequence[Any], **options: Any) -> Any:
    if function.__name__ in _OF_INTEGERS:
        if any(asarray(x).dtype.kind not in "biu" for x in args):
            raise TypeError(f"{function.__name__}() takes integers")
        return _MATH[function.__name__](*[asarray(x, INT64) for x in args])
    if function.__name__ in ("floor", "ceil", "trunc") and asarray(args[0]).dtype.kind in "iu":
        return asarray(args[0], INT64)  # which float64 might round
    return _MATH[function.__name__](*[asarray(x, FLOAT64) for x in args], **options)


class _MathFunction(Wrapper):
    def __call__(self, *args: Any, **options: Any) -> Any:
        if not _has_traced_number(args):
            return self.__wrapped__(*args, **options)
        result = _in_float64(self.__wrapped__, args, **options)
        if result.dtype == FLOAT64 and sizing.was_opened(result):
            sizing.assume(np.isfinite(result))  # where Python raises
        return _python_number(result)


def _python_number(x: Tensor) -> Tensor:
    return number(x.node)


def _has_traced_number(values: Iterable[Any]) -> bool:
    return any(isinstance(x, Tensor) and not x.shape for x in values)


def _complex(real: Any = 0.0, imag: Any = 0.0) -> Tensor:
    a, b = (asarray(x, COMPLEX128 if np.iscomplexobj(x) else FLOAT64) for x in (real, imag))
    x = a.real - b.imag if b.dtype == COMPLEX128 else a.real
    y = b.real + a.imag if a.dtype == COMPLEX128 else b.real
    return Tensor(complexes.from_parts(x.node, y.node))


class _Complex(NumPyFunction):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _has_traced_number([*args, *kwargs.values()]):
            return complex(*args, **kwargs)
        return _python_number(_complex(*args, **kwargs))


_SAME_FOR_COMPLEX = """sqrt exp log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    isnan isinf isfinite"""
_CMATH: dict[str, Callable[..., Any]] = {
    **{name: _MATH[name] for name in (*_SAME_FOR_COMPLEX.split(), "log")},
    "phase": np.angle,
    "polar": lambda z: (abs(z), np.angle(z)),
    "rect": lambda r, phi: _complex(r.real * np.cos(phi.real), r.real * np.sin(phi.real)),
}


class _ComplexFunction(Wrapper):
    def __call__(self, *args: Any) -> Any:
        if not _has_traced_number(args):
            return self.__wrapped__(*args)
        result = _CMATH[self.__wrapped__.__name__](*[asarray(x, COMPLEX128) for x in args])
        return trees.map_leaves(_python_number, result)


class _Vectorized(Wrapper):
    """`np.vectorize(math.erf)` and the like, which is how code without SciPy gets them."""

    def __call__(self, *args: Any) -> Any:
        return _in_float64(self.__wrapped__.pyfunc, args)
