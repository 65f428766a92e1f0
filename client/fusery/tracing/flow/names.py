"""Which variables a piece of source sets, reads and may still need, and how it may jump."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
SCOPES = (*FUNCTIONS, ast.ClassDef)
TRIES = (ast.Try, ast.TryStar)
_CONSUMERS = {"sum", "min", "max", "any", "all", "list", "tuple", "set", "dict", "sorted"}

Names = frozenset[str]


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All below these but the bodies of functions and classes."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        body = getattr(node, "body", None) if isinstance(node, SCOPES) else None
        inner = body if isinstance(body, list) else [body]
        pending += (x for x in ast.iter_child_nodes(node) if x not in inner)


def stored(roots: Iterable[ast.AST]) -> Names:
    found, private = set(), set[ast.AST]()
    for node in own_nodes(roots):
        if isinstance(node, ast.comprehension):
            private.update(ast.walk(node.target))
        elif isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load) and node not in private:
                found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping):
            found.add(node.rest or "")
        elif isinstance(node, (*SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            found.add(getattr(node, "name", None) or "")
    return frozenset(found - {""})


def loaded(roots: Iterable[ast.AST]) -> Names:
    """With those that the functions within them read from around them."""
    return frozenset(name for root in roots for name in _loaded(root))


def _loaded(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    if isinstance(node, ast.Nonlocal):
        return set(node.names)
    if isinstance(node, FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        shared = {x for y in own_nodes(body) if isinstance(y, ast.Nonlocal) for x in y.names}
        own = (parameters(node.args) | stored(body)) - shared
        around = (x for x in ast.iter_child_nodes(node) if x not in body)
        return {*(loaded(body) - own), *loaded(around)}
    found = set(loaded(ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.add(node.target.id)
    if generators := list(getattr(node, "generators", ())):
        found = found - stored(x.target for x in generators) | _loaded(generators[0].iter)
    return found


def parameters(args: ast.arguments) -> Names:
    every = *args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg
    return frozenset(x.arg for x in every if x)


def captured(body: Sequence[ast.stmt]) -> Names:
    """Those that inner functions and generators may read or set at any time."""
    nodes, spent = list(own_nodes(body)), set[ast.AST]()
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in _CONSUMERS:
            spent.update(x for x in node.args[:1] if isinstance(x, ast.GeneratorExp))
            spent.update(x.value for x in node.keywords if x.arg == "key")
    return loaded(x for x in nodes if isinstance(x, (*SCOPES, ast.GeneratorExp)) and x not in spent)


def tested_for_none(node: ast.AST) -> str | None:
    match node:
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            return name
    return None


def jumps(statements: Iterable[ast.AST]) -> frozenset[type]:
    """Which of `return`, `break` and `continue` may leave these."""
    found: set[type] = set()
    for node in statements:
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            found.add(type(node))
        elif isinstance(node, ast.For | ast.While):
            found |= jumps(node.body) & {ast.Return} | jumps(node.orelse)
        elif not isinstance(node, (*SCOPES, ast.expr)):
            found |= jumps(ast.iter_child_nodes(node))
    return frozenset(found)


def always_jumps(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return always_jumps(last.body) and always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue)


@dataclass(frozen=True)
class _Targets:
    """What is live where a jump or an exception leads."""

    always: Names
    at_break: Names = frozenset()
    at_continue: Names = frozenset()

    def after(self, statements: Sequence[ast.stmt], live: Names) -> Names:
        found = jumps(statements)
        live = live | self.at_break if ast.Break in found else live
        return self.always | (live | self.at_continue if ast.Continue in found else live)


class Liveness:
    """Which variables something may still read, at the places where paths meet."""

    def __init__(self, body: Sequence[ast.stmt], always: Names) -> None:
        self.after: dict[ast.stmt, Names] = {}  # the statement, however it ends; or between steps
        self.after_block: dict[ast.stmt, Names] = {}  # the statement and those behind it
        self.in_body: dict[ast.stmt, Names] = {}  # at the start of a loop's step
        self.at_entry = self._block(body, always, _Targets(always))

    def _block(self, block: Sequence[ast.stmt], end: Names, targets: _Targets) -> Names:
        live, last = end | targets.always, end | targets.always
        for node in reversed(block):
            self.after[node] = targets.after([node], live)
            self.after_block[node] = last = targets.after([node], last)
            live = self._statement(node, live, targets) | targets.always
        return live

    def _statement(self, node: ast.stmt, live: Names, targets: _Targets) -> Names:
        match node:
            case ast.Return():
                return loaded([node])
            case ast.Break():
                return targets.at_break
            case ast.Continue():
                return targets.at_continue
            case ast.If():
                arms = (self._block(block, live, targets) for block in (node.body, node.orelse))
                return loaded([node.test]).union(*arms)
            case ast.For() | ast.While():
                return self._loop(node, live, targets)
            case ast.Assign() | ast.Import() | ast.ImportFrom() | ast.FunctionDef():
                is_sure = not any(isinstance(x, ast.NamedExpr) for x in own_nodes([node]))
                return (live - stored([node]) if is_sure else live) | loaded([node])
        if blocks := blocks_of(node):
            return self._opaque(node, blocks, live, targets)
        return live | loaded([node])

    def _opaque(
        self, node: ast.stmt, blocks: list[list[ast.stmt]], live: Names, targets: _Targets
    ) -> Names:
        """`match`, or `with` and `try`, which an exception may leave anywhere."""
        head = [x for x in own_nodes([node]) if isinstance(x, ast.withitem | ast.pattern)]
        head += [x.guard for x in getattr(node, "cases", ()) if x.guard]
        read = loaded([*head, *([node.subject] if isinstance(node, ast.Match) else [])])
        if isinstance(node, TRIES):
            read |= loaded([*node.handlers, *node.orelse, *node.finalbody])
        if not isinstance(node, ast.Match):
            around = targets.after([node], live)
            targets = replace(targets, always=around | (read if isinstance(node, TRIES) else live))
        return read.union(live, *(self._block(block, live, targets) for block in blocks))

    def _loop(self, node: ast.For | ast.While, live: Names, targets: _Targets) -> Names:
        is_for = isinstance(node, ast.For)
        first = node.target if isinstance(node, ast.For) else node.test
        head = self._block(node.orelse, live, targets) | (
            frozenset() if is_for else loaded([first])
        )
        while True:
            inside = self._block(node.body, head, _Targets(targets.always, live, head))
            inside = inside - stored([first]) | loaded([first]) if is_for else inside
            if inside <= head:
                break
            head |= inside
        self.after[node] |= head
        self.in_body[node] = inside
        return head | loaded([node.iter]) if isinstance(node, ast.For) else head


def blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements in it that run in its own scope."""
    if isinstance(node, SCOPES):
        return []
    parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    found = (getattr(x, name, None) for x in parts for name in ("body", "orelse", "finalbody"))
    return [block for block in found if block]
