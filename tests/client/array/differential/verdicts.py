"""Whether a call agrees with NumPy: how close floats must be, and where we differ by design."""

import contextlib
import warnings

import numpy as np

import fusery as fy
from fusery import trees
from tests.client.array.differential.calls import compiled
from tests.numpy_checks import in_numpy

AGREED, REFUSED, INVALID, OPEN = "agreed", "refused", "refused by both", "open by design"
ULPS = 8  # 4 for our functions and 4 for NumPy's, whose last bits depend on the processor

# NumPy's complaints for which docs/numpy.md or numbers.md gives a result: (function, words).
_ANSWERED = [
    ("", "Integers to negative integer powers"),
    ("", "cannot convert float"),  # NaN or an infinity, to an integer
    ("nanarg", "All-NaN slice encountered"),
    ("", "Weights sum to zero"),
    ("average", "division by zero"),
    # Calls whose meaning is plain, though NumPy stumbles over them.
    ("digitize", "x may not be complex"),  # with no bins to compare it with
    ("interp", "must be real number, not complex"),  # for the values beyond the ends
    ("ntile", "zero-size array to reduction operation minimum"),  # for no quantiles at all
    ("clip", "missing 1 required positional argument"),
    ("clip", "when `a_min` and `a_max` are provided"),  # as None
    ("clip", "Python integer"),  # a bound beyond dtype=, which clips nothing
    ("clip", "ufunc 'positive'"),
    ("round", "Cannot cast ufunc 'divide' output"),
    ("select", "Cannot cast array data from dtype('int64')"),
    ("select", "Cannot cast scalar from dtype('int64')"),
    ("put_along_axis", "read-only"),
    ("put", "cannot replace elements of an empty array"),  # with nothing
    ("multi_dot", "output array is not acceptable"),  # a vector
    ("fromfunction", "arange() is only supported for booleans"),
    ("fftshift", "not enough values to unpack"),  # of a scalar
    ("roll", "not enough values to unpack"),  # along no axes
    ("", "newaxis)"),  # a median or quantile over no axes, of an empty array
]
# The functions that compute in floats, whatever the dtype of their result.
_THROUGH_FLOATS = ("round", "mean", "linspace", "pad", "ufunc.at")
# The functions that convert their other arguments to the dtype of the first.
_ASSIGNING = ("setitem", "full_like", "fill", "put", "copyto", "insert", "pad", "piecewise", ".at")


def judge(call, run):
    """How the call ends under `run`. This fails unless it agrees with NumPy or is refused."""
    try:
        expected = in_numpy(compiled(call.reference), *call.inputs)
    except Exception as error:
        expected = error
    try:
        ours = run(compiled(call.source), *call.inputs)
    except fy.FuseryError as refusal:
        if refusal.status >= 500:  # the compiler or the service failed, which is no refusal
            raise
        return INVALID if isinstance(expected, Exception) else REFUSED
    except Exception as error:  # a call on literals alone may be left to NumPy
        if call.inputs or repr(error) != repr(expected):
            raise
        return INVALID
    if isinstance(expected, Exception):
        assert _is_answered(call, expected, ours[0]), (
            f"NumPy raises '{expected}', and we give {ours[0]}"
        )
        return OPEN
    assert list(trees.flatten(ours)[1].paths()) == list(trees.flatten(expected)[1].paths())
    verdict = AGREED
    for at, (got, want) in enumerate(zip(_leaves(ours), _leaves(expected))):
        report = f"result {at} is {got!r}, and NumPy's {want!r}"
        assert (got.shape, got.dtype) == (want.shape, want.dtype), report
        if (wrong := ~_agreement(call, at, got, want)).any():
            assert any(exception(call, got[wrong], want[wrong]) for exception in _OPEN), report
            verdict = OPEN
    return verdict


def _leaves(results):
    return [np.asarray(leaf) for leaf in trees.flatten(results)[0]]


