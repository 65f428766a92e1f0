"""LLVM's part: optimising a module, making object code of it, and linking that into this process.

The schedules have vectorised, and LLVM unrolls only where they ask.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, string_at
from functools import cache
from typing import Any

from mlir import ir

from fusery.errors import CompileError
from fusery.targets import WINDOWS
from fusery_compiler.ir.c_api import Handle, call, handle_of
from fusery_compiler.ir.context import Diagnostic, listening
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.machines import Machine

# Members of the C interface's enums.
_DEFAULT_EFFORT, _POSITION_INDEPENDENT, _SMALL_CODE = 2, 2, 3
_ASSEMBLY, _OBJECT = 0, 1
_RETURN_STATUS = 2
_WHOLE_FUNCTION = -1
_ASYNCHRONOUS_UNWINDING = 2


def emit_object(
    code: str | ir.Module,
    machine: Machine,
    observe: Observer | None = None,
    is_scheduled: bool = True,
) -> bytes:
    """Optimise LLVM IR, or a module in its dialect, and make a position-independent object file."""
    with _module(code, machine) as module:
        _set_attributes(module, machine)
        _optimize(module, machine, is_scheduled)
        if observe:
            observe("llvm", _text(call("LLVMPrintModuleToString", module)))
            copy = call("LLVMCloneModule", module)  # generating code changes the module
            observe("assembly", _generate(copy, machine, _ASSEMBLY).decode())
        return _generate(module, machine, _OBJECT)


def emit_data(llvm_ir: str, machine: Machine) -> bytes:
    """The object file of a module that has no functions to optimise."""
    with _module(llvm_ir, machine) as module:
        return _generate(module, machine, _OBJECT)


class Linked:
    """Object files that ORC has linked into this process, where they stay as long as this does."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        _initialize()
        self._jit = Handle()
        _check(call("LLVMOrcCreateLLJIT", byref(self._jit), None))
        weakref.finalize(self, call, "LLVMOrcDisposeLLJIT", self._jit).atexit = False
        library = call("LLVMOrcLLJITGetMainJITDylib", self._jit)
        for code in objects:
            _check(call("LLVMOrcLLJITAddObjectFile", self._jit, library, _buffer(code)))

    def address(self, symbol: str) -> int:
        address = c_uint64()
        _check(call("LLVMOrcLLJITLookup", self._jit, byref(address), symbol.encode()))
        return address.value


@contextmanager
def _module(code: str | ir.Module, machine: Machine) -> Iterator[Handle]:
    context = call("LLVMContextCreate")
    try:
        read = _parsed if isinstance(code, str) else _translated
        yield read(code, machine, context)
    finally:
        call("LLVMContextDispose", context)  # and the modules in it


def _parsed(text: str, machine: Machine, context: Handle) -> Handle:
    # These come first, since the parser takes default alignments from the layout.
    header = f'target datalayout = "{_layout(machine)}"\ntarget triple = "{machine.triple}"\n'
    source, module, complaint = _buffer((header + text).encode()), Handle(), Handle()
    failed = call(
        "LLVMParseIRInContext", context, source, byref(module), byref(complaint), gives=c_int
    ) or call("LLVMVerifyModule", module, _RETURN_STATUS, byref(complaint), gives=c_int)
    reason = _text(complaint)
    if failed:
        raise CompileError(f"LLVM rejected the generated code: {reason}")
    return module


def _translated(code: ir.Module, machine: Machine, context: Handle) -> Handle:
    call("LLVMContextSetDiscardValueNames", context, True)
    heard: list[Diagnostic] = []
    with listening(code.context, heard.append):
        module: Handle = call("mlirTranslateModuleToLLVMIR", handle_of(code.operation), context)
    if not module:
        reason = heard[0]["message"] if heard else "it is not valid"
        raise CompileError(f"LLVM rejected the generated code: {reason}")
    call("LLVMSetDataLayout", module, _layout(machine).encode())
    call("LLVMSetTarget", module, machine.triple.encode())
    return module


