"""Which kernels a script is for, and what it selects for each. These are attributes of its module.

fusery.kernels = ["3fa9c2d1"]                      only these, by the start of their hashes
fusery.selections = {"3fa9c2d1..." = {rows = 6}}   for whichever script that kernel runs under
fusery.target = "x86-64-v3"                        built-in scripts of other targets ignore them
"""

from collections.abc import Mapping

from mlir import ir

from fusery.errors import ScheduleError
from fusery.schedule.choices import OTHERS, Selection
from fusery.schedule.writer import literal, quoted
from fusery_compiler.transform.outline import selection_of
from fusery_compiler.transform.script import KERNELS, SELECTIONS, TARGET, Script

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


def suits(script: Script, target: str) -> bool:
    return bool(_attribute(script, TARGET, target) == target)


def with_selections(
    script: Script, chosen: Mapping[str, Mapping[str, Selection]], target: str | None = None
) -> Script:
    def dictionary(items: Mapping[str, str]) -> str:
        return "{" + ", ".join(f"{quoted(key)} = {text}" for key, text in items.items()) + "}"

    each = {
        kernel: dictionary({name: literal(value) for name, value in values.items()})
        for kernel, values in chosen.items()
    }
    copy = script.copy()
    copy.module.operation.attributes[SELECTIONS] = ir.Attribute.parse(dictionary(each))
    if target:
        copy.module.operation.attributes[TARGET] = ir.StringAttr.get(target)
    return copy


def without_scope(script: Script) -> Script:
    copy = script.copy()
    for name in (KERNELS, SELECTIONS, TARGET):
        if name in copy.module.operation.attributes:
            del copy.module.operation.attributes[name]
    return copy


def settled(script: Script) -> Script:
    """The script as a build takes it: resolved, unless it makes its choices kernel by kernel."""
    named_kernels(script)
    return script if OTHERS in selections(script) else script.resolve({})


def _attribute(script: Script, name: str, default: Selection) -> Selection:
    attributes = script.module.operation.attributes
    return selection_of(attributes[name]) if name in attributes else default
