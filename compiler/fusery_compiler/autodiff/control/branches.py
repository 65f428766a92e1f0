"""The gradient of a branch is a branch on the same condition."""

from collections.abc import Sequence

from fusery.graph import Node, Spec, control
from fusery.graph.control import Cond
from fusery.graph.dependence import operands_behind
from fusery.graph.primitives import SetSlice
from fusery_compiler.autodiff.control import trips, undoing
from fusery_compiler.autodiff.control.split import Split, Wishes, blank, corner, split
from fusery_compiler.autodiff.rules import REVERSALS, Request, Reversal, has_derivative


def reverse_branch(request: Request) -> Reversal:
    node, seeded = request.node, sorted(request.cotangents)
    condition, *inputs = node.operands
    behind = operands_behind(node.op, has_derivative)
    wanted = sorted({i - 1 for k in seeded for i in behind[k] if i in request.active})
    totals = {i: total for i in wanted if (total := request.total(i + 1))}
    updated = {k: undoing.updated_operand(node, k) for k in request.restore}
    replaced = {position - 1: k for k, position in updated.items() if position}
    ranges = trips.ranges_inside(node, request.setting.ranges)
    wishes = Wishes(seeded, wanted, list(totals), replaced, list(replaced), ranges)
    yes, no = (split(body, wishes, request.setting.room) for body in node.op.bodies)

    forward, records = None, []
    if yes.records or no.records:
        results = control.cond(
            condition,
            lambda: _recorded(yes, inputs, [], no.records),
            lambda: _recorded(no, inputs, yes.records, []),
        )
        forward, records = results[0].operands[0], results[len(node.op.results) :]
    rest = [
        *(request.results[replaced[i]] for i in yes.restored),
        *(request.cotangents[k] for k in seeded),
        *totals.values(),
    ]
    results = control.cond(
        condition,
        lambda: yes.backward.applied([*inputs, *records[: len(yes.records)], *rest]),
        lambda: no.backward.applied([*inputs, *records[len(yes.records) :], *rest]),
    )
    earlier = {replaced[i]: x for i, x in zip(yes.restored, results)}
    shares = {i + 1: x for i, x in zip(wanted, results[len(replaced) :])}
    restored = {k: earlier[replaced[position - 1]] for k, position in updated.items() if position}
    return Reversal(shares, restored, forward, yes.replays or no.replays)


def _recorded(
    halves: Split, inputs: Sequence[Node], before: Sequence[Spec], after: Sequence[Spec]
) -> list[Node]:
    """A branch's results, and then its records among blanks for those of the other branch."""
    results = halves.forward.applied(inputs)
    count = len(results) - len(halves.records)
    own = map(_padded, results[count:], halves.records)
    first, last = ([blank((), spec) for spec in specs] for specs in (before, after))
    return [*results[:count], *first, *own, *last]


def _padded(record: Node, spec: Spec) -> Node:
    if record.spec == spec:
        return record
    region = corner(record.shape)
    return SetSlice(region.starts, region.steps)(blank((), spec), record)


REVERSALS[Cond] = reverse_branch
