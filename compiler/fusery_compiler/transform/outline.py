"""The part of a script that bears on its choices, in the order in which it runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from mlir import ir

from fusery.schedule.choices import Choice, Guards, Selection
from fusery_compiler.ir.context import invalid, place
from fusery_compiler.transform.smt import Formula

_MAX_OPERATIONS = 20_000  # once includes are expanded, which can double the count at each level
_MAX_DEPTH = 64


@dataclass(frozen=True)
class Knob:
    op: ir.Operation
    choice: Choice


@dataclass(frozen=True)
class Branch:
    op: ir.Operation
    choice: Choice
    regions: tuple[tuple["Step", ...], ...]


@dataclass(frozen=True)
class Switch:
    """An alternatives whose region is picked by its operand, so that it is no choice."""

    op: ir.Operation
    choice: Choice
    regions: tuple[tuple["Step", ...], ...]


@dataclass(frozen=True)
class Constant:
    result: ir.Value
    value: Selection


@dataclass(frozen=True)
class Forward:
    """Parameters passed into or out of a region or a sequence."""

    sources: tuple[ir.Value, ...]
    targets: tuple[ir.Value, ...]


@dataclass(frozen=True)
class Constrain:
    op: ir.Operation
    formula: Formula
    guards: Guards


Step: TypeAlias = Knob | Branch | Switch | Constant | Forward | Constrain


def selection_of(attribute: ir.Attribute) -> Selection:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.DictAttr):
        return {named.name: selection_of(named.attr) for named in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return [selection_of(element) for element in attribute]
    return str(attribute)


def outline(entry: ir.Operation, sequences: Mapping[str, ir.Operation]) -> tuple[Step, ...]:
    """The steps that `entry` can reach, with the sequences that it calls expanded in place."""
    return tuple(_Outliner(sequences).region(entry.regions[0], (), 0))


class _Outliner:
    def __init__(self, sequences: Mapping[str, ir.Operation]) -> None:
        self.sequences = sequences
        self.visited = 0

    def region(self, region: ir.Region, guards: Guards, depth: int) -> list[Step]:
        steps = []
        for block in region:
            for view in block:
                steps += self.operation(view.operation, guards, depth + 1)
        return steps

    def operation(self, op: ir.Operation, guards: Guards, depth: int) -> list[Step]:
        self.visited += 1
        if depth > _MAX_DEPTH:
            raise invalid(op, f"sequences recurse, or nest more than {_MAX_DEPTH} deep")
        if self.visited > _MAX_OPERATIONS:
            raise invalid(op, f"the script expands to more than {_MAX_OPERATIONS} operations")
        match op.name:
            case "transform.tune.knob":
                return [Knob(op, _knob(op, guards))]
            case "transform.tune.alternatives":
                return [self.branch(op, guards, depth)]
            case "transform.param.constant":
                return [Constant(op.result, selection_of(op.attributes["value"]))]
            case "transform.smt.constrain_params":
                return [Constrain(op, Formula.of(op.regions[0].blocks[0]), guards)]
            case "transform.include":
                body = self.callee(op, op.attributes["target"])
                enter = Forward(tuple(op.operands), tuple(body.blocks[0].arguments))
                return [enter, *self.region(body, guards, depth), _leave(body, op)]
        regions = [*op.regions, *(self.callee(op, symbol) for symbol in _called(op))]
        return [step for region in regions for step in self.region(region, guards, depth)]

    def branch(self, op: ir.Operation, guards: Guards, depth: int) -> Branch | Switch:
        name = op.attributes["name"].value
        options = tuple(range(len(op.regions)))
        selected = _optional(op, "selected_region_attr")
        choice = Choice(name, "alternatives", options, selected, guards, place(op.location))
        regions = tuple(
            (*self.region(region, (*guards, (name, i)), depth), _leave(region, op))
            for i, region in enumerate(op.regions)
        )
        return Switch(op, choice, regions) if len(op.operands) else Branch(op, choice, regions)

    def callee(self, op: ir.Operation, symbol: ir.Attribute) -> ir.Region:
        sequence = self.sequences.get(symbol.value)
        if sequence is None or not len(sequence.regions[0].blocks):
            raise invalid(op, f"the script does not define {symbol}")
        return sequence.regions[0]


def _knob(op: ir.Operation, guards: Guards) -> Choice:
    listed = op.attributes["options"]
    options = tuple(selection_of(listed)) if isinstance(listed, ir.ArrayAttr) else None
    name, selected = op.attributes["name"].value, _optional(op, "selected")
    if options == ():
        raise invalid(op, f"knob '{name}' has no options")
    return Choice(name, "knob", options, selected, guards, place(op.location))


def _optional(op: ir.Operation, name: str) -> Selection | None:
    return selection_of(op.attributes[name]) if name in op.attributes else None


def _leave(region: ir.Region, op: ir.Operation) -> Forward:
    body = region.blocks[0].operations
    return Forward(tuple(body[len(body) - 1].operands), tuple(op.results))


def _called(op: ir.Operation) -> list[ir.Attribute]:
    if op.name == "transform.collect_matching":
        return [op.attributes["matcher"]]
    if op.name == "transform.foreach_match":
        pairs = zip(op.attributes["matchers"], op.attributes["actions"])
        return [symbol for pair in pairs for symbol in pair]
    return []