def _agreement(call, at, got, want):
    """Which elements of a result are right."""
    if want.dtype.kind not in "fc":
        return got == want
    if any(x.dtype.kind == "c" for x in (want, *_numbers(call))):
        return _agreement_of_complex(call, at, got, want)
    same = _within(got, want, 0)
    flipped = same & (got == 0) & (np.signbit(got) != np.signbit(want)) & call.subject.signed_zeros
    if same.all() or not call.subject.rounds:
        return same & ~flipped
    limits = _precision(call, want.dtype)
    tolerance = ULPS * (float(limits.eps) * abs(_wide(want)) + float(limits.smallest_subnormal))
    if call.subject.normwise:
        tolerance = 8 * ULPS * float(limits.eps) * abs(_wide(want)).max(initial=1)
        same |= call.subject.any_signs & _within(-got, want, tolerance)
    if call.subject.sums:
        tolerance = tolerance + _sensitivity(call, at, want, ULPS * float(limits.eps))
        same |= _within(got, _in_float64(call, at, want), tolerance)
    return (same | _within(got, want, tolerance)) & ~flipped


def _agreement_of_complex(call, at, got, want):
    """Errors count against the magnitude, and one infinity or NaN is as good as another.
    test_complex.py holds functions to NumPy's own special values."""
    limits = _precision(call, want.dtype)
    step = ULPS * float(limits.eps)
    with np.errstate(all="ignore"):
        tolerance = abs(step * _wide(want)) + ULPS * float(limits.smallest_subnormal)
        agrees = _within(got, want, tolerance) | ~(np.isfinite(got) | np.isfinite(want))
        if agrees.all():
            return agrees
        tolerance = tolerance + _sensitivity(call, at, want, step)
    return (
        agrees
        | _within(got, want, tolerance)
        | _within(got, _in_float64(call, at, want), tolerance)
    )


def _wide(x):
    """In double precision, with 0 for what is not finite."""
    return np.where(np.isfinite(x), x, 0).astype(np.result_type(x, np.float64))


def _within(got, want, tolerance):
    with np.errstate(all="ignore"):
        near = np.isfinite(got) & np.isfinite(want) & (abs(_wide(got) - _wide(want)) <= tolerance)
    return near | (got == want) | (np.isnan(got) & np.isnan(want))


def _precision(call, dtype):
    """That of the result; but `out=` and `dtype=` may only widen what is rounded already."""
    dtypes = [dtype]
    if {"out", "dtype", "signature"} & set(call.given):
        dtypes += [np.result_type(x, np.float16) for x in call.inputs if isinstance(x, np.ndarray)]
        dtypes += [np.result_type(call.given.get("dtype") or dtype, np.float16)]
    return max(map(np.finfo, dtypes), key=lambda limits: limits.eps)


def _rerun(call, at, inputs, otherwise):
    """One of NumPy's results for other inputs, with float64 for every float dtype in the call."""
    source = call.reference.replace("float16", "float64").replace("float32", "float64")
    source = source.replace("complex64", "complex128")
    try:
        result = _leaves(in_numpy(compiled(source), *inputs))[at]
    except Exception:
        return otherwise
    return result if result.shape == otherwise.shape else otherwise


def _sensitivity(call, at, want, step):
    """How far NumPy's result moves, in total, as each input element moves by a relative step.

    A sum in another order is the exact sum of terms that have moved so, which makes this the
    bound for cancellation too. It is measured in float64, where the step is not lost.
    """
    reals = [x * np.float64(1) if np.asarray(x).dtype.kind != "b" else x for x in call.inputs]
    reals = [np.asarray(x) for x in reals]
    base, total = _rerun(call, at, reals, want), np.zeros(want.shape)
    for i, x in enumerate(reals):
        for place in np.ndindex(x.shape) if x.dtype.kind in "fc" else ():
            moved = x.copy()
            moved[place] *= 1 - step
            result = _rerun(call, at, [*reals[:i], moved, *reals[i + 1 :]], base)
            with np.errstate(all="ignore"):
                total += abs(_wide(result * np.float64(1) - base))
    return total


