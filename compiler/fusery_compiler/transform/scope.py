"""Which kernels a script is for, and what it selects for each. These are attributes of its module.

fusery.kernels = ["3fa9c2d1"]                      only these, by the start of their hashes
fusery.selections = {"3fa9c2d1..." = {rows = 6}}   for whichever script that kernel runs under
fusery.decisions = {"winograd: 64 chan..." = 2}    for the planner, in place of its rules
fusery.target = "x86-64-v3"                        other targets ignore those for what is built in
"""

from collections.abc import Mapping

from mlir import ir

from fusery.errors import ScheduleError
from fusery.schedule.choices import OTHERS, Selection
from fusery.schedule.writer import literal, quoted
from fusery_compiler.transform.outline import selection_of
from fusery_compiler.transform.script import DECISIONS, KERNELS, SCOPE, SELECTIONS, TARGET, Script

Selections = dict[str, dict[str, Selection]]  # by kernel


def named_kernels(script: Script) -> list[str]:
    names = _attribute(script, KERNELS, [])
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise ScheduleError(f"{KERNELS} is a list of kernels' hashes", hint='write ["3fa9c2d1"]')
    return names


def selections(script: Script) -> Selections:
    found = _attribute(script, SELECTIONS, {})
    if not isinstance(found, dict) or not all(isinstance(each, dict) for each in found.values()):
        raise ScheduleError(f"{SELECTIONS} gives a dictionary of selections for each kernel")
    return found


def decisions(script: Script) -> dict[str, Selection]:
    found = _attribute(script, DECISIONS, {})
    if not isinstance(found, dict):
        raise ScheduleError(
            f"{DECISIONS} is a dictionary of answers",
            hint="fusery explain --stage decisions lists the keys and their options",
        )
    return found


def suits(script: Script, target: str) -> bool:
    return bool(_attribute(script, TARGET, target) == target)


def with_selections(
    script: Script, chosen: Mapping[str, Mapping[str, Selection]], target: str | None = None
) -> Script:
    copy = script.copy()
    copy.module.operation.attributes[SELECTIONS] = ir.Attribute.parse(_dictionary(chosen))
    if target:
        copy.module.operation.attributes[TARGET] = ir.StringAttr.get(target)
    return copy


def with_decisions(script: Script, answers: Mapping[str, Selection]) -> Script:
    """With none, the script and its digest stay as they are."""
    copy = script.copy()
    if answers:
        copy.module.operation.attributes[DECISIONS] = ir.Attribute.parse(_dictionary(answers))
    return copy


def without_scope(script: Script) -> Script:
    copy = script.copy()
    for name in SCOPE:
        if name in copy.module.operation.attributes:
            del copy.module.operation.attributes[name]
    return copy


def settled(script: Script) -> Script:
    """The script as a build takes it: resolved, unless it makes its choices kernel by kernel."""
    named_kernels(script)
    decisions(script)
    return script if OTHERS in selections(script) else script.resolve({})


def _dictionary(items: Mapping[str, Selection]) -> str:
    entries = (
        f"{quoted(key)} = {_dictionary(value) if isinstance(value, Mapping) else literal(value)}"
        for key, value in items.items()
    )
    return "{" + ", ".join(entries) + "}"


def _attribute(script: Script, name: str, default: Selection) -> Selection:
    attributes = script.module.operation.attributes
    return selection_of(attributes[name]) if name in attributes else default
