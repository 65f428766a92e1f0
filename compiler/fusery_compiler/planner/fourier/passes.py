"""Complex transforms of arrays [before, size, after], whose results have a last axis of pairs.

A complex matrix is a real one of twice the size, so each pass is one product. Its vectors run along
columns, all of which take the same matrices, and the twiddle factors are part of those.
"""

from dataclasses import dataclass, replace

from fusery.graph import Node, complexes, ops
from fusery.graph.spec import FLOAT64
from fusery.sizes import is_open
from fusery_compiler.passes.complex_math import Parts
from fusery_compiler.planner.fourier import factors, tables
from fusery_compiler.planner.internal import ChainedProduct, RowMajor


@dataclass(frozen=True)
class Transform:
    sign: int  # of the exponent
    scale: float = 1

    def __call__(self, z: Parts) -> Node:
        before, size, after = z.re.shape
        if not factors.is_smooth(size):
            return self._by_convolution(z)
        if not is_open(after) and after >= _lanes(z) and size > 1:
            return self._columns(z)
        rows = self._rows(z.viewed(_as_rows))
        return ops.move_axis(ops.reshape(rows, (before, after, size, 2)), 1, 2)

    def _rows(self, z: Parts) -> Node:
        """Of [rows, size], as a matrix: down its columns, then twiddles, and across the others."""
        count, size = z.re.shape
        first, is_long = factors.first_factor(size, _lanes(z)), size > factors.LONGEST_ROW
        if not (z.pairs or z.is_real or is_long):
            z = Parts.of(side_by_side(z, 1))
        if first == size:
            return self._short_rows(z, size, count, interleaved=True)
        rest = size // first
        z = z.viewed(lambda x: ops.reshape(x, (count, first, rest, *x.shape[2:])))
        z = z.viewed(_as_rows)
        width = first if is_long else factors.padded(first, _lanes(z))
        if is_long:
            z = _gathered(z, count, rest)
        pairs = self._rows(z) if is_long else self._short_rows(z, width, count, interleaved=False)
        z = Parts.of(ops.reshape(pairs, (count, rest, width, 2)))
        steps = ops.iota((rest, width), 0) * ops.iota((rest, width), 1) * self.sign
        result = replace(self, scale=1)._columns(z * tables.roots(steps, size, z.re.dtype))
        return ops.reshape(ops.slice_axis(result, 2, 0, first), (count, size, 2))

    def _short_rows(self, z: Parts, width: int, pieces: int, interleaved: bool) -> Node:
        """The first `width` terms, by one product that reads the rows wherever they lie."""
        count, size = z.re.shape
        parts = 1 if z.is_real else 2
        shape = (parts, size, *((width, 2) if interleaved else (2, width)))
        part, j, k, new_part = (
            ops.iota(shape, i) for i in ((0, 1, 2, 3) if interleaved else (0, 1, 3, 2))
        )
        matrix = tables.cosines(j * k * self.sign, size, part - new_part, z.re.dtype, self.scale)
        x = z.re if z.is_real else ops.move_axis(z.pairs or complexes.paired(z.re, z.im), 2, 1)
        y = ChainedProduct(pieces)(
            ops.reshape(x, (count, parts * size)), ops.reshape(matrix, (parts * size, 2 * width))
        )
        y = ops.reshape(y, (count, *shape[2:]))
        return y if interleaved else ops.move_axis(y, 1, 2)

    def _columns(self, z: Parts) -> Node:
        """A chunk of them at a time, which stays in the cache from the first pass to the last."""
        before, size, after = z.re.shape
        lanes = _lanes(z)
        width, usual = factors.chunk(after, lanes), factors.CHUNK * lanes
        if factors.padded(width, lanes) > 1.5 * width and after > usual:
            cut = after - after % usual
            most = self(z.viewed(lambda x: ops.slice_axis(x, 2, 0, cut)))
            rest = self(z.viewed(lambda x: ops.slice_axis(x, 2, cut, None)))
            return RowMajor()(ops.concat([most, rest], 2))
        chunks, room = after // width, factors.padded(width, lanes)
        planes = [
            ops.move_axis(ops.reshape(x, (before, size, chunks, 1, width)), 2, 1)
            for x in (z.re, z.im)
        ]
        x = RowMajor()(ops.pad(ops.concat(planes, 3), [0], [room - width]))
        x = self._passes(ops.reshape(x, (before * chunks, size, 2, room)))
        x = ops.slice_axis(ops.reshape(x, (before, chunks, size, 2, room)), 4, 0, width)
        return ops.reshape(ops.transpose(x, (0, 2, 1, 4, 3)), (before, size, after, 2))

    def _passes(self, x: Node) -> Node:
        """Stockham's, on [chunks, size, 2, width]: each turns a digit of the index into one of the
        frequency. A tile's results lie together, so that they do not compete for cache sets."""
        chunks, size, _, width = x.shape
        done, scale = 1, self.scale
        for radix in factors.radices(size):
            left, shape = size // done // radix, (done, radix, 2, radix, 2)
            low, k, new_part, j, part = (ops.iota(shape, i) for i in range(5))
            steps = j * (low + k * done) * self.sign
            matrices = tables.cosines(steps, done * radix, part - new_part, x.dtype, scale)
            matrices = ops.reshape(matrices, (done, 1, 2 * radix, 2 * radix))
            batch = (chunks, done, left, 2 * radix)
            x = ops.move_axis(ops.reshape(x, (chunks, done, radix, left, 2, width)), 2, 3)
            x = ChainedProduct(chunks)(
                ops.broadcast_to(matrices, (*batch, 2 * radix)), ops.reshape(x, (*batch, width))
            )
            x = ops.move_axis(ops.reshape(x, (chunks, done, left, radix, 2, width)), 3, 1)
            done, scale = done * radix, 1
        return ops.reshape(x, (chunks, size, 2, width))

    def _by_convolution(self, z: Parts) -> Node:
        """Bluestein's: 2jk is j² + k² - (k - j)², so it is a convolution between two chirps."""
        size, dtype = z.re.shape[1], z.re.dtype
        length = factors.convolution_size(2 * size - 1)
        j, around = (ops.iota((1, n, 1), 1) for n in (size, length))
        chirp = tables.roots(j * j * self.sign, 2 * size, dtype)
        gap = ops.binary("min", around, length - around)
        kernel = tables.roots(gap * gap * -self.sign, 2 * size, FLOAT64).each(
            lambda x: ops.select(ops.compare("lt", gap, size), x, 0)
        )
        response = Parts.of(Transform(-1, self.scale / length)(kernel))
        response = response.each(lambda x: RowMajor()(ops.cast(x, dtype)))
        signal = (z * chirp).each(lambda x: ops.pad(x, [0, 0], [length - size, 0]))
        convolved = Transform(1)(Parts.of(Transform(-1)(signal)) * response)
        return side_by_side(Parts.of(ops.slice_axis(in_order(convolved), 1, 0, size)) * chirp, 1)