def _set_attributes(module: Handle, machine: Machine) -> None:
    """Without these, LLVM turns loops into calls of memset and memcpy, and a large frame on macOS
    into a call of a stack probe. Windows needs the probes, which native/entry.c provides, and a
    way to unwind every function."""
    context = call("LLVMGetModuleContext", module)

    def builtin(name: bytes, value: int = 0) -> Any:
        kind = call("LLVMGetEnumAttributeKindForName", name, c_size_t(len(name)), gives=c_int)
        return call("LLVMCreateEnumAttribute", context, kind, c_uint64(value))

    def named(name: bytes) -> Any:
        return call("LLVMCreateStringAttribute", context, name, len(name), b"", 0)

    attributes = [builtin(b"nounwind"), named(b"no-builtins")]
    attributes.append(
        builtin(b"uwtable", _ASYNCHRONOUS_UNWINDING)
        if machine.platform == WINDOWS
        else named(b"no-stack-arg-probe")
    )
    function = call("LLVMGetFirstFunction", module)
    while function:
        if not call("LLVMIsDeclaration", function, gives=c_int):
            for attribute in attributes:
                call("LLVMAddAttributeAtIndex", function, _WHOLE_FUNCTION, attribute)
        function = call("LLVMGetNextFunction", function)


def _optimize(module: Handle, machine: Machine, is_scheduled: bool) -> None:
    # Level 1 has the inliner, SROA, CSE, LICM and instcombine; code generation adds LSR. Level 2
    # also hands what one iteration stores to the next in a register, which scalar loops need.
    pipeline = b"default<O1>" if is_scheduled else b"default<O2>"
    _check(call("LLVMRunPasses", module, pipeline, _target_machine(machine), _loops_as_written()))


@cache
def _loops_as_written() -> Handle:
    options: Handle = call("LLVMCreatePassBuilderOptions")
    for switch in ("LoopVectorization", "SLPVectorization", "LoopInterleaving", "LoopUnrolling"):
        call(f"LLVMPassBuilderOptionsSet{switch}", options, False)
    return options


def _generate(module: Handle, machine: Machine, kind: int) -> bytes:
    buffer, complaint = Handle(), Handle()
    arguments = _target_machine(machine), module, kind, byref(complaint), byref(buffer)
    if call("LLVMTargetMachineEmitToMemoryBuffer", *arguments, gives=c_int):
        raise CompileError(f"LLVM could not generate code: {_text(complaint)}")
    size = call("LLVMGetBufferSize", buffer, gives=c_size_t)
    code = string_at(call("LLVMGetBufferStart", buffer), size)
    call("LLVMDisposeMemoryBuffer", buffer)
    return code


@cache
def _target_machine(machine: Machine) -> Handle:
    _initialize()
    features = [f"+{name}" for name in sorted(machine.features)]
    if "x86" in machine.triple:  # the few processors that lack `prefetchw` take it for a `nop`
        features.append("+prfchw")
    if "avx512f" in machine.features:
        features.append("-prefer-256-bit")
    triple, target = machine.triple.encode(), Handle()
    if call("LLVMGetTargetFromTriple", triple, byref(target), None, gives=c_int):
        raise CompileError(f"this LLVM cannot compile for {machine.triple}")
    processor = triple, machine.cpu.encode(), ",".join(features).encode()
    style = _DEFAULT_EFFORT, _POSITION_INDEPENDENT, _SMALL_CODE
    made: Handle = call("LLVMCreateTargetMachine", target, *processor, *style)
    return made


@cache
def _layout(machine: Machine) -> str:
    layout = call("LLVMCreateTargetDataLayout", _target_machine(machine))
    return _text(call("LLVMCopyStringRepOfTargetData", layout))


@cache
def _initialize() -> None:
    for family in ("X86", "AArch64"):
        for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
            call(f"LLVMInitialize{family}{part}")


def _buffer(data: bytes) -> Handle:
    """A copy, which whoever is given it frees."""
    buffer: Handle = call(
        "LLVMCreateMemoryBufferWithMemoryRangeCopy", data, c_size_t(len(data)), b""
    )
    return buffer


def _text(message: Handle) -> str:
    """Read a string that LLVM has made, and free it."""
    text = string_at(message).decode(errors="replace")
    call("LLVMDisposeMessage", message)
    return text


def _check(error: Handle) -> None:
    if error:
        reason = call("LLVMGetErrorMessage", error, gives=c_char_p).decode(errors="replace")
        raise CompileError(f"LLVM failed: {reason}")
