"""Sizes that are known only at run time, as polynomials with bounds.

Equal polynomials are spelled alike, so `==` compares spellings: `n == 1` is false even where n may
be 1. An order, as in `n < 8`, is decided by the bounds, or else is an error. Traced code never sees
these objects, but traced integers, for which both are errors.
"""

import keyword
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from fusery.errors import ArgumentError, OpenSizeError, ShapeError
from fusery.sizes.effort import remembered, spend

LARGEST = 2**48  # of a bound, which leaves room in an int64 for sums of sizes in bytes
_MOST_TERMS, _MOST_FACTORS = 256, 32
_PROOF_STEPS = 150

Factors: TypeAlias = tuple["Atom", ...]
Terms: TypeAlias = dict[Factors, int]  # the coefficient of each product

if TYPE_CHECKING:
    _Number = int  # an open size stands wherever a size does, and raises where it cannot
else:
    _Number = object


def _arithmetic(function: Callable[[int, int], Any]) -> tuple[Any, Any]:
    """An operator and its reflection, for integers of any kind."""
    function = remembered(function)

    def forward(a: int, b: Any) -> Any:
        return function(a, as_size(b)) if _is_integer(b) else NotImplemented

    def reflected(b: int, a: Any) -> Any:
        return function(as_size(a), b) if _is_integer(a) else NotImplemented

    return forward, reflected


class OpenSize(_Number):
    """The base of a `Dim` and of all that arithmetic makes of one."""

    __array_ufunc__ = None  # so that `np.int64(2) * n` comes to __rmul__

    def _identify(self, key: tuple[Any, ...], terms: Terms, dims: Iterable["Dim"]) -> None:
        self.key, self._hash, self.terms, self.dims = key, hash(key), terms, frozenset(dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenSize) and self.key == other.key

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: object) -> "OpenSize":
        return self

    def __index__(self) -> int:
        raise OpenSizeError(f"the size {self} is known only at run time, and its number is needed")

    __add__, __radd__ = _arithmetic(lambda a, b: _sum([*terms(a).items(), *terms(b).items()]))
    __sub__, __rsub__ = _arithmetic(lambda a, b: a + b * -1)
    __mul__, __rmul__ = _arithmetic(lambda a, b: _product(a, b))
    __floordiv__, __rfloordiv__ = _arithmetic(lambda a, b: _floor_divide(a, b))
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b))
    __le__, __ge__ = _arithmetic(lambda a, b: _decide(b - a, a, "<=", b))
    __lt__, __gt__ = _arithmetic(lambda a, b: _decide(b - a - 1, a, "<", b))

    def __neg__(self) -> int:
        return cast(int, self * -1)

    def __abs__(self) -> int:
        return maximum(self, -self)


class Atom(OpenSize):
    """A factor of a polynomial."""

    range: tuple[int, int]
    depth = 0


class Dim(Atom):
    """A size that each call chooses, from `min` to `max`."""

    source: Any = None  # the node that defines it, if it depends on data
    is_guessed = False  # whether nothing in the data gave its bound
    serial = 0  # larger for one that was defined later

    def __init__(self, name: str, max: int, min: int = 1) -> None:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or (
            keyword.iskeyword(name)
        ):
            raise ArgumentError(
                f"{name!r:.60} cannot name a size",
                hint="name it as you would a variable, in ASCII letters, digits and _",
            )
        plain = all(_is_integer(n) and not isinstance(n, OpenSize | bool) for n in (min, max))
        if not (plain and 0 <= min <= max <= LARGEST):
            raise ArgumentError(
                f"the size {name} cannot go from {min!r:.30} to {max!r:.30}",
                hint="give whole numbers, with 0 <= min <= max <= 2**48",
            )
        self.name, self.min, self.max = name, int(min), int(max)
        self.range = self.min, self.max
        self._identify((1, len(name), name, self.min, self.max), {}, ())
        self.terms, self.dims = {(self,): 1}, frozenset([self])

    def __reduce__(self) -> tuple[Any, ...]:
        return Dim, (self.name, self.max, self.min)

    def __repr__(self) -> str:
        return self.name


