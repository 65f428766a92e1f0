"""The facts as text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple

from fusery.explain.facts import AT_LOAD, EACH_CALL, Buffer, Decision, Facts, Kernel
from fusery.placement import CPU


def title(kernel: Kernel) -> str:
    return f"{heading(kernel)}: {kernel.label}"


def heading(kernel: Kernel) -> str:
    device = "" if kernel.device == CPU else f", on {kernel.device}"
    loops = {0: "", 1: ", in a loop"}.get(kernel.loops, f", in {kernel.loops} loops")
    return f"kernel {kernel.number} ({kernel.hash:.8}, {kernel.runs}{loops}{device})"


def overview(facts: Facts) -> str:
    at_load = sum(kernel.runs == AT_LOAD for kernel in facts.kernels)
    distinct = len({kernel.hash for kernel in facts.kernels})
    dims = ", ".join(f"{name}={low}..{high}" for name, (low, high) in facts.dims.items())
    return (
        f"values: {len(facts.stages[0].values)}; kernels: {len(facts.kernels) - at_load} in each "
        f"call, {at_load} at load, {distinct} distinct"
    ) + (f"\nopen sizes: {dims}" if dims else "")


def kernels(facts: Facts, chosen: Iterable[Kernel], brief: bool = False) -> str:
    """Each kernel's values, and why it is apart from its neighbours."""
    apart: dict[int, list[str]] = {}
    for refusal in facts.refusals:
        ours, theirs = _named(facts, refusal.value), _named(facts, refusal.other_value)
        other = f"{'its operand' if ours == theirs else theirs} in kernel {refusal.other_kernel}"
        line = f"  - {ours} is not fused with {other}: {refusal.reason}"
        apart.setdefault(refusal.kernel, []).append(line)
    blocks = []
    for kernel in chosen:
        lines = [title(kernel), *_tasks(kernel)]
        values = facts.brief_lines(kernel) if brief else [facts.values[x] for x in kernel.computes]
        lines += [f"  {value}" for value in values]
        lines += [f"  - lays out or checks operands of {_named(facts, x)}" for x in kernel.serves]
        blocks.append("\n".join(lines + apart.get(kernel.number, [])))
    return "\n\n".join(blocks)


def threads(facts: Facts) -> str:
    if not (call := facts.threads):
        return ""
    return (
        f"threads{' at typical sizes' if facts.dims else ''}: {call.serial:.1%} of a call's work "
        f"is serial; 16 cores would be {call.busy_on_16:.0%} busy, or {call.busy_on_mixed:.0%} if "
        "8 were half as fast"
    )


def decisions(chosen: Iterable[Decision]) -> str:
    """As a schedule's `fusery.decisions` spells them."""
    lines = []
    for each in chosen:
        key, answer, default, options = map(json.dumps, astuple(each))
        overruled = f", in place of {default}" if answer != default else ""
        lines.append(f"{key} = {answer}  # of {options}{overruled}")
    return "\n".join(lines)


def memory_totals(facts: Facts) -> str:
    memory = facts.memory
    first = next((k.number for k in facts.kernels if k.runs == EACH_CALL), len(facts.kernels))
    shared = [
        b for b in memory.buffers if b.space == "arena" and max(b.writers + b.readers) >= first
    ]
    copies = [each.bytes for each in memory.transfers if each.runs == EACH_CALL]
    return (
        f"memory{' at the bounds' if facts.dims else ''}: "
        f"{size(sum(b.bytes for b in shared))} of temporaries in an arena of "
        f"{size(memory.arena_bytes)}; "
        f"{size(memory.prepared_bytes)} of prepared weights; "
        f"{size(memory.constant_bytes)} of constants"
    ) + (f"; {len(copies)} transfers in each call, of {size(sum(copies))}" if copies else "")


def memory(facts: Facts) -> str:
    rows = [["space", "at", "size", "written by", "read by", "holds"]]
    rows += [list(_buffer_row(facts, buffer)) for buffer in facts.memory.buffers]
    copies = [
        [each.source, each.target, size(each.bytes), each.runs, str(each.kernels_before)]
        for each in facts.memory.transfers
    ]
    tables = [rows, [["from", "to", "size", "runs", "kernels before"], *copies]]
    return "\n\n".join([memory_totals(facts), *(table(each) for each in tables if each[1:])])


def size(count: float) -> str:
    if count < 1024:
        return f"{count} B"
    for unit in ("KiB", "MiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} GiB"


def brief(value: object) -> str:
    """Any JSON value, with a digest cut short."""
    text = value if isinstance(value, str) else json.dumps(value)
    return text[:12] if re.fullmatch("[0-9a-f]{64}", text) else text


def _tasks(kernel: Kernel) -> list[str]:
    if kernel.tasks is None:
        return []
    share = "" if kernel.share is None else f", {kernel.share:.1%} of a call's work"
    return [f"  {kernel.tasks} task{'s' * (kernel.tasks != 1)}{share}"]


def _buffer_row(facts: Facts, buffer: Buffer) -> Iterator[str]:
    yield buffer.space
    by_slot = buffer.space.endswith(("input", "output"))
    yield f"slot {buffer.index}" if by_slot else f"+{buffer.index}"
    yield size(buffer.bytes) + (f" ({buffer.open_bytes})" if buffer.open_bytes else "")
    for users in (buffer.writers, buffer.readers):
        shown = [*users[:2], "...", users[-1]] if len(users) > 4 else users
        yield ",".join(map(str, shown))
    if buffer.value is None:
        yield ""
    elif buffer.writers and buffer.value in facts.kernels[buffer.writers[-1]].serves:
        yield f"work for {_named(facts, buffer.value)}"
    else:
        yield _named(facts, buffer.value)


def _named(facts: Facts, number: int) -> str:
    value = facts.behind_views(number)
    op = value.op.split()[0] if value.slot is None else value.op
    return f"%{value.id} ({op}, {value.origin})" if value.origin else f"%{value.id} ({op})"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
