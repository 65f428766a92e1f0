"""Fusery installed as its users install it: into a new environment, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
ALONE = {"PYTHONPATH": ""}  # nothing of the checkout
RELEASE = "f9e043d"


def unpack_release(folder):
    folder.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=folder, check=True)


def build_wheel(source, folder):
    command = [sys.executable, "-m", "hatchling", "build", "--target=wheel"]
    subprocess.run([*command, f"--directory={folder}"], cwd=source, check=True)
    return next(folder.glob("*.whl"))


class Environment:
    def __init__(self, folder, requirement):
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        pip = [sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet"]
        pins = ["--constraint", ROOT / "constraints.txt"]
        subprocess.run(
            [*pip, "--no-compile", *pins, requirement], env=os.environ | ALONE, check=True
        )

    def run(self, program, *words, **settings):
        command = [self.python.with_name(program), *words]
        settings = os.environ | {"FUSERY_CACHE": str(self.folder / "cache")} | ALONE | settings
        return subprocess.run(
            command, cwd=self.folder, env=settings, capture_output=True, text=True
        )

    def succeed(self, program, *words, **settings):
        done = self.run(program, *words, **settings)
        assert done.returncode == 0, done.stderr
