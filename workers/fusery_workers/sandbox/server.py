"""The fork server: loads the compiler once, and then forks a child for every caller.

A caller sends three descriptors: a channel to the child, a lifeline, and a file for the child's
output. The child's exit status comes back on the lifeline, and closing it kills the child.
"""

import ctypes
import errno
import faulthandler
import gc
import os
import pkgutil
import resource
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from fusery.errors import CompileError, FuseryError, UnavailableError
from fusery_workers.sandbox.messages import Call, dumps, loads

_PR_SET_PDEATHSIG = 1
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENFILE, errno.EAGAIN)  # the machine's


class Server:
    def __init__(self, control: socket.socket) -> None:
        self.control = control
        self.lifelines: dict[int, int] = {}  # by the child's pid
        self.killed: set[int] = set()
        self.woken, self.waker = socket.socketpair()

    def serve(self) -> None:
        """Until the worker closes the control socket, or dies."""
        self.waker.setblocking(False)
        signal.set_wakeup_fd(self.waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.control.sendall(b"!")
        while True:
            held = {line: pid for pid, line in self.lifelines.items() if pid not in self.killed}
            watched = select.poll()
            for descriptor in (self.control.fileno(), self.woken.fileno(), *held):
                watched.register(descriptor, select.POLLIN)
            ready = {descriptor for descriptor, _ in watched.poll()}
            for line in ready & held.keys():
                self.kill(held[line])
            if self.woken.fileno() in ready:
                self.woken.recv(4096)
                self.reap()
            if self.control.fileno() in ready:
                message, descriptors, _, _ = socket.recv_fds(self.control, 1, 3)
                if not message:
                    return
                self.fork(*descriptors)

    def fork(self, channel: int, lifeline: int, output: int) -> None:
        pid = os.fork()
        if pid == 0:
            try:
                self._leave(lifeline)
                _run_child(channel, output)
            finally:
                os._exit(1)
        with suppress(OSError):
            os.setpgid(pid, pid)  # so that a kill also reaches a linker that it has started
        self.lifelines[pid] = lifeline
        os.close(channel)
        os.close(output)

    def kill(self, pid: int) -> None:
        self.killed.add(pid)
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    def reap(self) -> None:
        for pid in list(self.lifelines):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                lifeline = self.lifelines.pop(pid)
                self.killed.discard(pid)
                with suppress(OSError):
                    os.write(lifeline, str(os.waitstatus_to_exitcode(status)).encode())
                os.close(lifeline)

    def _leave(self, lifeline: int) -> None:
        """In a new child, let go of all that is the server's."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for connection in (self.control, self.woken, self.waker):
            connection.close()
        for descriptor in (lifeline, *self.lifelines.values()):
            os.close(descriptor)


def _run_child(descriptor: int, output: int) -> NoReturn:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    channel = Connection(descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:  # until the caller hangs up
        request = loads(channel.recv_bytes())
        with suppress(ValueError):  # the machine's own limit is lower
            resource.setrlimit(resource.RLIMIT_DATA, (request["memory"], request["memory"]))
        channel.send_bytes(_answer(Call(**request["call"])))


def _answer(call: Call) -> bytes:
    try:
        return dumps({"result": call()})
    except Exception as error:
        if isinstance(error, FuseryError) and not isinstance(error, CompileError):
            return dumps({"error": error.to_problem()})
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            shortage = UnavailableError(f"the compiler could not go on: {error.strerror}")
            return dumps({"error": shortage.to_problem()})
        traceback.print_exc()
        sys.stderr.flush()
        if isinstance(error, CompileError):
            return dumps({"crash": error.message, "where": error.where})
        if isinstance(error, MemoryError):
            return dumps({"crash": "the compiler ran out of memory"})
        summary = str(error).strip().partition("\n")[0]
        return dumps({"crash": f"the compiler failed with {type(error).__name__}: {summary:.300}"})


def main(control: str, *warm_ups: str) -> None:
    for name in warm_ups:
        with suppress(Exception):  # the first job meets the same fault, and can report it
            pkgutil.resolve_name(name)()
    gc.freeze()  # or else each child's first collection copies every page
    gc.set_threshold(100_000)  # a large graph is millions of objects, and hardly any cycle
    server = Server(socket.socket(fileno=int(control)))
    with suppress(ConnectionError):
        server.serve()
    for pid in server.lifelines:
        server.kill(pid)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
