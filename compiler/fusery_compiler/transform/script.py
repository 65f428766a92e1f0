"""A parsed Transform script."""

import functools
import hashlib
import io
import itertools
from collections.abc import Mapping
from typing import TypeAlias

from mlir import ir

from fusery.errors import ScheduleError
from fusery.schedule.choices import MAIN, Choice, Constraint, Selection
from fusery.schedule.source import clean
from fusery_compiler.ir.context import failure, invalid, operations, place, plain
from fusery_compiler.transform import space
from fusery_compiler.transform.outline import Branch, Constrain, Knob, Step, outline, selection_of
from fusery_compiler.transform.smt import Undecided

ScriptLike: TypeAlias = "str | bytes | ir.Module | ir.Operation | ir.OpView"
KERNELS = "fusery.kernels"  # on the module: the kernels that the script is for
SELECTIONS = "fusery.selections"  # on the module: choices made kernel by kernel
DECISIONS = "fusery.decisions"  # on the module: answers to the planner's questions
TARGET = "fusery.target"  # on the module: the one whose built-in schedules those are for
SCOPE = KERNELS, SELECTIONS, DECISIONS, TARGET
_NAMED_SEQUENCE = "transform.named_sequence"
_TOP_LEVEL = ("transform.sequence", "transform.with_pdl_patterns")


class Script:
    """A private copy of a script's named sequences, one of which is the entry point.

    `source` is text, bytecode, a module, or an operation within one. Use it inside
    `mlir_context()`. `name` stands for it in locations.
    """

    def __init__(self, source: ScriptLike, sequence: str = MAIN, name: str = "schedule") -> None:
        root = _parsed(source, name) if isinstance(source, str | bytes) else source.operation
        if _is_sequence(root) and sequence == MAIN:
            sequence = root.attributes["sym_name"].value
        if root.context is not ir.Context.current:
            root = _parsed(_entry(root, sequence).parent.get_asm(enable_debug_info=True), name)
        self.sequence = sequence
        self.selections: dict[str, Selection] = {}  # the active choices, once resolved
        self.module = ir.Module.create(ir.Location.unknown())
        self.module.operation.attributes["transform.with_named_sequence"] = ir.UnitAttr.get()
        self.sequences: dict[str, ir.Operation] = {}
        self.strays: list[str | None] = []  # where top-level transforms lie that would not run
        holder = _entry(root, sequence).parent
        for key in SCOPE:
            if key in holder.attributes:
                self.module.operation.attributes[key] = holder.attributes[key]
        for view in holder.regions[0].blocks[0]:
            if _is_sequence(view.operation):
                copy = view.operation.clone(ir.InsertionPoint(self.module.body)).operation
                self.sequences[copy.attributes["sym_name"].value] = copy
            elif view.operation.name in _TOP_LEVEL:
                self.strays.append(place(view.location))

    @property
    def entry(self) -> ir.Operation:
        return self.sequences[self.sequence]

    @property
    def is_empty(self) -> bool:
        return len(self.entry.regions[0].blocks[0].operations) == 1

    @property
    def text(self) -> str:
        """With locations, so that a later failure still names the author's line."""
        return str(self.module.operation.get_asm(enable_debug_info=True, use_local_scope=True))

    @property
    def bytecode(self) -> bytes:
        buffer = io.BytesIO()
        self.module.operation.write_bytecode(buffer)
        return buffer.getvalue()

    @property
    def digest(self) -> str:
        """Comments, spacing, locations and the names of values stay out."""
        generic = self.module.operation.get_asm(print_generic_op_form=True)
        return hashlib.sha256(f"{self.sequence}\n{generic}".encode()).hexdigest()

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        return outline(self.entry, self.sequences)

    def to_data(self) -> dict[str, str]:
        return {"text": self.text, "sequence": self.sequence}

    def copy(self) -> "Script":
        copy = Script(self.module, self.sequence)
        copy.selections, copy.strays = dict(self.selections), self.strays
        return copy

    def choices(self) -> list[Choice]:
        """Every choice that can be reached. Those that share a name are made together."""
        found: list[Choice] = []
        for step in space.flattened(self.steps):
            if isinstance(step, Knob | Branch) and step.choice not in found:
                found.append(step.choice)
        return found

    def constraints(self) -> list[Constraint]:
        steps = list(space.flattened(self.steps))
        knobs = {step.op.result: step.choice.name for step in steps if isinstance(step, Knob)}
        return [
            Constraint(
                mlir=step.op.get_asm(print_generic_op_form=True),
                operands=len(step.op.operands),
                results=len(step.op.results),
                knobs=tuple(knobs.get(operand) for operand in step.op.operands),
                guards=step.guards,
                location=place(step.op.location),
            )
            for step in steps
            if isinstance(step, Constrain)
        ]

    def enumerate(self, max_candidates: int | None = None) -> list[dict[str, Selection]]:
        paths = space.explore(self.steps, space.every_option)
        allowed = (path.selections for path in paths if not path.violated)
        return list(itertools.islice(allowed, max_candidates))

    def active(self, selections: Mapping[str, Selection]) -> dict[str, Selection] | None:
        """Those of `selections` that take effect, or None if a constraint rules them out."""
        path = space.follow(self.steps, selections)
        return None if path.violated else path.selections

    def resolve(self, selections: Mapping[str, Selection], *, solved: bool = False) -> "Script":
        """A copy with its choices made and its constraints replaced by their results.

        `solved` says that a solver has accepted the constraints that evaluation cannot decide.
        """
        copy = self.copy()
        known = {choice.name: choice for choice in copy.choices()}
        if unknown := [name for name in selections if name not in known]:
            raise ScheduleError(
                f"the schedule has no choice '{unknown[0]}'", hint=f"its choices are {list(known)}"
            )
        path = space.follow(copy.steps, selections)
        if path.violated:
            raise invalid(path.violated.op, f"{path.selections} violates a constraint")
        _write(path, solved)
        copy.selections = path.selections
        del copy.steps  # they refer to the constraints that have just been erased
        try:
            copy.module.operation.verify()
        except ir.MLIRError as error:
            raise _rejected("the selections do not fit the schedule", error) from None
        return copy


