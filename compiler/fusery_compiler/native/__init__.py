"""The C sources that go with every artifact, built once for each platform and kept on disk."""

import contextlib
import hashlib
import io
import os
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusery_compiler import toolchain
from fusery_compiler.native import zig

SOURCES = Path(__file__).parent
_RUNTIME = ("execute", "pool", "watch", "system", "blocks", "python", "gpu", "cuda", "opencl")
_RUNNER = ("runner", "npy", "dims")


@dataclass(frozen=True)
class Parts:
    entry: bytes  # an object file, linked into each program's library
    runtime: bytes  # a shared library
    runner: bytes  # fusery-run
    header: bytes  # fusery.h


@cache
def parts(platform: str) -> Parts:
    name = f"{platform}-{_recipe_digest()[:32]}.zip"
    paths = [folder / name for folder in _cache_folders()]
    for path in paths:
        if found := _read(path):
            return found
    made = build(platform)
    for path in paths:
        if _write(path, made):
            break
    return made


def build(platform: str) -> Parts:
    """Build from nothing. The result is the same, byte for byte, wherever this runs."""
    with tempfile.TemporaryDirectory(prefix="fusery-") as temporary:
        folder = Path(temporary)

        def compile_one(name: str) -> str:
            return zig.compile_c(SOURCES / f"{name}.c", platform, folder)

        with ThreadPoolExecutor() as threads:
            groups = [threads.map(compile_one, names) for names in (["entry"], _RUNTIME, _RUNNER)]
            (entry,), runtime, runner = map(list, groups)
        return Parts(
            entry=(folder / entry).read_bytes(),
            runtime=zig.link_with_libc(runtime, platform, folder, "fusery_runtime"),
            runner=zig.link_with_libc(runner, platform, folder, "fusery-run", executable=True),
            header=(SOURCES / "fusery.h").read_bytes(),
        )


def _recipe_digest() -> str:
    sources = [toolchain.source_digest(path) for path in (SOURCES, Path(zig.__file__))]
    return hashlib.sha256(
        " ".join([*sources, toolchain.versions()["ziglang"]]).encode()
    ).hexdigest()


def _cache_folders() -> list[Path]:
    """The user's cache, and a place for those who have no home to write to."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [
        Path(home, "fusery-native"),
        Path(tempfile.gettempdir(), f"fusery-native-{os.getuid()}"),
    ]


def _read(path: Path) -> Parts | None:
    """What is cached there, unless it is damaged (a zip has checksums) or someone else's."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            with zipfile.ZipFile(file) as archive:
                return Parts(**{name: archive.read(name) for name in archive.namelist()})
    except (OSError, EOFError, RuntimeError, TypeError, ValueError, zipfile.BadZipFile):
        return None


def _write(path: Path, made: Parts) -> bool:
    """Processes that race here write the same bytes, and each renames a whole file into place."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in vars(made).items():
            archive.writestr(name, data)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            Path(staging, path.name).write_bytes(packed.getvalue())
            Path(staging, path.name).replace(path)
            return True
    return False
