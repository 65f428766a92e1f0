"""The sizes at which a kernel with open ones is checked and timed."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from fusery.sizes import Dim, substitute
from fusery.sizes.examples import usual_value, values_near
from fusery_compiler.ir.kernel import Kernel

Values = list[int]  # one for each of a kernel's dims, in order

_AWKWARD = ((1,), (7, 3, 13), (67, 37, 19))  # no vector or tile divides these
_MOST_ELEMENTS, _MOST_WORK = 2**23, 2**31  # of an instance that nobody asked for


def instance(kernel: Kernel, values: Sequence[int]) -> Kernel:
    """The kernel at fixed sizes. It keeps the operands that hold its dims."""
    known = dict(zip(kernel.dims, values, strict=True))
    return kernel.resized(partial(substitute, values=known)) if known else kernel


def for_checks(kernel: Kernel) -> list[Values]:
    """Small and awkward sizes, usual ones, and the bounds, as far as those are affordable."""
    wanted = [dict(zip(kernel.dims, itertools.cycle(each))) for each in _AWKWARD]
    wanted += [{d: usual_value(d) for d in kernel.dims}, {d: d.max for d in kernel.dims}]
    return _instances(kernel, wanted)


def for_timing(kernel: Kernel, given: Mapping[Dim, int]) -> list[Values]:
    """First the given or usual sizes, and then smaller and larger ones."""
    usual = {dim: given.get(dim) or usual_value(dim) for dim in kernel.dims}
    scaled = ({dim: int(n * factor) + 1 for dim, n in usual.items()} for factor in (1 / 6, 3))
    return _instances(kernel, [usual, *scaled])


def _instances(kernel: Kernel, wanted: Iterable[Mapping[Dim, int]]) -> list[Values]:
    if not kernel.dims:
        return [[]]
    found: list[Values] = []
    for each in wanted:
        near = values_near(each, lambda values: _is_sound(instance(kernel, [*values.values()])))
        is_new = near and (values := list(near.values())) not in found
        if is_new and (not found or _is_affordable(instance(kernel, values))):
            found.append(values)
    return found


def _is_sound(kernel: Kernel) -> bool:
    """A kernel does not know its graph's conditions, but they keep it within its buffers."""
    for stage in kernel.stages:
        if min(stage.sizes, default=1) < 1:
            return False
        packed = stage.factors[1:] if stage.layout else ()
        for access in {stage.target, *stage.reads}.difference(packed):
            low, high = access.extremes(stage.sizes)
            if low < 0 or high >= access.buffer.size:
                return False
    return True


def _is_affordable(kernel: Kernel) -> bool:
    return sum(b.size for b in kernel.buffers) <= _MOST_ELEMENTS and kernel.work <= _MOST_WORK