def _write(path: space.Path, solved: bool) -> None:
    outcomes: dict[ir.Operation, list[int] | Undecided] = {}
    for step, outcome in path.passed:
        if isinstance(step, Knob):
            step.op.attributes["selected"] = _attribute(step.op, outcome)
        elif isinstance(step, Branch):
            index = ir.IntegerAttr.get(ir.IndexType.get(), outcome)
            step.op.attributes["selected_region_attr"] = index
        elif isinstance(outcome, Undecided) and (not solved or len(step.op.results)):
            hint = None if len(step.op.results) else "pass resolve(..., solver=...)"
            raise invalid(step.op, f"cannot evaluate this constraint: {outcome}", hint)
        elif not isinstance(outcome, Undecided) and outcomes.get(step.op, outcome) != outcome:
            raise invalid(step.op, "this constraint gives different results at each include")
        else:
            outcomes[step.op] = outcome
    for op, results in outcomes.items():
        for result, value in zip(op.results, results if isinstance(results, list) else []):
            attributes = {"value": _literal(op, result.type, value)}
            constant = ir.Operation.create(
                "transform.param.constant",
                [result.type],
                attributes=attributes,
                loc=op.location,
                ip=ir.InsertionPoint(op),
            )
            result.replace_all_uses_with(constant.result)
        op.erase()


def _attribute(knob: ir.Operation, selection: Selection) -> ir.Attribute:
    options = knob.attributes["options"]
    if not isinstance(options, ir.ArrayAttr):
        return _literal(knob, knob.result.type, selection)
    return next(option for option in options if repr(selection_of(option)) == repr(selection))


def _literal(op: ir.Operation, parameter: ir.Type, value: Selection) -> ir.Attribute:
    """An attribute for a parameter of type `!transform.param<T>` or `!transform.any_param`."""
    element = str(parameter).partition("<")[2].removesuffix(">")
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, list):
        return ir.ArrayAttr.get([_literal(op, parameter, item) for item in value])
    if isinstance(value, float):
        return ir.FloatAttr.get_f64(value)
    if isinstance(value, bool) and element in ("", "i1"):
        return ir.BoolAttr.get(value)
    try:
        return ir.Attribute.parse(f"{int(value)} : {element or 'i64'}")
    except (ir.MLIRError, TypeError):
        raise invalid(op, f"{value!r} is not a value of {parameter}") from None


def _parsed(source: str | bytes, name: str) -> ir.Operation:
    source = clean(source)
    if isinstance(source, str):
        # Only this parser takes a name, and it wants exactly one top-level op.
        try:
            return ir.Operation.parse(source, source_name=name).operation
        except ir.MLIRError as error:
            if "single top-level operation" not in str(error):
                raise _rejected("the schedule is not valid MLIR", error) from None
    try:
        return ir.Module.parse(source).operation
    except ir.MLIRError as error:
        raise _rejected("the schedule is not valid MLIR", error) from None


def _rejected(what: str, error: ir.MLIRError) -> ScheduleError:
    return failure(ScheduleError, what, [plain(d) for d in error.error_diagnostics])


def _is_sequence(op: ir.Operation) -> bool:
    return bool(op.name == _NAMED_SEQUENCE)


def _entry(root: ir.Operation, sequence: str) -> ir.Operation:
    """The named sequence within `root`, or failing that, within what holds it."""
    names = []
    while root is not None:
        for op in filter(_is_sequence, operations(root)):
            names.append(op.attributes["sym_name"].value)
            if names[-1] == sequence and len(op.regions[0].blocks):
                return op
        root = root.parent if root.attached else None
    raise ScheduleError(
        f"the schedule defines no transform.named_sequence @{sequence}",
        hint=f"name one of {sorted(set(names))} with sequence=..."
        if names
        else "put its ops in one, within `module attributes {transform.with_named_sequence}`",
    )
