"""An earlier release of Fusery, from git. Its process runs on_fusery.py on that source."""

import os
import sys
from pathlib import Path

from benchmarks.files import CACHE, kept
from tests.environments import RELEASE, unpack_release

FOLDERS = ("client", "compiler", "registry", "workers", "api")


def enter() -> None:
    """Put the release ahead of today's source, for this process and for the compiler's."""
    assert "fusery" not in sys.modules, "today's Fusery is imported already"
    source = kept(CACHE / f"source-{RELEASE}", unpack_release)
    sys.path[:0] = folders = [str(source / name) for name in FOLDERS]
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    os.environ["FUSERY_CACHE"] = str(Path(CACHE, f"builds-{RELEASE}"))
    os.environ.pop("FUSERY_URL", None)