def side_by_side(z: Parts, axis: int) -> Node:
    """As pairs, stored with the parts apart along a new axis, so that vectors hold only one."""
    planes = [ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in (z.re, z.im)]
    return ops.move_axis(RowMajor()(ops.concat(planes, axis)), axis, -1)


def in_order(pairs: Node) -> Node:
    """A transform's result, stored so that it can be sliced."""
    return ops.move_axis(RowMajor()(ops.move_axis(pairs, -1, 1)), 1, -1)


def _as_rows(x: Node) -> Node:
    """The columns of [before, size, after, ...], as [before * after, size, ...]."""
    before, size, after, *rest = x.shape
    return ops.reshape(ops.move_axis(x, 2, 1), (before * after, size, *rest))


def _gathered(z: Parts, count: int, rest: int) -> Parts:
    """Rows whose elements lie far apart, copied a few at a time so that each line is read once."""
    few = max(d for d in factors.divisors(rest) if d <= factors.FEW_ROWS)
    groups = count * (rest // few)
    z = z.viewed(lambda x: ops.move_axis(ops.reshape(x, (groups, few, *x.shape[1:])), 1, 2))
    if z.is_real:
        return Parts(RowMajor()(z.re), z.im, is_real=True).viewed(_as_rows)
    return Parts.of(_as_rows(RowMajor()(z.pairs) if z.pairs else side_by_side(z, 2)))


def _lanes(z: Parts) -> int:
    return factors.VECTOR_BYTES // z.re.dtype.itemsize
