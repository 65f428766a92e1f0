"""Rounds the values of weights, a cache-sized piece at a time."""

from concurrent.futures import Executor
from functools import partial

import numpy as np

from fusery.errors import ArgumentError
from fusery.formats import mapping
from fusery.graph.spec import FLOAT16, FLOAT32, Array, DType, as_dtype
from fusery.quantization.formats import Format

PIECE = 1 << 17  # elements
# The codes that a block's largest weight is tried at. Past the end of the range it is clipped,
# which buys the others finer steps.
TRIALS = {8: (-128, -127, -126, -125), 4: (-8.8, -8.4, -8, -7.6, -7.2, -6.8)}
FINEST_HALF_SCALE = 2.0**-17  # below which float16 has fewer than eight bits left


def encode(matrix: Array, format: Format, threads: Executor) -> dict[str, Array]:
    """The codes of [rows, depth], two to a byte if they have four bits, and any scales."""
    step = max(PIECE // matrix.shape[1], 1)
    pieces = [matrix[start : start + step] for start in range(0, len(matrix), step)]
    if not format.block:
        halves = threads.map(partial(_halves, dtype=as_dtype(format.name)), pieces)
        return {"codes": np.concatenate(list(halves))}
    for dtype in (FLOAT16, FLOAT32):
        codes, scales, largest = zip(*threads.map(partial(_blocks, format, dtype), pieces))
        if not 0 < max(largest) < FINEST_HALF_SCALE:
            break
    return {"codes": np.concatenate(codes), "scales": np.concatenate(scales)}


def _halves(piece: Array, dtype: DType) -> Array:
    return _narrowed(_widened(piece), dtype, "it has a value")


def _blocks(format: Format, dtype: DType, piece: Array) -> tuple[Array, Array, float]:
    """Codes, scales, and the largest scale before it was rounded."""
    rows, depth = piece.shape
    wide = _widened(piece)
    if extra := format.padded(depth) - depth:
        wide = np.pad(wide, [(0, 0), (0, extra)])
    blocks = wide.reshape(-1, format.block).T.copy()  # so that NumPy's loops run across blocks
    exact = _best_scales(blocks, format.bits)
    scales = _narrowed(exact, dtype, "it needs a scale")
    blocks /= np.where(scales == 0, np.inf, scales).astype(FLOAT32)
    codes: Array = _rounded(blocks, format.bits).astype(np.int8)
    if format.bits == 4:
        nibbles = (codes + 8).view(np.uint8)
        codes = nibbles[::2] + nibbles[1::2] * 16
    return codes.T.reshape(rows, -1), scales.reshape(rows, -1), float(np.abs(exact).max())


def _best_scales(blocks: Array, bits: int) -> Array:
    """For each column, the scale with the least squared error among those tried.

    Given codes q, the best scale is x·q / q·q, and it leaves an error of x·x - (x·q)² / q·q.
    Scales have signs, so that the largest weight gets the longer, negative end of the range.
    """
    low, high = blocks.min(0), blocks.max(0)
    peaks = np.where(-low > high, low, high)
    x = blocks / np.where(peaks == 0, 1, peaks)
    codes, best, most = np.empty_like(x), np.zeros_like(peaks), np.zeros_like(peaks)
    for trial in TRIALS[bits]:
        _rounded(np.multiply(x, trial, out=codes), bits)
        overlap = np.einsum("ij,ij->j", x, codes)
        scale = overlap / np.maximum(np.einsum("ij,ij->j", codes, codes), 1)
        explained = overlap * scale
        best, most = np.where(explained > most, scale, best), np.maximum(explained, most)
    return np.asarray(best * peaks)


def _rounded(x: Array, bits: int) -> Array:
    """In place."""
    np.rint(x, out=x)
    return x.clip(-(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1, out=x)


def _widened(piece: Array) -> Array:
    with np.errstate(over="ignore"):
        wide = np.ascontiguousarray(piece, FLOAT32)
    if not np.isfinite(wide).all():
        raise ArgumentError("it has a NaN or an infinity, or a value too large for float32")
    if piece.flags.c_contiguous:
        mapping.release_pages(piece)
    return wide


def _narrowed(x: Array, dtype: DType, what: str) -> Array:
    with np.errstate(over="ignore"):
        narrow = x.astype(dtype)
    if not np.isfinite(narrow).all():
        raise ArgumentError(f"{what} of {np.abs(x).max():.3g}, which is too large for {dtype.name}")
    return narrow
