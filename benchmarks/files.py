"""Files that take long to make, kept between runs."""

import fcntl
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("FUSERY_BENCH_CACHE", Path.home() / ".cache" / "fusery-benchmarks"))


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    """A file or a folder, which one process writes whole or not at all, while others wait."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f".{path.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                    write(draft := Path(folder, path.name))
                    draft.rename(path)
    return path
