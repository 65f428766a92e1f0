"""Runs a script on a payload."""

from ctypes import c_bool, c_int8

from mlir import ir

from fusery.errors import DefiniteError, ScheduleError, SilenceableError
from fusery.schedule import Schedule
from fusery.schedule.choices import MAIN
from fusery_compiler.ir.c_api import call, handle_of
from fusery_compiler.ir.context import Diagnostic, failure, listening, operations
from fusery_compiler.ir.pass_events import listener
from fusery_compiler.transform.script import Script, ScriptLike

_TRACED = "fusery.traced "
_UNTRACEABLE = ("transform.yield", "transform.named_sequence")
# For the ops whose own diagnostics give no reason.
_HINTS = {
    "transform.structured.vectorize": "if a tile size does not divide its dimension, give"
    " vector_sizes no smaller than the tile, or peel or pad first",
    "transform.structured.promote": "it takes a tiled op on buffers; on tensors, use"
    " transform.structured.promote_tensor",
}


def apply(
    script: "Script | Schedule | ScriptLike",
    payload: ir.Module | ir.Operation,
    *,
    sequence: str = MAIN,
    expensive_checks: bool = True,
    single_top_level_op: bool = True,
) -> list[Diagnostic]:
    """Transform `payload` in place, and return the warnings and remarks that came of it.

    A failure is a `SilenceableError`, a `DefiniteError` or, where the script itself is at fault, a
    plain `ScheduleError`. The payload may then be half transformed.
    """
    payload = payload.operation
    with payload.context, ir.Location.unknown():
        script = _ready(script, sequence)
        if single_top_level_op and script.strays:
            raise ScheduleError(
                f"there is a top-level transform op beside @{script.sequence}, which would not run",
                hint="move it into the named sequence",
                where=script.strays[0],
            )
        diagnostics: list[Diagnostic] = []
        report = listener.get()

        def listen(diagnostic: Diagnostic) -> None:
            if report and diagnostic["message"].startswith(_TRACED):
                name = diagnostic["message"].split()[1]
                report({"type": "transform_op", "name": name, "location": diagnostic["location"]})
            else:
                diagnostics.append(diagnostic)

        untouched = payload.clone(ip=False).operation
        with listening(payload.context, listen):
            running = _traced(script) if report else script
            if _interpret(payload, running.entry, running.module, expensive_checks):
                return diagnostics
        raise _diagnose(script, untouched, diagnostics)


def _ready(script: "Script | Schedule | ScriptLike", sequence: str) -> Script:
    """The script in the current context, with nothing left that the interpreter cannot run."""
    if isinstance(script, Schedule):
        script = Script(script.source.content, script.sequence, script.source.name)
    elif isinstance(script, Script):
        if script.module.context is not ir.Context.current:
            script = Script(script.module, script.sequence)
    else:
        script = Script(script, sequence)
    return script if script.selections or not script.steps else script.resolve({})


def _diagnose(
    script: Script, payload: ir.Operation, diagnostics: list[Diagnostic]
) -> ScheduleError:
    """Run a script that has failed again, to learn at which op it did, and how.

    The interpreter reports both kinds of failure alike, but only one kind can be suppressed.
    """
    script = _traced(script)
    arguments = script.entry.regions[0].blocks[0].arguments
    if len(arguments) != 1:
        return failure(ScheduleError, f"@{script.sequence} must take one handle", diagnostics)
    holder = ir.Module.parse(
        f"transform.sequence failures(suppress) {{ ^bb0(%root: {arguments[0].type}): }}"
    )
    guard = holder.body.operations[0].operation
    block = guard.regions[0].blocks[0]
    attributes = {
        "target": ir.FlatSymbolRefAttr.get(script.sequence),
        "failure_propagation_mode": ir.Attribute.parse("1 : i32"),  # propagate
    }
    results = script.entry.attributes["function_type"].value.results
    start = ir.InsertionPoint.at_block_terminator(block)
    ir.Operation.create("transform.include", results, list(block.arguments), attributes, ip=start)
    script.module.body.append(guard)
    heard: list[Diagnostic] = []
    with listening(payload.context, heard.append):
        suppressed = _interpret(payload, guard, script.module, expensive_checks=True)
    kind = SilenceableError if suppressed else DefiniteError
    started = [each for each in heard if each["message"].startswith(_TRACED)]
    if not started:
        return failure(kind, "the schedule failed", diagnostics)
    name = started[-1]["message"].split()[1]
    error = failure(kind, f"{name} failed", diagnostics)
    error.where = started[-1]["location"]  # MLIR may blame the payload instead
    error.hint = _HINTS.get(name)
    return error


def _traced(script: Script) -> Script:
    """A copy in which each op is preceded by a remark, as the bindings have no action tracing."""
    script = script.copy()
    parameter = ir.Type.parse("!transform.any_param")
    for op in list(operations(script.module.operation))[1:]:
        holder = op.parent.name
        if op.name in _UNTRACEABLE or not op.name.startswith("transform."):
            continue
        if holder.startswith(("transform.apply_", "transform.match.")):
            continue  # these regions describe patterns, and are not run op by op
        with ir.InsertionPoint(op), op.location:
            unit = {"value": ir.UnitAttr.get()}
            token = ir.Operation.create("transform.param.constant", [parameter], attributes=unit)
            message = {"message": ir.StringAttr.get(_TRACED + op.name)}
            ir.Operation.create("transform.debug.emit_param_as_remark", [], [token.result], message)
    return script


def _interpret(
    payload: ir.Operation, entry: ir.Operation, module: ir.Module, expensive_checks: bool
) -> bool:
    """The Python wrapper flattens diagnostics into a string and prints warnings, so we call C."""
    options = call("mlirTransformOptionsCreate")
    try:
        call("mlirTransformOptionsEnableExpensiveChecks", options, c_bool(expensive_checks))
        ops = map(handle_of, (payload, entry, module.operation))
        return bool(call("mlirTransformApplyNamedSequence", *ops, options, gives=c_int8))
    finally:
        call("mlirTransformOptionsDestroy", options)