def _in_float64(call, at, want):
    """NumPy's result without its own rounding on the way, as when it accumulates in float16."""
    floats = [isinstance(x, np.ndarray) and x.dtype.kind in "fc" for x in call.inputs]
    inputs = [
        x.astype(_wide(x).dtype) if is_float else x for x, is_float in zip(call.inputs, floats)
    ]
    with np.errstate(over="ignore"):
        return _rerun(call, at, inputs, want).astype(want.dtype)


def _numbers(call):
    """The call's arrays and numbers, as arrays."""
    leaves = trees.flatten(list(call.given.values()))[0]
    arrays = [np.asarray(getattr(x, "value", x)) for x in leaves]
    return [x for x in arrays if x.dtype.kind in "biufc"]


def _selects_nothing(call, result):
    if result is not None:
        return not any(map(np.size, _leaves(result)))
    key = call.given.get("b" if call.subject.name == "operator.setitem" else "indices")
    if not isinstance(key, tuple):
        return False
    # Index 0 selects as many elements as any other.
    zeroed = tuple(item * 0 if isinstance(item, np.ndarray) else item for item in key)
    with contextlib.suppress(IndexError):
        return not call.given.x[zeroed].size
    return any(not np.any(item) for item in key if isinstance(item, list) or np.size(item) == 0)


def _is_answered(call, error, ours):
    if str(error).startswith("index") and _selects_nothing(call, ours):
        return True  # a run-time index that is out of range, but meets no element
    if "Python integer" in str(error) and not all(x.size for x in _numbers(call)):
        return True  # an int argument that does not fit, but meets no element
    if "Python integer -1 out of bounds" in str(error):  # a float, on its way to an integer
        return any((x == -1.5).any() for x in _numbers(call))
    return any(name in call.subject.name and words in str(error) for name, words in _ANSWERED)


# The rest are the differences that docs/numbers.md lists. Each is given the elements that differ.


def _argument_does_not_fit(call, got, want):
    """A float is cast to an integer that cannot hold it."""
    name, given = call.subject.name, call.given
    targets = [given["dtype"]] if given.get("dtype") else []
    if {"out", "initial"} & set(given) or any(word in name for word in _ASSIGNING):
        targets.append(want.dtype)
    targets += [code for code in given.get("signature", "") if code.isalpha()]
    limits = [np.iinfo(dtype) for dtype in map(np.dtype, targets) if dtype.kind in "iu"]
    floats = [
        value for x in _numbers(call) if x.dtype.kind in "fc" for value in x.real.ravel().tolist()
    ]
    return not all(ends.min - 1 < value < ends.max + 1 for ends in limits for value in floats)


def _result_does_not_fit(call, got, want):
    """The same for a float that the function computed, so ours is an end of the range, or 0."""
    name = call.subject.name
    casts = call.given.get("casting") == "unsafe" and "out" in call.given
    if want.dtype.kind not in "iu" or not (casts or any(word in name for word in _THROUGH_FLOATS)):
        return False
    return np.isin(
        got, np.array([0, np.iinfo(got.dtype).min, np.iinfo(got.dtype).max], got.dtype)
    ).all()


def _integer_reciprocal_of_zero(call, got, want):
    loop = call.given.get("signature", [call.given.get("dtype") or call.given.x.dtype])[-1]
    return call.subject.name == "np.reciprocal" and np.dtype(loop).kind != "f" and not got.any()


def _partial_product_overflows(call, got, want):
    """The large factors alone overflow, so our order may meet an infinity and NumPy's not."""
    if want.dtype.kind != "f" or not any(word in call.source for word in ("prod(", "multiply.")):
        return False
    digits = sum(np.log2(np.maximum(abs(_wide(x)), 1)).sum() for x in _numbers(call))
    return digits >= np.finfo(np.float32).maxexp and not np.isfinite(got).any()


