"""The rewrite of a function's statements. Each block becomes a closure over the same variables.

    if x > 0:                  def yes(): nonlocal y; y = x; return BREAK
        y = x           ->     return if_(x > 0, yes, None, site)()
        break

A block gives an `Exit` in place of a jump, and the statements behind it are one more block.
"""

import ast
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fusery.tracing.flow import histories, names
from fusery.tracing.flow.building import BLOCK, assign, at, call, define, load, ours, thunk
from fusery.tracing.flow.expressions import Expressions, reads_frame
from fusery.tracing.flow.names import Names

_CONTROL = (ast.If, ast.For, ast.While)
# Unless the function raises one of these itself, it shows while tracing.
_HARMLESS = {"AttributeError", "ImportError", "ModuleNotFoundError", "KeyError", "TypeError"}
_APPEND = "<append>"
_NONE = ast.Constant(None)


def rewrite(node: Any, in_class: bool, doubtful: Names = frozenset()) -> Any:
    """A function, a lambda or a class, in place. `doubtful` are variables around it."""
    if isinstance(node, ast.ClassDef):
        visitor = Expressions(doubtful, None, lambda x: rewrite(x, True, doubtful), moves=False)
        node.body = list(map(visitor.visit, node.body))
    elif isinstance(node, ast.Lambda) or not _is_suited(node):
        visitor = _expressions(node, in_class, doubtful)
        is_list = isinstance(node.body, list)
        node.body = list(map(visitor.visit, node.body)) if is_list else visitor.visit(node.body)
    else:
        node.body = _Function(node, in_class, doubtful).body
    return node


def _expressions(node: Any, in_class: bool, doubtful: Names) -> Expressions:
    first = next((x.arg for x in (*node.args.posonlyargs, *node.args.args) if in_class), None)
    return Expressions(doubtful, first, lambda x: rewrite(x, in_class, doubtful), moves=True)


def _is_suited(function: Any) -> bool:
    """Whether its blocks mean the same in functions of their own."""
    for node in names.own_nodes(function.body):
        if isinstance(node, ast.Yield | ast.YieldFrom) or reads_frame(node):
            return False
        is_try = isinstance(node, names.TRIES)
        if is_try and names.jumps([*node.finalbody, *(node.body if node.orelse else ())]):  # type: ignore[attr-defined]
            return False
    return isinstance(function, ast.FunctionDef)


def _plain(block: list[ast.stmt]) -> list[ast.stmt]:
    """With fewer kinds of statement, and with what follows a sure jump moved to the other arm."""
    result: list[ast.stmt] = []
    for index, node in enumerate(block):
        rest = block[index + 1 :]
        if isinstance(node, ast.Global | ast.Nonlocal):
            node = at(node, ast.Pass())
        elif isinstance(node, ast.AnnAssign):
            node = at(node, ast.Assign([node.target], node.value) if node.value else ast.Pass())
        elif isinstance(node, ast.If) and rest:
            ends = [names.always_jumps(arm) for arm in (node.body, node.orelse)]
            if any(ends):
                (node.orelse if ends[0] else node.body).extend(rest)
                block = []
        for inner in names.blocks_of(node):
            inner[:] = _plain(inner)
        result.append(_as_if(node) if isinstance(node, ast.Assert) and __debug__ else node)
        if not block:
            break
    return result


def _as_if(node: ast.Assert) -> ast.stmt:
    failing = ast.Assert(ast.Constant(False), node.msg)
    return at(node, ast.If(ast.UnaryOp(ast.Not(), node.test), [failing], []))


