"""Sizes as text, in Python's syntax, and as JSON values."""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from fusery.documents import expect
from fusery.errors import FormatError
from fusery.sizes.expressions import FUNCTIONS, LARGEST, Dim, as_size, dims_in, is_open

_LONGEST = 4000  # characters
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def parse(text: str, dims: Mapping[str, int]) -> int:
    """The size that `str` spells so, given what its names stand for."""

    def read(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)) if number < LARGEST**2:
                return int(number)
            case ast.Name(name) if name in dims:
                return dims[name]
            case ast.UnaryOp(ast.USub(), x):
                return -read(x)
            case ast.BinOp(a, op, b) if type(op) in _OPERATORS:
                size = _OPERATORS[type(op)](read(a), read(b))
                # A product or a remainder repeats its operands, so a short text could explode.
                if isinstance(op, ast.Add | ast.Sub) or len(str(size)) <= _LONGEST:
                    return size
            case ast.Call(ast.Name("min" | "max" as fn), [a, b], []):
                return FUNCTIONS[fn](read(a), read(b))
        raise ValueError

    try:
        return read(ast.parse(text.strip() if len(text) <= _LONGEST else "", mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        raise FormatError(f"{text!r:.60} is not a size in terms of {list(dims)}") from None


def identifier(name: str) -> str:
    """A name that a `Dim` can have, for an axis that a model names as it likes."""
    word = re.sub(r"\W+", "_", name, flags=re.ASCII)
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"_{word}"


def to_data(size: int) -> Any:
    """A number, or `{"size": "past + n", "dims": {"n": [1, 64], "past": [0, 960]}}`."""
    if not is_open(size):
        return as_size(size)
    return {"size": str(size), "dims": {dim.name: [dim.min, dim.max] for dim in dims_in([size])}}


def from_data(data: Any) -> int:
    if not isinstance(data, dict):
        return int(expect(data, int))
    dims = [
        (name, expect(low, int), expect(high, int)) for name, (low, high) in data["dims"].items()
    ]
    if len(expect(data["size"], str)) > _LONGEST or len(str(dims)) > 4 * _LONGEST:
        raise FormatError(f"the size {data['size']!r:.60} is too long")
    return _parsed(data["size"], *dims)


@lru_cache(1024)
def _parsed(text: str, *dims: tuple[str, int, int]) -> int:
    """A graph spells the same few sizes over and over."""
    return parse(text, {name: Dim(name, high, low) for name, low, high in dims})


def renamed(text: str, names: Mapping[Dim, Dim]) -> str:
    """A message or a label, with other names for its dims. MLIR's own `d0` is left alone."""
    new = {old.name: dim.name for old, dim in names.items()}
    words = r"affine_map<.*?\)>|\w+"
    return re.sub(words, lambda word: new.get(word[0], word[0]), text) if new else text
