"""What a graph must give: the interpreter's values, and how far each element may be from them.

That distance, the slack, is 0 wherever the bits are specified. It starts at transcendental
functions and at sums, which may be reordered, and is carried through everything after them. It
is infinite where a permitted difference could change an element altogether.
"""

import dataclasses
import itertools

import ml_dtypes
import numpy as np

from fusery.graph import primitives as p
from fusery.graph.spec import FLOAT64, accumulator, kind_of

SIGN = 5e-324  # the slack of a zero or a NaN whose sign is free
ULPS = 8  # ours and NumPy's
EXACT = {"neg", "abs", "floor", "ceil", "trunc", "rint", "sqrt", "add", "sub", "mul", "div"}
EXACT |= {"floordiv", "mod", "fmod", "max", "min", "copysign"}
PERIODIC = {"sin", "cos", "tan"}
SINGULAR_AT_ZERO = {"div", "pow", "atan2"}


def expected(case):
    """For each node, its value and its slack."""
    found = {}
    with np.errstate(all="ignore"):
        for node in case.graph.nodes:
            values = [found[x][0] for x in node.operands]
            slacks = [found[x][1] for x in node.operands]
            value = case.values[node] if node in case.values else node.op.evaluate(*values)
            value = np.asarray(value)
            slack = np.broadcast_to(_slack(node.op, value, values, slacks), value.shape)
            if node.spec.kind == "f":
                finite = np.isfinite(value.astype(FLOAT64))
                slack = np.where(finite | (slack == np.inf) | np.isnan(slack), slack, 0)
                slack = np.where(np.isnan(value.astype(FLOAT64)), np.maximum(slack, SIGN), slack)
            else:
                slack = np.where(slack <= SIGN, 0, np.inf)
            found[node] = value, np.where(np.isnan(slack), np.inf, slack)
    return found


def distance(a, b):
    if kind_of(a.dtype) != "f":
        return np.where(a == b, 0, np.inf)
    with np.errstate(all="ignore"):
        a, b = a.astype(FLOAT64), b.astype(FLOAT64)
        apart = np.where(np.isnan(a - b), np.inf, np.abs(a - b))
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, np.where(np.signbit(a) == np.signbit(b), 0, SIGN), apart)


def _ulp(value):
    info = ml_dtypes.finfo(value.dtype)
    return np.abs(value.astype(FLOAT64)) * float(info.eps) + float(info.smallest_subnormal)


def _zero_signs(value):
    return np.where(value == 0, SIGN, 0) if kind_of(value.dtype) == "f" else 0


def _slack(op, value, values, slacks):
    match op:
        case p.Input() | p.Constant() | p.Iota():
            return 0.0
        case p.Select():
            return np.where(slacks[0] > 0, np.inf, np.where(values[0], *slacks[1:]))
        case p.Bitcast():
            return np.where(slacks[0] > 0, np.inf, 0)
        case p.Elementwise():
            return _elementwise(op, value, values, slacks)
        case p.ArgSort(axis):
            return np.max(slacks[0], axis, keepdims=True, initial=0)
        case p.Gather() | p.Scatter():
            count = 1 if isinstance(op, p.Gather) else 2
            if any(slack.any() for slack in slacks[count:]):
                return np.inf
            return _combined(op, value, values[:count], slacks[:count], values[count:])
    return _combined(op, value, values, slacks, [])


def _elementwise(op, value, values, slacks):
    fn, is_float = getattr(op, "fn", "cast"), kind_of(value.dtype) == "f"
    slack = np.zeros(value.shape)
    for corner in itertools.product(*map(_ends, values, slacks)):
        slack = np.maximum(slack, distance(np.asarray(op.evaluate(*corner)), value))
    loose = np.maximum.reduce(slacks)
    if is_float and fn in ("max", "min"):
        slack = np.maximum(slack, _zero_signs(value))
    if is_float and fn not in EXACT and fn != "cast":
        ulps = ULPS if value.dtype.itemsize > 2 else 2
        slack = slack + np.where(
            (value == 0) | np.isinf(value) | np.isnan(value), 0, ulps * _ulp(value)
        )
        slack = np.where((value == 0) & (values[0] != 0), slack + ulps * _ulp(value), slack)
    # The ends of an interval do not show a peak, a pole, a jump or an equality inside it.
    unsure = loose == np.inf
    wide = [x.astype(FLOAT64) for x in values]
    if fn in PERIODIC:
        unsure |= loose > np.abs(np.sin(2 * wide[0])) / 8 + SIGN
    if fn in SINGULAR_AT_ZERO:
        for x, own in zip(wide, slacks):
            unsure |= own > np.abs(x) / 2 + SIGN
    if fn in ("mod", "fmod"):
        unsure |= loose > SIGN
    if fn == "pow":
        unsure |= (slacks[1] > SIGN) & (wide[0] < 0)
    if fn in ("eq", "ne"):
        unsure |= (loose > SIGN) & (np.abs(wide[0] - wide[1]) <= sum(slacks))
    if fn == "cast" and value.dtype == bool:
        unsure |= (loose > SIGN) & (np.abs(wide[0]) <= loose)
    return np.where(unsure, np.inf, slack)


def _ends(value, slack):
    if kind_of(value.dtype) != "f" or not slack.any():
        return [value]
    wide, ends = value.astype(FLOAT64), [value]
    for sign in (-1, 1):
        end = np.where(slack == SIGN, np.copysign(wide, sign), wide + sign * slack)
        signed = (slack == SIGN) & ((wide == 0) | np.isnan(wide))
        ends.append(np.where(signed | (slack > SIGN), end, wide).astype(value.dtype))
    return ends


def _combined(op, value, values, slacks, indices):
    """The slack of everything that moves or combines elements."""
    fn = "add" if isinstance(op, p.MatMul | p.Conv) else getattr(op, "fn", "set")
    if fn == "set":
        return op.evaluate(*slacks, *indices)
    if fn in ("max", "min"):
        largest = dataclasses.replace(op, fn="max").evaluate(*slacks, *indices)
        return np.maximum(np.maximum(largest, 0), _zero_signs(value))

    def over(arrays):
        return op.evaluate(*arrays, *indices)

    if kind_of(value.dtype) != "f":
        return over([np.where(slack > 0, np.nan, 0) for slack in slacks])
    sizes = [np.nan_to_num(np.abs(x.astype(FLOAT64)), posinf=0) for x in values]
    grown = [size + np.where(slack == np.inf, np.nan, slack) for size, slack in zip(sizes, slacks)]
    limits = ml_dtypes.finfo(accumulator(value.dtype))
    bound = over(grown)
    slack = bound - over(sizes) + _ulp(value)
    if fn == "add":
        slack += 32 * (float(limits.eps) * bound + float(limits.smallest_subnormal))
        unsure = bound > float(ml_dtypes.finfo(value.dtype).max)
    else:
        slack += float(limits.eps) * bound * max(x.size for x in values)
        unsure = over([np.maximum(size, 1) for size in grown]) > float(limits.max)
        smallest = over([np.where(size == 0, 1, np.minimum(size, 1)) for size in sizes])
        unsure |= smallest < float(limits.tiny)
    if any((own > SIGN).any() for own in slacks):
        unsure |= ~np.isfinite(value.astype(FLOAT64))
    return np.where(unsure, np.inf, slack)