class _Function:
    def __init__(self, node: ast.FunctionDef, in_class: bool, around: Names) -> None:
        own = list(names.own_nodes(node.body))
        self.globals, nonlocals = (
            frozenset(name for x in own if isinstance(x, kind) for name in x.names)
            for kind in (ast.Global, ast.Nonlocal)
        )
        self.locals = names.stored(node.body) - self.globals - nonlocals
        statements = _plain(node.body)
        self.live = names.Liveness(statements, names.captured(statements) | nonlocals)
        # A traced branch or loop may leave these set on some paths only.
        unset = (self.live.at_entry & self.locals) - names.parameters(node.args)
        deleted = names.stored(x for x in own if isinstance(x, ast.Delete | ast.ExceptHandler))
        chosen = names.stored(x for x in names.own_nodes(statements) if isinstance(x, _CONTROL))
        chosen = self.locals if names.jumps(x for x in statements if names.blocks_of(x)) else chosen
        self.optional = chosen & self.locals & set(map(names.tested_for_none, own))
        self.doubtful = (unset | deleted) & chosen | self.optional
        self.private = self.locals - self.doubtful - names.captured(statements)
        self.expressions = _expressions(node, in_class, around | self.doubtful)
        self._numbers = itertools.count()
        start: list[ast.stmt] = [*self._declared(self.globals | nonlocals)]
        if self.locals:  # which stay this function's own, wherever they are set
            start.append(ast.If(ast.Constant(False), [assign(sorted(self.locals), _NONE)], []))
        if unset & chosen:
            start.append(assign(sorted(unset & chosen), ours("UNSET")))
        self.body = [*(at(node.body[0], x) for x in start), *self.block(statements, is_top=True)]

    def _declared(self, variables: Names) -> list[ast.stmt]:
        groups = (ast.Global, variables & self.globals), (ast.Nonlocal, variables - self.globals)
        return [kind(sorted(group)) for kind, group in groups if group]

    def block(self, block: Sequence[ast.stmt], is_top: bool = False) -> list[ast.stmt]:
        """Within a closure, unless it `is_top`."""
        result: list[ast.stmt] = []
        for index, node in enumerate(block):
            if not (names.blocks_of(node) and names.jumps([node])):
                result += (at(node, x) for x in self._statement(node, is_top))
                continue
            site, rest = self._site(block[index:], self.live.after_block[node]), block[index + 1 :]
            before: list[ast.stmt] = []
            exit = self._call(node, before)
            if rest:
                exit = call(call("then", exit, self._closure(rest, before), site))
            before.append(ast.Return(call("result", exit) if is_top else exit))
            return [*result, *(at(node, x) for x in before)]
        return result

    def _statement(self, node: ast.stmt, is_top: bool) -> list[ast.stmt]:
        """One that is a jump, or holds none."""
        visit, before = self.expressions.visit, list[ast.stmt]()
        match node:
            case ast.Return(value) if not is_top:
                return [ast.Return(call("returning", visit(value) if value else _NONE))]
            case ast.Break() | ast.Continue():
                return [ast.Return(ours(type(node).__name__.upper()))]
            case ast.Assign([ast.Name(name)], ast.Constant(None)) if name in self.optional:
                return [assign([name], ours("NONE"))]
            case ast.AugAssign(ast.Name(name)) if name in self.expressions.doubtful:
                return [assign([name], visit(at(node, load(name)))), visit(node)]
            case ast.If() | ast.For() | ast.While():
                last = ast.Expr(self._call(node, before))
                return [*before, last]
        return [self._compound(node) if names.blocks_of(node) else visit(node)]

    def _compound(self, node: ast.stmt) -> ast.stmt:
        """A `with`, a `try` or a `match`, which stays what it is."""
        caught, blocks = _caught_by(node), [(block, block[:]) for block in names.blocks_of(node)]
        for block, _ in blocks:
            block.clear()
        self.expressions.visit(node)
        for block, statements in blocks:
            block += self.block(statements)
        if caught and isinstance(node, (*names.TRIES, ast.With)):
            may_be_traced = isinstance(node, ast.With) or _HARMLESS.issuperset(caught)
            trying = call("trying", ast.Constant(caught), ast.Constant(may_be_traced))  # type: ignore[arg-type]
            node.body = [at(node, ast.With([ast.withitem(trying)], node.body))]
        return node

    def _call(self, node: ast.stmt, before: list[ast.stmt]) -> ast.expr:
        """An expression that runs a statement and gives its exit. Its closures go in `before`."""
        if not isinstance(node, _CONTROL):
            declared = self._declared(names.stored([node]))
            return call(self._define([*declared, self._compound(node)], before))
        site = self._site([node], self.live.after[node], self.live.in_body.get(node))
        orelse = self._closure(node.orelse, before)
        if isinstance(node, ast.If):
            yes = self._closure(node.body, before)
            return call(call("if_", self.expressions.test(node.test), yes, orelse, site))
        if isinstance(node, ast.For):
            first = at(node.target, ast.Assign([node.target], load("<item>")))
            if lists := self._take_appends(node):
                body = self._closure([first, *node.body], before, "<item>", _APPEND)
                given = thunk(ast.Tuple(list(map(load, lists)), ast.Load()))
                items = self.expressions.iterable(node.iter)
                return call(ours("for_", histories), items, body, given, site)
            body = self._closure([first, *node.body], before, "<item>")
            return call("for_", self.expressions.iterable(node.iter), body, orelse, site)
        test = [
            *self._declared(names.stored([node.test])),
            ast.Return(self.expressions.test(node.test)),
        ]
        return call(
            "while_", self._define(test, before), self._closure(node.body, before), orelse, site
        )

    def _take_appends(self, loop: ast.For) -> list[str]:
        """The variables that a loop names only to append to them in every step. It now calls its
        second parameter for that."""
        if loop.orelse or names.jumps(loop.body):
            return []
        mentions = Counter(x.id for x in ast.walk(loop) if isinstance(x, ast.Name))
        lists: list[str] = []
        for node in loop.body:
            match node:
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item], [])) if (
                    name in self.private and mentions[name] == 1 and type(item) is not ast.Starred
                ):
                    node.value = at(node, call(load(_APPEND), ast.Constant(len(lists)), item))
                    lists.append(name)
        return lists

    def _closure(self, block: Sequence[ast.stmt], before: list[ast.stmt], *takes: str) -> ast.expr:
        if not block:
            return ast.Constant(None)
        declared = self._declared(names.stored(block))
        return self._define([*declared, *self.block(block)], before, *takes)

    def _define(self, body: list[ast.stmt], before: list[ast.stmt], *takes: str) -> ast.expr:
        before.append(define(name := f"{BLOCK}{next(self._numbers)}", takes, body))
        return load(name)

    def _site(self, block: Sequence[ast.stmt], live: Names, read: Names | None = None) -> ast.expr:
        changed = names.stored(block) & self.locals
        fresh = frozenset() if read is None else changed - read
        return ast.Constant((tuple(sorted(changed - live)), tuple(sorted(fresh))))  # type: ignore[arg-type]


def _caught_by(node: ast.stmt) -> tuple[str, ...]:
    """The classes that a `try` or a `with suppress` catches. What a name may hide is any class."""
    kinds: list[ast.expr | None] = []
    for handler in getattr(node, "handlers", ()):
        kinds += handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    for item in getattr(node, "items", ()):
        match item.context_expr:
            case ast.Call(ast.Name("suppress") | ast.Attribute(_, "suppress"), args):
                kinds += args
    found = (getattr(kind, "id", "") for kind in kinds)
    return tuple(name if name in _HARMLESS else "BaseException" for name in found)
