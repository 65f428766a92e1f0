"""The worker's side of the sandbox."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from fusery.errors import CancelledError, FuseryError, UnavailableError
from fusery_registry.settings import number
from fusery_workers.sandbox.messages import Call, dumps, loads

_GLANCE_S = 0.1  # how often a call looks whether it is still wanted
_OUTPUT_KEPT = 20_000
_SECRETS = ("AWS_", "FUSERY_TOKEN", "FUSERY_SIGNING_KEY", "FUSERY_BROKER")


@dataclass(frozen=True)
class Limits:
    """For each call."""

    seconds: float = 600
    memory_mb: float = 8192

    @staticmethod
    def from_environment() -> "Limits":
        return Limits(
            number("FUSERY_COMPILE_SECONDS", Limits.seconds),
            number("FUSERY_COMPILE_MEMORY_MB", Limits.memory_mb),
        )


class Crash(Exception):
    """The child died, ran out of time or memory, or raised something that it should not have."""

    def __init__(self, message: str, where: str | None = None, timed_out: bool = False) -> None:
        super().__init__(message)
        self.where, self.timed_out = where, timed_out
        self.output = ""  # the end of what the child printed


class Child:
    """A process for one call after another, since a new one spends long on page faults.

    It is forked at the first call, and again after a call that has failed.
    """

    def __init__(self) -> None:
        self._held = ExitStack()
        self._ends: tuple[Connection, socket.socket, IO[bytes]] | None = None

    def call(self, sandbox: "Sandbox", call: Call, limits: Limits, stop: threading.Event) -> Any:
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            channel, lifeline, output = self._ends = self._ends or self._fork(sandbox)
            try:
                result = _converse(channel, call, limits, stop)
            except _Silence:
                raise _death(lifeline, _tail(output)) from None
            except Crash as crash:
                crash.output = _tail(output)
                raise
            on_failure.pop_all()
        return result

    def close(self) -> None:
        self._ends = None
        self._held.close()

    def _fork(self, sandbox: "Sandbox") -> tuple[Connection, socket.socket, IO[bytes]]:
        hold = self._held.enter_context
        channel, childs_channel = map(hold, Pipe())
        lifeline, servers_lifeline = map(hold, socket.socketpair())
        output = hold(tempfile.TemporaryFile())  # noqa: SIM115
        with childs_channel, servers_lifeline:
            descriptors = childs_channel.fileno(), servers_lifeline.fileno(), output.fileno()
            socket.send_fds(sandbox.start(), [b"!"], descriptors)
        return channel, lifeline, output


class Sandbox:
    """Safe from many threads. Its fork server starts on first use, and again if it has died."""

    def __init__(self, *warm_ups: str) -> None:
        self._warm_ups = warm_ups
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def call(
        self,
        call: Call,
        limits: Limits,
        stop: threading.Event | None = None,
        child: Child | None = None,
    ) -> Any:
        """The function's result, or its FuseryError, or `Crash`. Setting `stop` kills it.

        Without a `child`, the call has a process to itself.
        """
        with nullcontext(child) if child else closing(Child()) as process:
            return process.call(self, call, limits, stop or threading.Event())

    def close(self) -> None:
        with self._lock:
            if self._server:
                process, control = self._server
                self._server = None
                with suppress(OSError):
                    control.shutdown(socket.SHUT_RDWR)
                control.close()
                process.wait()

    def start(self) -> socket.socket:
        """Wait for the fork server to be warm, and give the socket that controls it."""
        with self._lock:
            if self._server and self._server[0].poll() is not None:
                self._server[1].close()
                self._server = None
            self._server = self._server or self._launch()
            return self._server[1]

    def _launch(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, theirs = socket.socketpair()
        module = "fusery_workers.sandbox.server"
        settings = {k: v for k, v in os.environ.items() if not k.startswith(_SECRETS)}
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), *self._warm_ups],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=settings | {"OPENBLAS_NUM_THREADS": "1"},  # threads do not survive a fork
                process_group=0,  # Ctrl-C is the worker's to handle
            )
        if not control.recv(1):
            control.close()
            raise UnavailableError(f"the compiler could not start (status {process.wait()})")
        return process, control


class _Silence(Exception):
    """The channel closed without an answer."""


def _converse(channel: Connection, call: Call, limits: Limits, stop: threading.Event) -> Any:
    deadline = time.monotonic() + limits.seconds
    with suppress(OSError):  # a child that has died is found out below
        channel.send_bytes(dumps({"call": vars(call), "memory": int(limits.memory_mb * 2**20)}))
    while not stop.is_set():
        left = deadline - time.monotonic()
        if left <= 0:
            raise Crash(f"the compiler took more than {limits.seconds:g} s", timed_out=True)
        if not channel.poll(min(left, _GLANCE_S)):
            continue
        try:
            message = loads(channel.recv_bytes())
        except (EOFError, OSError):
            raise _Silence from None
        if "result" in message:
            return message["result"]
        if "error" in message:
            raise FuseryError.from_problem(message["error"])
        raise Crash(message["crash"], message.get("where"))
    raise CancelledError("the job was cancelled")


def _death(lifeline: socket.socket, output: str) -> Exception:
    status = int(lifeline.recv(16) or -signal.SIGKILL)
    if status == -signal.SIGKILL:  # from outside, so another attempt may well succeed
        return UnavailableError("the compiler's process was killed")
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    crash = Crash(f"the compiler crashed ({cause})")
    crash.output = output
    return crash


def _tail(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
    return output.read().decode(errors="replace")
