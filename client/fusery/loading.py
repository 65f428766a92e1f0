"""`fy.load`: run a model that was compiled earlier."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fusery.errors import ArgumentError

if TYPE_CHECKING:
    from fusery.releases.downloads import Progress
    from fusery.runtime import Program, ProgramSet


def load(
    source: str | os.PathLike[str],
    target: str | None = None,
    weights: Mapping[str, Any] | None = None,
    pad: Mapping[str, Any] | None = None,
    progress: "Progress | None" = None,
) -> "Program | ProgramSet":
    """Load a `.fsy` file, or a release as `model:tag` or `model@digest`. Nothing is compiled.

    `progress(done, total)` follows a download of weights. The rest is as for `Build.load`.
    """
    from fusery.bundle import Bundle
    from fusery.formats.names import names_a_release

    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"fy.load takes the path of a .fsy file or the name of a release, "
            f"not a {type(source).__name__}"
        )
    if names_a_release(source):
        from fusery.client import Client

        return Client().load(str(source), target, weights, pad, progress)
    return Bundle.read(source).load(target, weights, pad)
