"""The C interfaces of MLIR and of the LLVM that it is linked with, for what its bindings lack."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

from mlir import _mlir_libs, ir


class Handle(ctypes.c_void_p):
    """An opaque pointer. ctypes would turn a plain one into an int, and pass that on as 32 bits."""


def call(name: str, *arguments: Any, gives: Any = Handle) -> Any:
    """A call keeps the interpreter's lock, so threads may share what it works on."""
    return _function(name, gives)(*arguments)


def handle_of(op: ir.Operation) -> Handle:
    unwrap = ctypes.PYFUNCTYPE(Handle, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    handle: Handle = unwrap(op._CAPIPtr, b"mlir.ir.Operation._CAPIPtr")
    return handle


@cache
def _function(name: str, gives: Any) -> Any:
    function = _library()[name]
    function.restype = gives
    return function


@cache
def _library() -> ctypes.PyDLL:
    return ctypes.PyDLL(str(next(Path(_mlir_libs.__file__).parent.glob("libMLIRPythonCAPI.*"))))