def _partial_result_overflows(call, got, want):
    """Finite terms may overflow in NumPy's order, or in its float16, and not in ours."""
    if not call.subject.sums or np.isfinite(want).any():
        return False
    with np.errstate(all="ignore", over="call", call=lambda *_: overflows.append(True)):
        overflows = []
        with warnings.catch_warnings(action="ignore"):
            compiled(call.reference)(*call.inputs)
    return bool(overflows)


def _running_result_wraps_around(call, got, want):
    """NumPy keeps it in `out` now and then, which may be too narrow for one of the elements."""
    if not (call.subject.sums and "out" in call.given and want.dtype.kind in "iu"):
        return False
    ends, elements = np.iinfo(want.dtype), call.given.x.ravel().tolist()
    wraps_alike = any(word in call.source for word in ("sum(", "prod(", "add.", "multiply."))
    return not wraps_alike and not all(ends.min <= value <= ends.max for value in elements)


def _power_of_a_half(call, got, want):
    """NumPy takes a square root for some layouts, which differs at -inf and -0.0."""
    is_power = any(word in call.source for word in ("np.power", "**", "__ipow__"))
    has_half = any((x == 0.5).any() for x in _numbers(call))
    return is_power and has_half and ((want == 0) | ~np.isfinite(want)).all()


def _complex_power_is_not_finite(call, got, want):
    """C's `cpow` recovers a 0 from some products of infinities and NaN."""
    is_power = any(word in call.source for word in ("power", "**", "__ipow__"))
    is_finite = all(np.isfinite(x).all() for x in _numbers(call))
    return is_power and want.dtype.kind == "c" and not is_finite and not want.any()


def _inverse_is_not_finite(call, got, want):
    """How far a NaN or an infinity spreads through an inverse depends on the pivots."""
    inverts = call.subject.name.endswith("matrix_power") and call.given["n"] < 0
    return inverts and not np.isfinite(call.given.x).all()


def _einsum_sums_first(call, got, want):
    """(1 - 2) * inf is -inf, where 1 * inf - 2 * inf is NaN."""
    infinite = any(np.isinf(x).any() for x in _numbers(call))
    return call.subject.name == "np.einsum" and infinite and not np.isfinite([got, want]).any()


def _transform_of_nothing(call, got, want):
    """NumPy reads a first term that is not there."""
    is_hermitian = any(word in call.subject.name for word in ("irfft", ".hfft"))
    return is_hermitian and not all(map(np.size, call.inputs)) and not got.any()


def _nans_change_places(call, got, want):
    """Each NaN is a value of its own, and NumPy sorts them in any order."""
    has_nans = any(np.isnan(x).sum() > 1 for x in call.inputs)
    return "unique" in call.subject.name and has_nans and sorted(got) == sorted(want)


def _quantile_wraps_around(call, got, want):
    """NumPy subtracts two signed integers that are too far apart for their dtype."""
    x = call.given.x
    is_quantile = call.subject.name in ("np.quantile", "np.percentile") and x.dtype.kind == "i"
    return is_quantile and int(x.max()) - int(x.min()) > np.iinfo(x.dtype).max


def _blas_skips_a_zero(call, got, want):
    """In np.dot and what is built on it, a lone 0 times NaN or an infinity is 0."""
    lone_zero = any(x.size == 1 and x.item() == 0 for x in _numbers(call))
    is_dot = call.subject.name.endswith(("dot", "inner"))
    return is_dot and lone_zero and np.isnan(got).all() and not want.any()


_OPEN = (
    _argument_does_not_fit,
    _result_does_not_fit,
    _integer_reciprocal_of_zero,
    _partial_product_overflows,
    _partial_result_overflows,
    _running_result_wraps_around,
    _power_of_a_half,
    _complex_power_is_not_finite,
    _inverse_is_not_finite,
    _einsum_sums_first,
    _quantile_wraps_around,
    _nans_change_places,
    _transform_of_nothing,
    _blas_skips_a_zero,
)
