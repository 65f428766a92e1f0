"""Operations that no stand-in can intercept, such as `is`, rewritten in a copy's bytecode.

Each becomes an operator between a pair of values and a constant of ours. That takes the same
instructions in every version of Python, and works for functions that have no source.
"""

import dis
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from fusery.array import Tensor
from fusery.array.tensor import example_of, in_text
from fusery.tracing.capture.questions import Questions
from fusery.tracing.flow import source

_CATCHERS = {"AttributeError", "Exception"}


class _Hook:
    """`(a, b) in hook` and `(a, b) + hook` call a function with a and b."""

    def __init__(self, function: Callable[..., Any], *first: Any) -> None:
        self.function, self.first = function, first

    def __radd__(self, pair: tuple[Any, Any]) -> Any:
        return self.function(*self.first, *pair)

    __contains__ = __radd__


def _match(questions: Questions, kind: Any, names: Any) -> tuple[Any, Any]:
    return names, questions.pattern(kind)


def _modulo(_: Questions, left: Any, right: Any) -> Any:
    """`"%d" % n` would ask for an int, and then hide the refusal."""
    if isinstance(left, str | bytes):
        if isinstance(right, dict):
            return left % {key: in_text(value) for key, value in right.items()}
        return left % (tuple(map(in_text, right)) if isinstance(right, tuple) else in_text(right))
    return left % right


def _probe(_: Questions, value: Any, name: str) -> None:
    """A traced number has a `.shape`, but not for code that tries it to tell it from an array."""
    if isinstance(value, Tensor) and value.weak:
        getattr(example_of(value), name)


_IS, _MATCH, _MODULO, _PROBE = map(_Hook, (Questions.is_same, _match, _modulo, _probe))
_FLAG = _Hook(Questions.has_flag)
_FLAGS = {"MATCH_SEQUENCE": 1 << 5, "MATCH_MAPPING": 1 << 6}  # the type flags that these test


def rewritten(code: CodeType, questions: Questions) -> CodeType:
    """The code for a function's copy, and for the functions and classes within it."""

    def bound(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return constant.replace(co_consts=tuple(map(bound, constant.co_consts)))
        if isinstance(constant, _Hook):
            return _Hook(constant.function, questions)
        return source.linked(constant)

    return bound(_prepared(code, code.co_filename))  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _prepared(code: CodeType, file: str) -> CodeType:
    """The file is part of the cache's key, since code from two files may compare equal."""
    return _throughout(source.rewritten(code), catches=False)


def _throughout(code: CodeType, catches: bool) -> CodeType:
    """A block of a function that `catches` errors of attributes is code of its own."""
    catches = catches or not _CATCHERS.isdisjoint(code.co_names)
    hooked = _with_hooks(code, catches)
    constants = (
        _throughout(x, catches) if isinstance(x, CodeType) else x for x in hooked.co_consts
    )
    return hooked.replace(co_consts=tuple(constants))


def _hook_for(step: dis.Instruction, catches: bool) -> _Hook | None:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return _PROBE if catches else None
    if step.opname == "BINARY_OP":
        return _MODULO if step.argrepr == "%" else None
    return {"IS_OP": _IS, "MATCH_CLASS": _MATCH, **dict.fromkeys(_FLAGS, _FLAG)}.get(step.opname)


def _with_hooks(code: CodeType, catches: bool) -> CodeType:
    real = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    hooks = [_hook_for(step, catches) for step in real]
    if not any(hooks):
        return code
    from bytecode import Bytecode, Instr

    program, pending = Bytecode.from_code(code), iter(hooks)
    steps: list[Any] = []
    for step in program:
        hook = next(pending) if isinstance(step, Instr) else None
        steps += [step] if hook is None else _replacement(step, hook)
    program[:] = steps
    return program.to_code()


def _replacement(step: Any, hook: _Hook) -> list[Any]:
    from bytecode import BinaryOp, Instr

    def new(name: str, *argument: Any) -> Any:
        return Instr(name, *argument, location=step.location)

    pair = [new("BUILD_TUPLE", 2), new("LOAD_CONST", hook)]
    if hook is _IS:
        return [*pair, new("CONTAINS_OP", step.arg)]
    call = [*pair, new("BINARY_OP", BinaryOp.ADD)]
    if hook is _MATCH:
        return [*call, new("UNPACK_SEQUENCE", 2), step]
    if hook is _FLAG:
        return [new("COPY", 1), new("LOAD_CONST", _FLAGS[step.name]), *call]
    if hook is _PROBE:
        name = step.arg if isinstance(step.arg, str) else step.arg[-1]
        return [new("COPY", 1), new("LOAD_CONST", name), *call, new("POP_TOP"), step]
    return call
