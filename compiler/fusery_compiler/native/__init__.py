"""The C sources that go with every artifact, built once for each platform and kept on disk."""

import contextlib
import hashlib
import io
import os
import tempfile
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusery.targets import WINDOWS
from fusery_compiler import toolchain
from fusery_compiler.native import windows, zig

SOURCES = Path(__file__).parent
_VULKAN = ("device", "memory", "kernels", "lanes", "commands")
GPU_SOURCES = ("gpu", "cuda", "opencl", *(f"vulkan/{name}" for name in _VULKAN))
_RUNTIME = ("execute", "pool", "watch", "system", "blocks", "python", *GPU_SOURCES)
_RUNNER = ("runner", "npy", "dims", "files", "system")
_ON_WINDOWS = ("windows/win32", "windows/crt")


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
    runtime, runner = [*_RUNTIME], [*_RUNNER]
    if platform == WINDOWS:
        runtime += _ON_WINDOWS
        runner += [*_ON_WINDOWS, "windows/start"]
    link = windows.link_with_libc if platform == WINDOWS else zig.link_with_libc
    with tempfile.TemporaryDirectory(prefix="fusery-") as temporary:
        folder = Path(temporary)

        def compile_one(name: str) -> str:
            return zig.compile_c(SOURCES / f"{name}.c", platform, folder)

        names = {"entry", *runtime, *runner}
        with ThreadPoolExecutor() as threads:
            objects = dict(zip(names, threads.map(compile_one, names)))
        runtime, runner = ([objects[name] for name in group] for group in (runtime, runner))
        return Parts(
            entry=(folder / objects["entry"]).read_bytes(),
            runtime=link(runtime, platform, folder, "fusery_runtime"),
            runner=link(runner, platform, folder, "fusery-run", executable=True),
            header=(SOURCES / "fusery.h").read_bytes(),
        )


def library(codes: Sequence[bytes], platform: str) -> bytes:
    """A program's shared library, from the contents of its object files."""
    objects = dict.fromkeys(codes)
    link = windows.link_freestanding if platform == WINDOWS else zig.link_freestanding
    with tempfile.TemporaryDirectory(prefix="fusery-") as temporary:
        folder = Path(temporary)
        names = [f"{number}.o" for number in range(len(objects))]
        for name, code in zip(names, objects):
            (folder / name).write_bytes(code)
        return link(names, platform, folder, "model")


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
