"""The copy of one panel of b that a product makes as it goes."""

from fusery.sizes import is_open
from fusery_compiler.backends.cpu.nests import Loop
from fusery_compiler.backends.cpu.shuffles import transposed
from fusery_compiler.backends.cpu.tiled.code import Code, Place
from fusery_compiler.backends.elementwise.number import Number
from fusery_compiler.ir.kernel import Access


def pack(
    code: Code, b: Access, depth: Loop, columns: Loop, width: int, source: Place, panel: Place
) -> None:
    """b is contiguous along one of the two loops. Beyond its columns, the panel holds anything."""
    if columns.stride(b) == 1:
        _copy(code, depth.size, depth.stride(b), columns.size, width, source, panel)
    else:
        _turn(code, depth.size, columns.stride(b), columns.size, width, source, panel)


def _copy(
    code: Code, rows: int, pitch: int, columns: int, width: int, source: Place, panel: Place
) -> None:
    with code.loop(0, rows) as row:
        source, panel = source + row * code.integer(pitch), panel + row * width
        for column in range(0, width if is_open(columns) else columns, code.lanes):
            code.store(panel + column, code.load(source + column, columns - column))


def _turn(
    code: Code, rows: int, pitch: int, columns: int, width: int, source: Place, panel: Place
) -> None:
    """In squares, and what is left one by one. The last column stands in for those after it."""
    lanes = code.lanes
    whole = rows // lanes * lanes

    def start_of(column: Number) -> Place:
        column = column if columns == width else code.least(column, columns - 1)
        return source + column * code.integer(pitch)

    with code.loop(0, width if is_open(columns) else columns, lanes) as left:
        starts = [start_of(left + column) for column in range(lanes)]
        with code.loop(0, whole, lanes) as top:
            corner = panel + (top * width + left)
            for row, line in enumerate(transposed([code.load(x + top) for x in starts])):
                code.store(corner + row * width, line)
        if whole != rows:
            with code.loop(left, left + lanes) as j, code.loop(whole, rows) as i:
                code.store(panel + (i * width + j), code.scalar(start_of(j) + i))
