"""`fy.load`: run a model that was compiled earlier."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fusery.errors import ArgumentError

if TYPE_CHECKING:
    from fusery.runtime import Program, ProgramSet


def load(
    source: str | os.PathLike[str],
    target: str | None = None,
    weights: Mapping[str, Any] | None = None,
    pad: Mapping[str, Any] | None = None,
) -> "Program | ProgramSet":
    """Load a `.fsy` file, with no service and no compiler. The rest is as for `Build.load`."""
    from fusery.bundle import Bundle

    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"fy.load takes the path of a .fsy file, not a {type(source).__name__}")
    return Bundle.read(source).load(target, weights, pad)
