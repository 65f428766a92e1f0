"""Programs that the tests need, installed from conda-forge into `.tools/` without root.

To need another, add a line to PACKAGES and call `find(program)`. `python -m tests.tools` installs
them all ahead of a run.
"""

import asyncio
import fcntl
import os
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1] / ".tools"

# The program, and the conda-forge package that holds it.
PACKAGES = {
    "redis-server": "redis-server",
    "minio": "minio-server",
}


def find(program):
    """The path of a program: the machine's own if it has one, else ours, installed on first use."""
    if found := shutil.which(program):
        return Path(found)
    return installed(PACKAGES[program], program) / "bin" / program


def installed(package, name):
    """The folder, `.tools/name`, that a package is installed in."""
    prefix = ROOT / name
    ROOT.mkdir(exist_ok=True)
    with (ROOT / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            asyncio.run(_install(package, prefix))
            (prefix / "installed").touch()
    return prefix


async def _install(package, prefix):
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    for name in PACKAGES:
        print(find(name), flush=True)
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
