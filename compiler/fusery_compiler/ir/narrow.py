"""The stage of a product whose right operand stays narrow, and is widened in registers.

Its axes are [*rows, panel, column in the panel, block, word in the block, code in the word]. A word
is 32 bits that hold one column's codes at consecutive depths; half floats are one to a "word". The
body spells all this out in plain elementwise steps, so the reference needs to know none of it. A
back end reads the `Parts`, and multiplies with its own instructions.
"""

from typing import NamedTuple

from fusery.graph import Node, ops
from fusery.graph.primitives import Bitcast
from fusery.graph.spec import FLOAT32, INT32
from fusery_compiler.ir.kernel import Access, Stage


class Panels(NamedTuple):
    """How a back end wants such a product."""

    width: int  # columns
    mixed_signs: bool  # whether it multiplies unsigned bytes by signed ones, or signed by signed
    widths: tuple[int, ...] = ()  # others that a schedule may choose


class Parts(NamedTuple):
    """Scales are here only if they change along the depth. Others are applied to the result."""

    a: Access  # bytes, or float32
    words: Access  # int32 or uint32, as the codes are signed or not; or half floats
    starts: Access | None = None  # int32, which each block's sum of integers starts from
    a_scales: Access | None = None
    b_scales: Access | None = None

    @staticmethod
    def of(stage: Stage) -> "Parts":
        a, words, *rest = stage.reads
        return Parts(a, words, b_scales=rest[0]) if len(rest) == 1 else Parts(a, words, *rest)


def group(bits: int) -> int:
    """The codes in a word."""
    return 1 if bits == 16 else 32 // bits


def place_in_word(bits: int, code: int) -> int:
    """The lowest bit of a code. One mask of a word of nibbles gives four that are consecutive."""
    return code % 4 * 8 + code // 4 * bits


def term(bits: int, block: int, code: Node, a: Node, word: Node, *rest: Node) -> Node:
    """The body, from the loads of the parts. `code` counts along a word's codes."""
    b = word if bits == 16 else _code(bits, word, code)
    if a.dtype == FLOAT32:
        product = a * ops.cast(b, FLOAT32)
        return product * ops.cast(rest[0], FLOAT32) if rest else product
    product = ops.cast(a, INT32) * ops.cast(b, INT32)
    if not rest:
        return product
    start, a_scale, b_scale = (ops.cast(x, FLOAT32) for x in rest)
    return (ops.cast(product, FLOAT32) + start / block) * a_scale * b_scale


def _code(bits: int, word: Node, code: Node) -> Node:
    place = ops.cast((code & 3) * 8 + ops.binary("shr", code, 2) * bits, INT32)
    above = 32 - bits - place
    above = above if word.dtype == INT32 else Bitcast(word.dtype)(above)
    return ops.binary("shr", ops.binary("shl", word, above), 32 - bits)
