"""32-bit addresses take half the registers and far fewer instructions, where they will do."""

import math

from fusery.sizes import always, bounds
from fusery.sizes.expressions import Applied, terms
from fusery_compiler.ir.kernel import Kernel

_NARROW = 2**30  # with room for the spare threads of a last block


def index_type(kernel: Kernel) -> str:
    """The integer type in which a kernel counts, at every size within its bounds."""
    extents = [_most(buffer.size) for buffer in kernel.buffers]
    for stage in kernel.stages:
        sizes = [max(_most(size), 1) for size in stage.sizes]
        counted = len(stage.parallel_axes) if stage.kind == "matmul" else len(sizes)
        extents += [math.prod(sizes[:counted]), math.prod(sizes[counted:])]
        for access in stage.loads:
            reach = sum(_most(stride) * size for stride, size in zip(access.strides, sizes))
            extents.append(_most(access.offset) + reach)
        extents += map(_most, (stage.target.offset, *stage.target.strides))
    return "i32" if max(extents) < _NARROW else "i64"


def _most(size: int) -> int:
    """The largest magnitude of a size, or of any value on the way to it."""
    total, parts = 0, []
    for factors, count in terms(size).items():
        total += abs(count) * math.prod(max(1, *map(abs, bounds(atom))) for atom in factors)
        parts += [_most_within(atom) for atom in factors if isinstance(atom, Applied)]
    return max([total, *parts])


def _most_within(atom: Applied) -> int:
    a, b = _most(atom.a), _most(atom.b)
    # A dividend that may be negative is first raised by a multiple of the divisor.
    return (a + 1) * (b + 1) if atom.fn == "//" and not always(atom.a) else max(a, b)
