"""Runs MLIR passes, and tells whoever asks about each pass and Transform op as it starts."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from mlir.passmanager import PassManager

Observer: TypeAlias = Callable[[str, Any], None]  # of what each step of a build makes, by name
Listener: TypeAlias = Callable[[dict[str, Any]], None]

listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_to(report: Listener | None) -> Iterator[None]:
    token = listener.set(report)
    try:
        yield
    finally:
        listener.reset(token)


def run_passes(pipeline: str, module: Any) -> None:
    report = listener.get()
    for name, text in _one_by_one(pipeline) if report else [("", pipeline)]:
        if report:
            report({"type": "pass", "name": name})
        passes = PassManager("builtin.module")
        passes.enable_verifier(False)
        passes.add(text)
        passes.run(module.operation)


def _one_by_one(pipeline: str) -> Iterator[tuple[str, str]]:
    """Each pass's name, and a pipeline of it alone."""
    anchors: list[str] = []
    for token in re.finditer(r"([\w.-]+)\(|([\w.-]+)(?:\{[^}]*\})?|\)", pipeline):
        if token[1]:
            anchors.append(token[0])
        elif token[2]:
            yield token[2], "".join(anchors) + token[0] + ")" * len(anchors)
        else:
            anchors.pop()
