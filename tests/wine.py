"""Running Windows programs, and conda-forge's Python for Windows, under wine."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests import tools

REPOSITORY = Path(__file__).parents[1]
_LOADER = "usr/lib/wine/wine64"
_PYTHON = "3.11"
# No installers of .NET and the like. NumPy needs the C library that comes with Python.
_SETTINGS = {
    "WINEPREFIX": str(tools.ROOT.resolve() / "wine-prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml=;winemenubuilder.exe=d;ucrtbase=n,b",
    "LC_ALL": "C.UTF-8",
}


def loader():
    """The machine's own wine, or else Debian's, unpacked into `.tools/` without root."""
    if found := shutil.which("wine64") or shutil.which(f"/{_LOADER}"):
        return Path(found)
    root = tools.from_debian("wine", "download wine64 libwine libz-mingw-w64")
    server = root / "usr/lib/wine/wineserver"
    if not server.is_symlink():  # but a script that looks in /usr
        zlib = bytearray((root / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
        zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")  # as installing the package does
        (root / "usr/lib/x86_64-linux-gnu/wine/x86_64-windows/zlib1.dll").write_bytes(zlib)
        server.unlink()
        server.symlink_to("wineserver64")
    return root / _LOADER


def run(*command, cwd=None, settings=None):
    environment = os.environ | _SETTINGS | (settings or {})
    how = {"env": environment, "stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 600}
    if not Path(_SETTINGS["WINEPREFIX"]).exists():  # which the first program would report
        tools.ROOT.mkdir(exist_ok=True)
        subprocess.run([loader(), "cmd", "/c", "exit"], **how, check=True)
    done = subprocess.run([loader(), *command], **how, cwd=cwd, text=True, errors="replace")
    if done.returncode == 0:  # wine complains of a thread that is starting as its process ends
        done.stderr = re.sub(r"wine client error:.*\n?", "", done.stderr)
    return done


def python():
    """A python.exe that has what the client depends on, and onnx."""
    prefix = tools.installed(f"python {_PYTHON}.*", "windows-python", "win-64")
    if not (prefix / "packages installed").exists():
        project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
        where = f"--platform win_amd64 --python-version {_PYTHON} --only-binary :all:".split()
        where += ["--target", prefix / "Lib" / "site-packages", "--upgrade", "--no-compile"]
        pip = [sys.executable, "-m", "pip", "install", "-q", "-c", REPOSITORY / "constraints.txt"]
        subprocess.run([*pip, *where, *project["dependencies"], "onnx"], check=True)
        (prefix / "packages installed").touch()
    return prefix / "python.exe"


def path(on_host):
    return "Z:" + str(Path(on_host).resolve()).replace("/", "\\")
