"""The narrow formats, and which one each layer gets."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias

import numpy as np

from fusery.errors import ArgumentError
from fusery.quantization.layers import Layer

Block: TypeAlias = int | Literal["row"] | None

BITS = {"int8": 8, "int4": 4, "bfloat16": 16, "float16": 16}
BLOCK = 32
# With less than these there is nothing to gain.
FEWEST_WEIGHTS, FEWEST_ROWS, FEWEST_CHANNELS = 4096, 8, 16
# A table that is narrower and smaller than these is more likely a function's values, such as
# the angles of rotary positions, than an embedding.
NARROWEST_TABLE, LARGE_TABLE = 256, 2**21 + 1


@dataclass(frozen=True)
class Format:
    name: str
    block: int = 0  # codes that share a scale. Half floats have none.

    @property
    def bits(self) -> int:
        return BITS[self.name]

    def padded(self, depth: int) -> int:
        """A last block is filled up with zeros."""
        return depth + -depth % (self.block or 1)


def check(name: str, block: Block, activations: bool) -> None:
    if not isinstance(name, str) or name not in BITS:
        raise ArgumentError(f"there is no format {name!r}", hint=f"use one of {', '.join(BITS)}")
    if not isinstance(activations, bool | np.bool_):
        raise ArgumentError(
            f"activations is True or False, not {activations!r}",
            hint="pass True to round them to int8, or False to multiply in floats",
        )
    if block is not None and BITS[name] == 16:
        raise ArgumentError(f"{name} has no blocks", hint="leave out the block")
    is_size = isinstance(block, int | np.integer) and block >= 16 and block % 8 == 0
    if not (is_size or block is None or (isinstance(block, str) and block == "row")):
        raise ArgumentError(
            f"a block is a multiple of 8 from 16 up, or 'row', not {block!r}",
            hint=f"leave it out for blocks of {BLOCK}",
        )


def choose(
    layers: Sequence[Layer], name: str, block: Block, skip: str | Iterable[str]
) -> dict[Layer, Format]:
    """The layers that are worth narrowing, each with its format."""
    patterns = skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    skipped = _matches([] if skip is None else patterns, layers)
    # What is computed once goes along with the layers that share its weights.
    varying = {layer.identity for layer in layers if not layer.is_fixed}
    layers = [layer for layer in layers if layer.identity in varying]
    multiplied = {layer.identity for layer in layers if not layer.is_lookup}
    large = [layer for layer in layers if _is_large(layer, layer.identity in multiplied)]
    vocabularies = {layer.rows for layer in large if layer.is_lookup}
    tables = {layer.identity for layer in large if layer.is_lookup}
    last = [layer for layer in large if not layer.is_lookup][-1:]
    # Scores over a vocabulary suffer most from four bits, since no later layer evens them out.
    heads = tables & multiplied | {each.identity for each in last if each.rows in vocabularies}
    formats = {
        layer: _format(layer, "int8" if name == "int4" and layer.identity in heads else name, block)
        for layer in large
        if skipped.isdisjoint(layer.weights)
    }
    return {
        layer: format
        for layer, format in formats.items()
        if 8 * layer.weights[layer.name].itemsize > format.bits
    }


def _matches(patterns: Iterable[str], layers: Sequence[Layer]) -> set[str]:
    names = {name for layer in layers for name in layer.weights}
    found = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentError(
                f"skip takes patterns for names, not a {type(pattern).__name__}",
                hint="the names are the keys of graph.weights",
            )
        matched = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not matched:
            near = difflib.get_close_matches(pattern, names, cutoff=0)
            raise ArgumentError(
                f"no weight of a product, convolution or look-up matches '{pattern}'",
                hint=f"the nearest names are {', '.join(near)}" if near else "skip nothing",
            )
        found |= matched
    return found


def _is_large(layer: Layer, is_multiplied: bool) -> bool:
    size = layer.view.spec.size
    is_small = layer.depth < NARROWEST_TABLE and size < LARGE_TABLE
    if not is_multiplied and (is_small or layer.is_inner):
        return False
    return (
        size >= FEWEST_WEIGHTS and layer.rows >= FEWEST_ROWS and layer.channels >= FEWEST_CHANNELS
    )


def _format(layer: Layer, name: str, block: Block) -> Format:
    if BITS[name] == 16:
        return Format(name)
    if block is None and layer.is_convolution and (name == "int8" or layer.channels % BLOCK):
        name, block = "int8", "row"  # four bits are too few for a whole filter
    if block == "row":
        odd = name == "int4" and layer.depth % 2  # whose nibbles would not pair up
        return Format("int8" if odd else name, layer.depth)
    if block is not None and layer.channels % block:
        raise ArgumentError(
            f"blocks of {block} do not divide its depth of {layer.channels}",
            where=f"weight '{layer.name}'",
            hint="leave out the block, since the default fits any depth, or skip this weight",
        )
    return Format(name, int(block or BLOCK))
