"""Which code is the user's, and so is copied and traced, and which is a library's."""

import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

OURS = (str(Path(__file__).parents[1]) + os.sep, str(Path(np.__file__).parent) + os.sep)
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class CopiedGlobals(dict[str, Any]):
    """The globals of a copy of a user's function, by which it and its frames are known."""


def installed_package(file: str) -> str | None:
    """The top-level package that a file is part of, if that was installed by pip or the like."""
    parts = Path(file).parts
    found = [i for i, part in enumerate(parts[:-1]) if part in ("site-packages", "dist-packages")]
    return parts[found[-1] + 1] if found else None


def is_users_file(file: str, own_packages: set[str]) -> bool:
    if file.startswith(OURS):
        return False
    package = installed_package(file)
    return not file.startswith(_STANDARD) if package is None else package in own_packages


def is_users_module(name: str, own_packages: set[str]) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None:
        return name.partition(".")[0] not in sys.stdlib_module_names
    return is_users_file(file, own_packages)


def is_copy(frame: FrameType) -> bool:
    return isinstance(frame.f_globals, CopiedGlobals)
