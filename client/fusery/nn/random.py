"""Random numbers: NumPy's for initial weights, and a counter-based generator in compiled code."""

import math

import numpy as np

from fusery.graph import Node, ops
from fusery.graph.primitives import Iota
from fusery.graph.spec import Array, Shape

_generator = np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Make the weights and dropout masks of the layers that are made from now on repeatable."""
    _generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def uniform(shape: Shape, fan_in: float) -> Array:
    """Within ±1 / sqrt(fan_in), as PyTorch starts its layers."""
    bound = 1 / math.sqrt(max(fan_in, 1))
    return _generator.uniform(-bound, bound, shape).astype(np.float32)


def normal(shape: Shape) -> Array:
    return _generator.standard_normal(shape, np.float32)


def new_state() -> Array:
    """A key and a counter."""
    return np.array([_generator.integers(1 << 63), 0], np.int64)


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
