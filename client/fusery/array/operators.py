"""Python's operators and ndarray's methods, each spelled as the NumPy function behind it."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fusery.array import recording
from fusery.array.table import call
from fusery.errors import ArgumentError, UnsupportedError
from fusery.graph.node import current_origin
from fusery.sizes import is_open

Method: TypeAlias = Callable[..., Any]


def _operate(ufunc: np.ufunc, *operands: Any) -> Any:
    for x in operands:
        declines = getattr(x, "__array_ufunc__", True) is None and not is_open(x)
        if x is None or isinstance(x, str) or declines:
            return NotImplemented
    if any(isinstance(x, list | tuple) for x in operands) and _is_pythons(ufunc, operands):
        return NotImplemented
    if len(operands) > ufunc.nin:
        raise UnsupportedError("pow() of a traced number takes no modulus", where=current_origin())
    return call(operator.call, ufunc, *operands)


def _is_pythons(ufunc: np.ufunc, operands: tuple[Any, ...]) -> bool:
    """Whether a list meets a number that does not make an array of it, as in `[x] * n`."""
    number: Any = next(x for x in operands if isinstance(x, Operators))
    repeats = ufunc is np.multiply and number.scalar and number.dtype.kind in "iu"
    return bool(number.weak or repeats)


def _forward(ufunc: np.ufunc) -> Method:
    return lambda *operands: _operate(ufunc, *operands)


def _equality(ufunc: np.ufunc) -> Method:
    def compare(self: Any, other: Any) -> Any:
        is_no_number = other is None or isinstance(other, str)
        if is_no_number and not self.scalar and recording.is_asked_by_user():
            return call(np.full_like, self, ufunc is np.not_equal, bool)
        return _operate(ufunc, self, other)

    return compare


def _binary(ufunc: np.ufunc) -> tuple[Method, Method, Method]:
    """An operator, its reflection and its in-place form."""

    def reflected(self: Any, other: Any) -> Any:
        return _operate(ufunc, other, self)

    def in_place(self: Any, other: Any) -> Any:
        return _operate(ufunc, self, other) if self.scalar else ufunc(self, other, out=self)

    return _forward(ufunc), reflected, in_place


def _method(function: Any) -> Method:
    return lambda *args, **kwargs: call(function, *args, **kwargs)


def _part(function: Any) -> property:
    def assign(self: Any, value: Any) -> None:
        if self.scalar:
            raise AttributeError("a number's parts cannot be set")
        if function is np.imag and self.dtype.kind != "c":
            raise ArgumentError("a real array has no imaginary part to set", where=current_origin())
        call(function, self)[...] = value

    return property(_method(function), assign)


def _one_or_many(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(sizes) == 1 else sizes


class Operators:
    __slots__ = ()

    __add__, __radd__, __iadd__ = _binary(np.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract)
    __mul__, __rmul__, __imul__ = _binary(np.multiply)
    __matmul__, __rmatmul__, __imatmul__ = _binary(np.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    __divmod__, __rdivmod__ = _binary(np.divmod)[:2]
    __pow__, __rpow__, __ipow__ = _binary(np.power)
    __lshift__, __rlshift__, __ilshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(np.right_shift)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    __lt__, __le__ = _forward(np.less), _forward(np.less_equal)
    __gt__, __ge__ = _forward(np.greater), _forward(np.greater_equal)
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __neg__, __pos__ = _forward(np.negative), _forward(np.positive)
    __abs__, __invert__ = _forward(np.absolute), _forward(np.invert)
    __getitem__, __setitem__ = _method(operator.getitem), _method(operator.setitem)

    all, any = _method(np.all), _method(np.any)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    argpartition, argsort = _method(np.argpartition), _method(np.argsort)
    astype, view = _method(np.astype), _method(np.ndarray.view)
    clip, round = _method(np.clip), _method(np.round)
    cumprod, cumsum = _method(np.cumprod), _method(np.cumsum)
    diagonal, dot, trace = _method(np.diagonal), _method(np.dot), _method(np.trace)
    max, min = _method(np.max), _method(np.min)
    mean, std, var = _method(np.mean), _method(np.std), _method(np.var)
    nonzero, searchsorted = _method(np.nonzero), _method(np.searchsorted)
    prod, sum = _method(np.prod), _method(np.sum)
    put, repeat, take = _method(np.put), _method(np.repeat), _method(np.take)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    conj = conjugate = _method(np.ndarray.conjugate)

    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    real, imag = _part(np.real), _part(np.imag)
    flat, strides = property(_method(np.ndarray.flat)), property(_method(np.ndarray.strides))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return call(np.reshape, self, _one_or_many(shape), **options)

    def transpose(self, *axes: Any) -> Any:
        return call(np.transpose, self, _one_or_many(axes) if axes else None)

    def choose(self, *choices: Any, **options: Any) -> Any:
        return call(np.choose, self, _one_or_many(choices), **options)

    def copy(self: Any, order: str = "C") -> Any:
        return self if self.scalar else call(np.copy, self, order or "C")

    def compress(self, condition: Any, *args: Any, **options: Any) -> Any:
        return call(np.compress, condition, self, *args, **options)

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = call(np.sort, self, *args, **kwargs)

    def relu(self) -> Any:
        """max(x, 0), with gradient 0 at 0."""
        return call(np.where, self <= 0, False, self)

    def __deepcopy__(self: Any, memo: object = None) -> Any:
        return self.copy("K")

    __copy__ = __deepcopy__

    def __contains__(self, value: Any) -> bool:
        return bool(call(np.any, self == value))
