"""Copies of small operands, laid out so that the work on a large one runs in whole vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusery.sizes import is_open
from fusery_compiler.ir.estimates import typical, volume
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import Access, gathered, load, readdress, strides_in_order
from fusery_compiler.planner.program import Program

_LONG_LINE = 32
_OFTEN = 16  # reads of each element, which pay for its copy


def groups_of(x: Formula) -> tuple[int, int] | None:
    """The axes of groups and of their few members, where those make up each line of a large
    operand, as the channels of a group normalisation do."""
    main = next((access for access in x.reads if access.covers(x.axes)), None)
    if main is None or 1 not in main.strides or gathered([x.body]):
        return None
    members = main.strides.index(1)
    count = x.axes[members]
    if is_open(count) or not 1 < count < _LONG_LINE or count not in main.strides:
        return None
    return main.strides.index(count), members


def with_a_value_for_each_member(program: Program, x: Formula) -> Formula:
    """Repeat what a group's members share, so that all the groups are one line."""
    if not (axes := groups_of(x)):
        return x
    groups, members = axes
    shared = [each for each in x.reads if each.strides[groups] and not each.strides[members]]
    if not all(_is_read_often(x, each, x.axes[members]) for each in shared):
        return x
    return _with_copies(program, x, dict.fromkeys(shared, axes))


def with_contiguous_columns(program: Program, x: Formula, column: int) -> Formula:
    """Transpose operands, so that a short reduction runs many columns at once.

    Pairwise distances are the usual case.
    """
    strided = [access for access in x.reads if access.strides[column] not in (0, 1)]
    are_small = all(_is_read_often(x, access) for access in strided)
    if not are_small or gathered([x.body]) or typical(x.axes[column]) < 16:
        return x
    return _with_copies(program, x, dict.fromkeys(strided, (column,)))


def _is_read_often(x: Formula, access: Access, repeats: int = 1) -> bool:
    return access.footprint(x.axes) * repeats * _OFTEN <= volume(x.axes)


def _with_copies(
    program: Program, x: Formula, innermost: Mapping[Access, Sequence[int]]
) -> Formula:
    """Each of these operands is read from a copy that ends in the given axes."""
    copies = {}
    for access, last in innermost.items():
        used = [axis for axis, stride in enumerate(access.strides) if stride and axis not in last]
        used += last
        sizes = tuple(x.axes[axis] for axis in used)
        copy = program.stored(Formula(sizes, sizes, load(access.along(used))), row_major=True)
        [place] = copy.reads
        copies[access] = Access(place.buffer, place.offset, strides_in_order(x.axes, used))
    return replace(x, body=readdress(x.body, lambda each: copies.get(each, each))) if copies else x
