"""A Python process that keeps its state between the calls that it is sent."""

import multiprocessing
import os
import pkgutil
import traceback
from typing import Any


class Failure(Exception):
    """A call raised, crashed or ran out of time."""


class Process:
    """Starts at the first call, and again at the first call after a crash."""

    def __init__(self, daemon: bool = False, setup: str = "") -> None:
        self._daemon = daemon  # which need not be closed, but can start no Process itself
        self._setup = setup  # a "module:function" that is called first, at each start
        self._child: Any = None

    def call(self, function: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Run "module:function" there."""
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            self._child = context.Process(target=_serve, args=(far_end,), daemon=self._daemon)
            self._child.start()
            far_end.close()
            try:
                if self._setup:
                    self.call(self._setup)
            except Failure:
                self.close()
                raise
        try:
            self._pipe.send((function, arguments))
            if not self._pipe.poll(seconds):
                self.close()
                raise Failure(f"no answer in {seconds:g} s")
            failure, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Failure(f"its process ended with status {self.close()}") from None
        if failure:
            raise Failure(failure)
        return result

    def close(self) -> int | None:
        child, self._child = self._child, None
        if child is None:
            return None
        self._pipe.close()
        child.join(3)
        child.kill()
        child.join()
        return child.exitcode

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(pipe: Any) -> None:
    os.dup2(2, 1)  # whatever an engine prints stays out of the table
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            answer = None, pkgutil.resolve_name(function)(*arguments)
        except Exception as error:
            traceback.print_exception(error, limit=-4)
            first_line = str(error).strip().partition("\n")[0]
            answer = f"{type(error).__name__}: {first_line[:200]}", None
        pipe.send(answer)
