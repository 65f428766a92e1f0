"""Which literal scales may move from a product's result to one of its factors."""

from typing import Any

MOST_SHRINKING = 256


def can_move(fn: str, literal: Any) -> bool:
    """`fn` is "mul" or "div". One that enlarges could make a factor overflow, and one that shrinks
    much could make it underflow."""
    low, high = (1 / MOST_SHRINKING, 1) if fn == "mul" else (1, MOST_SHRINKING)
    return bool(low <= abs(literal) <= high)
