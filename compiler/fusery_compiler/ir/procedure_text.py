"""A procedure as the text that is hashed, stored and sent to a back end.

It is one call in Python's syntax, which is parsed and never run. Registers and memories are
numbered as they appear, so it holds no names, and equal loops have equal texts.
"""

import ast
import dataclasses
import textwrap
from typing import Any, get_args

from fusery.errors import CompileError
from fusery.graph import Primitive, serialize
from fusery.graph.spec import SHORT_NAMES
from fusery_compiler.ir.linear import Immediate, Linear, Register, scalar_of
from fusery_compiler.ir.procedures import Block, Memory, MultiplyAdd, Procedure, Statement

_HEADER = '# fusery.procedure attributes {device = "cpu"}\n'
_DTYPES = {name: dtype for dtype, name in SHORT_NAMES.items()}
_DEFINING = ("result", "results", "index", "carried")  # the fields that give registers values
_PARTS = {kind.__name__: kind for kind in (*get_args(Statement), Block, Procedure, MultiplyAdd)}


def is_procedure(source: str) -> bool:
    """Any other kernel is in the `fusery` dialect."""
    return source.startswith(_HEADER)


def write(procedure: Procedure) -> str:
    numbers: dict[Register | Memory, int] = {}

    def number(thing: Register | Memory) -> int:
        return numbers.setdefault(thing, len(numbers))

    def spell(x: Any) -> str:
        match x:
            case Register():
                return f"{SHORT_NAMES[x.dtype]}_{number(x)}"
            case Memory():
                return f"{SHORT_NAMES[x.dtype]}_{number(x)}[{x.size}]"
            case Immediate():
                return f"{SHORT_NAMES[x.dtype]}('{x.data.hex()}')"
            case Linear():
                terms = sorted(x.terms, key=lambda term: number(term[0]))
                words = [spell(r) + f" * {factor}" * (factor != 1) for r, factor in terms]
                return " + ".join(words + [str(x.constant)] * bool(x.constant or not words))
            case tuple():
                return f"[{', '.join(map(spell, x))}]"
            case Block():
                lines = "".join(f"{spell(each)},\n" for each in x.statements)
                return f"Block([\n{textwrap.indent(lines, '  ')}], {spell(x.yields)})"
            case Primitive() if not isinstance(x, MultiplyAdd):
                listed = (f"{key}={value!r}" for key, value in serialize.attributes(x).items())
                return f"{x.tag}({', '.join(listed)})"
        values = [(each, getattr(x, each.name)) for each in dataclasses.fields(x)]
        given = ((each, value) for each, value in values if value != each.default)
        listed = (f"{f.name}={value!r}" if f.kw_only else spell(value) for f, value in given)
        return f"{type(x).__name__}({', '.join(listed)})"

    return f"{_HEADER}{spell(procedure)}\n"


def read(source: str) -> Procedure:
    named: dict[str, Any] = {}

    def register(name: str) -> Register:
        dtype, number = name.split("_")
        found: Register = named.setdefault(name, Register(int(number), _DTYPES[dtype]))
        return found

    def call(name: str, arguments: list[ast.expr], keywords: dict[str, Any]) -> Any:
        if name in _DTYPES:
            return Immediate(_DTYPES[name], bytes.fromhex(ast.literal_eval(arguments[0])))
        if name not in _PARTS:
            return serialize.decode_primitive(name, keywords)
        given = zip(arguments, dataclasses.fields(_PARTS[name]))
        parts = [part(x, field.name in _DEFINING) for x, field in given]
        return _PARTS[name](*parts, **keywords)

    def part(node: ast.expr, defines: bool = False) -> Any:
        match node:
            case ast.Name(name):
                return register(name) if defines else scalar_of(register(name))
            case ast.Subscript(ast.Name(name), ast.Constant(int(size))):
                return named.setdefault(name, Memory(_DTYPES[name.split("_")[0]], size))
            case ast.Constant() | ast.UnaryOp():
                return Linear.of(int(ast.literal_eval(node)))
            case ast.BinOp(a, ast.Add(), b):
                return part(a) + part(b)
            case ast.BinOp(a, ast.Mult(), b):
                return part(a) * ast.literal_eval(b)
            case ast.List(items):
                return tuple(part(x, defines) for x in items)
            case ast.Call(ast.Name(name), arguments, keywords):
                given = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                return call(name, arguments, given)
        raise CompileError(f"a procedure cannot hold {ast.unparse(node):.60}")

    procedure: Procedure = part(ast.parse(source, mode="eval").body)
    return procedure
