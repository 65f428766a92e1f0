"""Runs MLIR passes, and tells whoever asks about each pass and Transform op as it starts."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from mlir.passmanager import PassManager

Tracer: TypeAlias = Callable[[dict[str, Any]], None]

tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


@contextmanager
def tracing(listener: Tracer | None) -> Iterator[None]:
    token = tracer.set(listener)
    try:
        yield
    finally:
        tracer.reset(token)


def run_passes(pipeline: str, module: Any) -> None:
    listener = tracer.get()
    for name, text in _one_by_one(pipeline) if listener else [("", pipeline)]:
        if listener:
            listener({"type": "pass", "name": name})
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
