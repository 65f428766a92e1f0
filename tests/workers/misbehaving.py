"""Steps for the sandbox's tests."""

import ctypes
import os
import signal
import time
from pathlib import Path

from fusery.errors import ShapeError


def echo(value):
    return value


def settings():
    return dict(os.environ)


def refuse():
    raise ShapeError("does not fit", hint="cut it", where="node #3")


def segfault():
    print("last words", flush=True)
    ctypes.string_at(8)


def stumble():
    return {}["key"]


def gorge():
    return len(bytearray(2**31))


def hang(folder):
    Path(folder, str(os.getpid())).touch()
    time.sleep(600)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lose_server():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def overflow():
    with open("/dev/full", "wb", buffering=0) as file:
        file.write(b"!")
