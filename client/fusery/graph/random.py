"""A counter-based generator. Its state is two integers, a key and a counter, and the same state
gives the same numbers."""

import math

import numpy as np

from fusery.graph import ops
from fusery.graph.node import Node, Operand
from fusery.graph.primitives import Iota
from fusery.graph.spec import BFLOAT16, FLOAT32, FLOAT64, INT64, DType, Shape, accumulator

STATE_NAME = "fusery.random"  # of the input in which an imported module keeps its state
_STRIDE = 0x2545F4914F6CDD1D  # between the keys of streams


def _mixed(x: Node, shifts: tuple[int, int, int], factors: tuple[int, int]) -> Node:
    for shift, factor in zip(shifts, (*factors, 1)):
        x = (x ^ ops.binary("shr", x, shift)) * factor
    return x


def random_bits(state: Node, shape: Shape) -> Node:
    """32 bits for each element: a hash of the key, the counter and the element's place.

    SplitMix64 turns the state into two keys. Each then salts a round of MurmurHash3's finaliser,
    whose 32-bit products every vector unit has.
    """
    key, counter = (ops.cast(ops.slice_axis(state, 0, i, i + 1), "uint64") for i in (0, 1))
    seed = key + (counter + 1) * 0x9E3779B97F4A7C15
    keys = _mixed(seed, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
    bits = ops.cast(ops.reshape(Iota(math.prod(shape))(), shape), "uint32")
    for half in (keys, ops.binary("shr", keys, 32)):
        salt = ops.reshape(ops.cast(half, "uint32"), ())
        bits = _mixed(bits ^ salt, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35))
    return bits


def stream(state: Node, number: Operand) -> Node:
    """A state with the same counter and a key of its own for each number, as for one operator."""
    key, counter = (ops.cast(ops.slice_axis(state, 0, i, i + 1), "uint64") for i in (0, 1))
    step = ops.cast(number, "uint64") if isinstance(number, Node) else number % 2**64
    key = _mixed((key + step) * _STRIDE, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
    return ops.cast(ops.concat([key, counter], 0), INT64)


def survivors(state: Node, shape: Shape, p: float) -> Node:
    """Bools, each false with probability p."""
    return ops.compare("ge", ops.binary("shr", random_bits(state, shape), 1), round(p * 2**31))


def survivor_scale(p: float) -> float:
    """The factor by which dropout makes up for what it drops."""
    return 1 / (1 - p) if p < 1 else 0


def random_words(state: Node, shape: Shape) -> Node:
    """64 bits for each element."""
    high, low = (ops.cast(random_bits(stream(state, i), shape), "uint64") for i in (0, 1))
    return ops.binary("shl", high, 32) | low


def uniform(state: Node, shape: Shape, dtype: DType = FLOAT32) -> Node:
    """In [0, 1), with no more digits than the dtype holds, so that none rounds up to 1."""
    bits = random_words(state, shape) if dtype == FLOAT64 else random_bits(state, shape)
    digits = 8 if dtype == BFLOAT16 else np.finfo(dtype).nmant + 1
    whole = ops.binary("shr", bits, 8 * bits.dtype.itemsize - digits)
    signed = ops.cast(whole, f"i{bits.dtype.itemsize}")  # which vector units convert
    return ops.cast(ops.cast(signed, accumulator(dtype)) * 2.0**-digits, dtype)


def normal(state: Node, shape: Shape, dtype: DType = FLOAT32) -> Node:
    """With mean 0 and deviation 1, by Box and Muller's transform."""
    u, v = (uniform(stream(state, i), shape, accumulator(dtype)) for i in (0, 1))
    radius = ops.unary("sqrt", -2 * ops.unary("log", 1 - u))
    return ops.cast(radius * ops.unary("cos", 2 * math.pi * v), dtype)
