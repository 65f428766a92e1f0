"""Arithmetic and comparisons on knobs, written out as `transform.smt.constrain_params`."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusery.errors import ArgumentError
from fusery.schedule.writer import INTEGER, Value, Writer, assigning, names, types, yielding

_INT, _BOOL = "!smt.int", "!smt.bool"


def _operator(op: str, sort: str = _INT) -> Callable[["Term", "Term | int"], "Term"]:
    return lambda a, b: _applied(op + " {}, {}", a, b, sort=sort)


@dataclass(frozen=True, eq=False)
class Term:
    """A knob, or an expression over knobs. Join conditions with `&`, `|` and `~`."""

    syntax: str  # of its op, with a {} for each operand
    operands: tuple["Term", ...] = ()
    sort: str = _INT
    parameter: Value | None = None  # of a knob

    __add__ = __radd__ = _operator("smt.int.add")
    __sub__ = _operator("smt.int.sub")
    __mul__ = __rmul__ = _operator("smt.int.mul")
    __floordiv__ = _operator("smt.int.div")
    __mod__ = _operator("smt.int.mod")
    __lt__ = _operator("smt.int.cmp lt", _BOOL)
    __le__ = _operator("smt.int.cmp le", _BOOL)
    __gt__ = _operator("smt.int.cmp gt", _BOOL)
    __ge__ = _operator("smt.int.cmp ge", _BOOL)
    __and__ = _operator("smt.and", _BOOL)
    __or__ = _operator("smt.or", _BOOL)

    def __rsub__(self, other: int) -> "Term":
        return _term(other) - self

    def __rfloordiv__(self, other: int) -> "Term":
        return _term(other) // self

    def __rmod__(self, other: int) -> "Term":
        return _term(other) % self

    def __eq__(self, other: "Term | int") -> "Term":  # type: ignore[override]
        return _applied(f"smt.eq {{}}, {{}} : {self.sort}", self, other, sort=_BOOL)

    def __ne__(self, other: "Term | int") -> "Term":  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> "Term":
        return _applied("smt.not {}", self, sort=_BOOL)

    def __bool__(self) -> bool:
        raise ArgumentError(
            "a knob has no value until the schedule is resolved",
            hint="use alternatives() for a branch, and &, | and ~ within constrain()",
        )


def of_parameter(parameter: Value) -> Term:
    return Term("", sort=_BOOL if parameter.type.endswith("<i1>") else _INT, parameter=parameter)


def parameter_of(term: Term) -> Value:
    return term.parameter or write_constraint([], [term])[0]


def write_constraint(conditions: Sequence[Term], results: Sequence[Term] = ()) -> list[Value]:
    """One op that asserts `conditions` and yields `results`."""
    writer = Writer.current()
    terms = _operands_first([*conditions, *results])
    parameters = [term.parameter for term in terms if term.parameter]
    values = {id(term): writer.fresh(term.sort) for term in terms}
    arguments = [values[id(term)] for term in terms if term.parameter]
    yielded = [writer.fresh(INTEGER) for _ in results]
    signature = f"({names(parameters)}) : ({types(parameters)}) -> ({types(yielded)})"
    with writer.region(f"{assigning(yielded)}transform.smt.constrain_params{signature}"):
        writer.line(f"^bb0({', '.join(f'{a}: {a.type}' for a in arguments)}):")
        for term in terms:
            if not term.parameter:
                operands = [values[id(operand)] for operand in term.operands]
                writer.op(f"{values[id(term)]} = {term.syntax.format(*operands)}")
        for condition in conditions:
            writer.op(f"smt.assert {values[id(condition)]}")
        writer.op(yielding([values[id(result)] for result in results], "smt.yield"))
    return yielded


def _term(value: "Term | int") -> Term:
    if isinstance(value, Term):
        return value
    if not hasattr(value, "__index__"):
        raise ArgumentError(f"constraints are over integers, not {value!r}")
    return Term(f"smt.int.constant {operator.index(value)}")


def _applied(syntax: str, *operands: "Term | int", sort: str = _INT) -> Term:
    return Term(syntax, tuple(map(_term, operands)), sort)


def _operands_first(roots: Sequence[Term]) -> list[Term]:
    ordered: dict[int, Term] = {}

    def visit(term: Term) -> None:
        if id(term) not in ordered:
            for operand in term.operands:
                visit(operand)
            ordered[id(term)] = term

    for root in roots:
        visit(root)
    return list(ordered.values())