class Applied(Atom):
    """`min(a, b)`, `max(a, b)`, or `a // b`, in which a b of 0 counts as 1."""

    def __init__(self, fn: str, a: int, b: int) -> None:
        self.fn, self.a, self.b = fn, a, b
        self.depth = 1 + max((atom.depth for atom in (*_atoms(a), *_atoms(b))), default=0)
        (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
        if fn == "//":
            corners = [x // max(y, 1) for x in (a_low, a_high) for y in (b_low, b_high)]
            self.range = min(corners), max(corners)
        else:
            pick = min if fn == "min" else max
            self.range = pick(a_low, b_low), pick(a_high, b_high)
        self._identify((2, fn, _key(a), _key(b)), {}, dims_in([a, b]))
        self.terms = {(self,): 1}

    def __reduce__(self) -> tuple[Any, ...]:
        return Applied, (self.fn, self.a, self.b)

    def __repr__(self) -> str:
        if self.fn != "//":
            return f"{self.fn}({self.a}, {self.b})"
        return " // ".join(
            str(x) if isinstance(x, int | Dim) else f"({x})" for x in (self.a, self.b)
        )


class Polynomial(OpenSize):
    """Its terms are in falling order, so the first one says how it grows."""

    def __init__(self, terms: Terms) -> None:
        key = 3, *((tuple(x.key for x in factors), count) for factors, count in terms.items())
        self._identify(key, terms, dims_in(atom for factors in terms for atom in factors))

    def __reduce__(self) -> tuple[Any, ...]:
        return Polynomial, (self.terms,)

    def __repr__(self) -> str:
        text = ""
        for factors, count in sorted(self.terms.items(), key=lambda term: term[1] < 0):
            alone = len(factors) == 1 and (count == 1 or (count == -1 and text))
            words = [str(abs(count))] * (abs(count) != 1 or not factors)
            words += [f"({x})" if _is_quotient(x) and not alone else str(x) for x in factors]
            text += (" - " if count < 0 else " + ") + " * ".join(words)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


def is_open(size: object) -> bool:
    return isinstance(size, OpenSize)


def as_size(value: Any) -> int:
    """A Python int, from any kind of integer, or the open size that it is."""
    return value if isinstance(value, OpenSize) else operator.index(value)


def dims_in(sizes: Iterable[int]) -> list[Dim]:
    """Each once, in order of appearance."""
    found = [sorted(x.dims, key=_key) for x in sizes if isinstance(x, OpenSize)]
    return list(dict.fromkeys(dim for dims in found for dim in dims)) if found else []


def terms(size: int) -> Terms:
    return size.terms if isinstance(size, OpenSize) else {(): size} if size else {}


def substitute(size: int, values: Mapping[Dim, int]) -> int:
    """The size with numbers, or other sizes, in place of some of its dims."""
    match size:
        case Dim():
            return values.get(size, size)
        case Applied(fn=fn, a=a, b=b):
            return FUNCTIONS[fn](substitute(a, values), substitute(b, values))
        case Polynomial():
            return sum(
                math.prod((substitute(x, values) for x in factors), start=count)
                for factors, count in size.terms.items()
            )
    return size


def minimum(a: int, b: int) -> int:
    if always(b - a):
        return a
    return b if always(a - b) else Applied("min", *sorted((a, b), key=_key, reverse=True))


def maximum(a: int, b: int) -> int:
    if always(a - b):
        return a
    return b if always(b - a) else Applied("max", *sorted((a, b), key=_key, reverse=True))


def divide(a: int, b: int) -> tuple[int, int]:
    """Long division: a is `quotient * b + rest`, with no new function in either.

    For numbers this is `divmod`. For open sizes the rest need not lie below b.
    """
    if not (is_open(a) or is_open(b)):
        return divmod(a, b)
    return _long_division(a, b)


@remembered
def _long_division(a: int, b: int) -> tuple[int, int]:
    divisor, coefficient = next(iter(terms(b).items()))
    quotient = rest = 0
    while a != 0:
        factors, count = next(iter(terms(a).items()))
        others = _without(factors, divisor)
        times = 0 if others is None else _sum([(others, count // coefficient)])
        left = _sum([(factors, count if others is None else count % coefficient)])
        quotient, rest, a = quotient + times, rest + left, a - times * b - left
    return quotient, rest


def bounds(size: int) -> tuple[int, int]:
    """Numbers between which a size always lies. They are seldom far from the tightest."""
    return _bounds(size) if is_open(size) else (size, size)


def largest(size: int) -> int:
    return bounds(size)[1] if isinstance(size, OpenSize) else size


def always(size: int) -> bool:
    """Whether the bounds show that a size is never negative."""
    return (_least(size) if is_open(size) else size) >= 0


def _floor_divide(a: int, b: int) -> int:
    if not (is_open(a) or is_open(b)):
        return a // b
    if b == 0:
        raise ShapeError(f"cannot divide the size {a} by 0")
    quotient, rest = divide(a, b)
    if rest == 0:
        return quotient
    if not always(b):
        return _floor_divide(-a, -b) if b < 0 else a // operator.index(b)
    if not is_open(b):
        common = math.gcd(b, *(count for factors, count in terms(rest).items() if factors))
        rest, b = divide(rest, common)[0], b // common
        for factors, count in terms(rest).items():
            # (x // j + y) // k is (x + j * y) // (j * k), which keeps a network's sizes flat.
            if count == 1 and len(factors) == 1 and _is_quotient(inner := factors[0]):
                assert isinstance(inner, Applied)
                if not is_open(inner.b):
                    flat = inner.a + inner.b * (rest - inner)
                    return quotient + _floor_divide(flat, inner.b * b)
    if always(rest) and always(b - rest - 1):
        return quotient
    atom = Applied("//", rest, b)
    return quotient + (atom.range[0] if atom.range[0] == atom.range[1] else atom)


FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "min": minimum,
    "max": maximum,
    "//": lambda a, b: a // (b or 1),
}


@remembered
def _bounds(size: int) -> tuple[int, int]:
    return _least(size), -_least(-size)


@remembered
def _least(size: int) -> int:
    return _lower_bound(size, iter(range(_PROOF_STEPS)))


def _lower_bound(size: int, steps: Iterator[int]) -> int:
    """Write the size as `scale * atom + rest`, and try what the atom may be in its place."""
    if not isinstance(size, OpenSize):
        return size
    rough = sum(_least_of_term(factors, count) for factors, count in size.terms.items())
    if len(size.terms) - (() in size.terms) == 1 or next(steps, None) is None:
        return rough
    atom = max(_atoms(size), key=lambda each: (each.depth, each.key))
    scale, rest = divide(size, atom)
    rises = _lower_bound(scale, steps) >= 0
    falls = not rises and _lower_bound(-scale, steps) >= 0
    low: int
    high: int
    (low, high), unit = atom.range, 1
    if isinstance(atom, Applied) and atom.fn != "//":
        cases = [_lower_bound(scale * x + rest, steps) for x in (atom.a, atom.b)]
        both_hold = falls if atom.fn == "min" else rises
        return max(rough, max(cases) if both_hold else min(cases))
    if isinstance(atom, Applied) and not is_open(atom.b):
        low, high, unit = atom.a - atom.b + 1, atom.a, atom.b
    ends = [low] if rises else [high] if falls else [low, high]
    least = min(_lower_bound(scale * end + rest * unit, steps) for end in ends)
    return max(rough, -(-least // unit))


def _least_of_term(factors: Factors, count: int) -> int:
    ends = [count]
    for atom in factors:
        products = [end * x for end in ends for x in atom.range]
        ends = [min(products), max(products)]
    return ends[0]


def _decide(margin: int, a: int, relation: str, b: int) -> bool:
    if always(margin) or always(-margin - 1):
        return always(margin)
    raise OpenSizeError(f"whether {a} {relation} {b} is known only at run time")


def _sum(parts: Iterable[tuple[Factors, int]]) -> int:
    total: Terms = defaultdict(int)
    for factors, count in parts:
        total[factors] += count
    spend(len(total))
    kept = sorted(filter(total.__getitem__, total), key=_growth, reverse=True)
    if kept in ([], [()]):
        return total[()]
    if len(kept) == len(kept[0]) == total[kept[0]] == 1:
        return kept[0][0]
    if len(kept) > _MOST_TERMS or len(kept[0]) > _MOST_FACTORS:
        raise ShapeError("a size is too intricate", hint="give some of its dims as numbers")
    return Polynomial({factors: total[factors] for factors in kept})


def _product(a: int, b: int) -> int:
    spend(len(terms(a)) * len(terms(b)))
    return _sum(
        (tuple(sorted(x + y, key=_key, reverse=True)), m * n)
        for x, m in terms(a).items()
        for y, n in terms(b).items()
    )


def _growth(factors: Factors) -> tuple[Any, ...]:
    return len(factors), [atom.key for atom in factors]


def _without(factors: Factors, some: Factors) -> Factors | None:
    left = list(factors)
    for atom in some:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _atoms(size: int) -> list[Atom]:
    return [atom for factors in terms(size) for atom in factors]


def _key(size: int) -> tuple[Any, ...]:
    return size.key if isinstance(size, OpenSize) else (0, size)


def _is_quotient(size: int) -> bool:
    return isinstance(size, Applied) and size.fn == "//"


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, OpenSize, Integral))  # the last is slow to test
