"""Finding a function's source, and compiling its rewrite in place of its code."""

import __future__

import ast
import copy
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from fusery.tracing.flow import expressions, folds, names, syntax
from fusery.tracing.flow.building import BLOCK, MODULES, at, define

_OWN, _AROUND = "<own>", "<around>"
_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])
_CALLS = expressions.CONVERSIONS | folds.NAMES | {expressions.CONSTRUCTOR}
# These differ with what else the compiler saw of the file.
_INCIDENTAL = {"PUSH_NULL", "NOP", "EXTENDED_ARG", "RESUME", "MAKE_CELL", "COPY_FREE_VARS"}
_INCIDENTAL |= {"RETURN_VALUE", "RETURN_CONST", "RETURN_GENERATOR", "POP_TOP", "KW_NAMES"}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    return (step for each in _codes(code) for step in dis.get_instructions(each))


@functools.lru_cache(maxsize=1024)
def has_loop(code: CodeType) -> bool:
    return any(step.opcode in _JUMPS and step.argval <= step.offset for step in _steps(code))


def rewritten(code: CodeType) -> CodeType:
    """The same code if it has nothing to rewrite, or no source. `linked` makes it whole."""
    chooses = any(step.opcode in _JUMPS or step.opname == "UNARY_NOT" for step in _steps(code))
    if not chooses and all(_CALLS.isdisjoint(each.co_names) for each in _codes(code)):
        return code
    for _ in range(2):
        for node, owner in _definitions("".join(linecache.getlines(code.co_filename)), code):
            if _is_source_of(code, node, owner):
                new = syntax.rewrite(copy.deepcopy(node), "__class__" in code.co_freevars)
                return _named(_compiled(new, owner, code), code, code)
        linecache.checkcache(code.co_filename)  # the file may have been edited and loaded again
    return code


def linked(constant: Any) -> Any:
    """A constant of the rewritten code, or the module that it stands for."""
    return MODULES.get(constant, constant) if isinstance(constant, str) else constant


@functools.lru_cache(maxsize=16)
def _functions(text: str) -> list[tuple[Any, str | None]]:
    """Each in a file, with the name of the nearest class around it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[tuple[ast.AST, str | None]] = [(ast.parse(text), None)]
    except (SyntaxError, ValueError):
        return []
    found = []
    while pending:
        node, owner = pending.pop()
        found += [(node, owner)] * isinstance(node, names.FUNCTIONS)
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += ((child, owner) for child in ast.iter_child_nodes(node))
    return found


def _definitions(text: str, code: CodeType) -> Iterator[tuple[Any, str | None]]:
    for node, owner in _functions(text):
        line = [*getattr(node, "decorator_list", ()), node][0].lineno
        if (getattr(node, "name", "<lambda>"), line) == (code.co_name, code.co_firstlineno):
            yield node, owner


def _is_source_of(code: CodeType, node: Any, owner: str | None) -> bool:
    """pytest rewrites assertions, so their lines are left out."""
    asserts = (x for x in ast.walk(node) if isinstance(x, ast.Assert))
    skipped = {line for x in asserts for line in range(x.lineno, (x.end_lineno or 0) + 1)}
    try:
        again = _compiled(node, owner, code)
    except SyntaxError:
        return False
    return again.co_freevars == code.co_freevars and _work(again, skipped) == _work(code, skipped)


def _work(code: CodeType, skipped: set[int]) -> set[tuple[Any, ...]]:
    """What its instructions do, each with the place in the source where that ends."""
    found = set()
    for step in _steps(code):
        place, value = step.positions, step.argval
        if not place or not place.lineno or place.lineno in skipped or step.opname in _INCIDENTAL:
            continue
        is_name = isinstance(value, str) and "<locals>" in value
        if not (is_name or isinstance(value, CodeType) or step.argrepr == "None"):
            what = None if step.opcode in _JUMPS else repr(value)
            what = repr(sorted(map(repr, value))) if isinstance(value, frozenset) else what
            name = step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
            end = () if isinstance(value, tuple) else (place.end_lineno, place.end_col_offset)
            found.add((name, what, *end))  # the names of keywords, a tuple, have no fixed place
    return found


def _compiled(node: Any, owner: str | None, like: CodeType) -> CodeType:
    """In a function that has the variables of its closure, in a class that mangles its names."""
    own = ast.Expr(node) if isinstance(node, ast.Lambda) else copy.copy(node)
    own.name = _OWN  # type: ignore[union-attr]
    around: Any = define(_AROUND, like.co_freevars, [own])
    if owner is not None:
        around, inner = ast.parse("class C: pass").body[0], around
        around.name, around.body = owner, [at(node, inner)]
    module = ast.fix_missing_locations(ast.Module([at(node, around)], []))
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    [code] = (x for x in _codes(code) if x.co_name == _AROUND)
    if isinstance(node, ast.Lambda):  # which comes after those among its defaults
        return [x for x in code.co_consts if isinstance(x, CodeType)][-1]
    return next(x for x in _codes(code) if x.co_name == _OWN)


def _named(code: CodeType, real: CodeType, function: CodeType, root: str = "") -> CodeType:
    """With the names that `real` has. A block goes by that of the `function` that it is part of."""
    is_root, root = not root, root or code.co_qualname

    def qualified(name: str) -> str:
        parts = name.replace(root, real.co_qualname, 1).split(".<locals>.")
        return ".<locals>.".join(part for part in parts if not part.startswith(BLOCK))

    is_block = is_root or code.co_name.startswith(BLOCK)
    code = code.replace(
        co_name=function.co_name if is_block else code.co_name,
        co_qualname=qualified(code.co_qualname),
    )

    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _named(value, real, code, root)
        return qualified(value) if isinstance(value, str) and value.startswith(root) else value

    return code.replace(co_consts=tuple(map(constant, code.co_consts)))
