"""Whether a script has anything to say about a payload."""

from mlir import ir

from fusery.errors import ScheduleError
from fusery_compiler.ir.context import operations
from fusery_compiler.transform import policy
from fusery_compiler.transform.interpreter import apply
from fusery_compiler.transform.script import Script

_COUNTED = "fusery.matched"
_CONTAINERS = {"func.func", "builtin.module"}


def matches(resolved: Script, payload: ir.Module) -> bool:
    """Run the script, and see whether it finds any op, functions aside. The payload is spent.

    A script that looks for nothing more particular than functions matches every payload. One that
    fails, after finding some of what it looks for and not the rest, is meant for another payload.
    """
    script = resolved.copy()
    looks = _count_matches(script)
    try:
        with policy.time_limit():
            remarks = apply(script, payload)
    except ScheduleError as error:
        counts = _counts(error.diagnostics)
        if counts and not all(counts):
            return False
        others = [each for each in error.diagnostics if not each["message"].startswith(_COUNTED)]
        error.details["diagnostics"] = others
        raise
    return any(_counts(remarks)) or not looks


def _counts(diagnostics: list[dict[str, str]]) -> list[int]:
    messages = [each["message"] for each in diagnostics]
    return [int(message.split()[1]) for message in messages if message.startswith(_COUNTED)]


def _count_matches(script: Script) -> bool:
    """Have each match report how much it has found, and say whether there is any."""
    ops = list(operations(script.module.operation))
    found = [op for op in ops if op.name == "transform.collect_matching" or _is_particular(op)]
    for op in found:
        with ir.InsertionPoint.after(op):
            _report(op.results[0])
    walks = [op for op in ops if op.name == "transform.foreach_match"]
    for action in {symbol.value for op in walks for symbol in op.attributes["actions"]}:
        with ir.InsertionPoint.at_block_begin(
            block := script.sequences[action].regions[0].blocks[0]
        ):
            _report(block.arguments[0])
    return bool(found or walks)


def _is_particular(op: ir.Operation) -> bool:
    if op.name != "transform.structured.match":
        return False
    return "ops" not in op.attributes or not {x.value for x in op.attributes["ops"]} <= _CONTAINERS


def _report(handle: ir.Value) -> None:
    count = ir.Operation.create(
        "transform.num_associations", [ir.Type.parse("!transform.param<i64>")], [handle]
    )
    message = {"message": ir.StringAttr.get(_COUNTED)}
    ir.Operation.create("transform.debug.emit_param_as_remark", [], [count.result], message)
