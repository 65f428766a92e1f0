"""What a remote user's script may do. The sandbox contains whatever gets past these checks."""

import fnmatch
import functools
import itertools
import math
import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlir import ir

from fusery.errors import ScheduleError
from fusery.schedule.choices import Selection
from fusery_compiler.ir.context import invalid, operations
from fusery_compiler.transform import space
from fusery_compiler.transform.script import Script

MAX_OPERATIONS = 2_000
MAX_TILE = 1 << 20
MAX_UNROLL = 256
MAX_LANES = 1 << 16  # in one vector value
MAX_PAYLOAD_OPERATIONS = 20_000
MAX_SECONDS = 5.0  # of processor time, for one script on one payload

_DYNAMIC = -(1 << 63)  # in a list of sizes, stands for the next operand
# The attributes that hold sizes, with the least and the most of each.
_BOUNDS = {
    "static_sizes": (0, MAX_TILE),
    "static_tile_sizes": (0, MAX_TILE),
    "tile_sizes": (0, MAX_TILE),
    "static_num_threads": (0, 4096),
    "num_threads": (0, 4096),
    "static_vector_sizes": (1, 4096),
    "static_packed_sizes": (0, 4096),
    "static_matmul_packed_sizes": (0, 4096),
    "matmul_padded_sizes_next_multiple_of": (0, 4096),
    "static_pad_to_multiple_of": (1, 4096),
    "static_padding_sizes": (0, MAX_TILE),
    "static_chunk_sizes": (0, MAX_TILE),
    "target_size": (1, MAX_TILE),
    "divisor": (1, MAX_TILE),
    "split_factor": (1, 4096),
    "factor": (1, MAX_UNROLL),
}
_HINTS = {
    "transform.apply_registered_pass": "the lowering passes are run for you; to clean up, use"
    " transform.apply_patterns and transform.apply_cse",
    "transform.print": "`fusery explain --schedule FILE` shows the payload after the schedule",
}


@functools.cache
def _allowed() -> re.Pattern[str]:
    lines = Path(__file__).with_name("allowed_ops.txt").read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]
    return re.compile("|".join(map(fnmatch.translate, patterns)))


def vetted(script: Script, choices: Mapping[str, Selection]) -> Script:
    """The script with its choices made, if its ops and its sizes are allowed."""
    check_ops(script)
    resolved = script.resolve(choices)
    _check_sizes(resolved)
    return resolved


def check_ops(script: Script) -> None:
    """Refuse a script that holds, even where it would not run, an op that is not listed."""
    ops = list(operations(script.module.operation))[1:]
    if len(ops) > MAX_OPERATIONS:
        raise ScheduleError(f"the schedule has {len(ops)} ops; the limit is {MAX_OPERATIONS}")
    for op in ops:
        if not _allowed().match(op.name):
            hint = _HINTS.get(op.name, "docs/schedules.md lists the ops that are")
            raise invalid(op, f"{op.name} is not allowed in a schedule", hint)
        if op.name == "transform.annotate" and len(op.operands) > 1:
            # It could overwrite a constant or a bound, and so change what the kernel computes.
            raise invalid(op, "transform.annotate may mark an op, but not give it a value")


def _check_sizes(resolved: Script) -> None:
    """Refuse the sizes that would abort MLIR or keep it busy, whether written or chosen."""
    values = space.follow(resolved.steps, {}).values
    for op in operations(resolved.module.operation):
        for name, (least, most) in _BOUNDS.items():
            if name not in op.attributes:
                continue
            written = _integers(op.attributes[name])
            chosen = _chosen(op, values) if _DYNAMIC in written else []
            sizes = [size for size in written if size != _DYNAMIC] + chosen
            what = name.removeprefix("static_").replace("_", " ")
            for size in sizes:
                if not least <= size <= most:
                    raise invalid(op, f"{what} of {op.name} lie in {least}..{most}; got {size}")
            if 0 in chosen and op.name == "transform.structured.fuse":
                raise invalid(op, "a chosen tile size of 0 leaves a loop handle without a loop")
            if name == "static_vector_sizes" and math.prod(sizes) > MAX_LANES:
                raise invalid(op, f"a vector may have {MAX_LANES} lanes, not {math.prod(sizes)}")


def check_operations(payload: ir.Operation) -> None:
    """Refuse a transformed payload that LLVM would take minutes over."""
    if next(itertools.islice(operations(payload), MAX_PAYLOAD_OPERATIONS, None), None):
        raise ScheduleError(
            f"the schedule grows a kernel beyond {MAX_PAYLOAD_OPERATIONS} ops", hint="unroll less"
        )


def check_vectors(payload: ir.Operation) -> None:
    """Likewise, once its products are contractions rather than sums over broadcasts."""
    types = [result.type for op in operations(payload) for result in op.results]
    for type in (each for each in types if isinstance(each, ir.VectorType)):
        if type.scalable:
            raise ScheduleError(
                f"the schedule makes a {type}, and no target has scalable vectors",
                hint="write the size without its brackets",
            )
        if math.prod(type.shape) > MAX_LANES:
            raise ScheduleError(
                f"the schedule makes a {type}; a vector may have {MAX_LANES} lanes",
                hint="tile every large dimension, reductions included, before vectorising",
            )


@contextmanager
def time_limit() -> Iterator[None]:
    """End the process, which is a sandbox's, if MLIR takes too long: nothing else can stop it."""
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _integers(attribute: ir.Attribute) -> list[int]:
    if isinstance(attribute, ir.IntegerAttr):
        return [attribute.value]
    if isinstance(attribute, ir.ArrayAttr):
        return [item.value for item in attribute if isinstance(item, ir.IntegerAttr)]
    return list(attribute) if isinstance(attribute, ir.DenseI64ArrayAttr) else []


def _chosen(op: ir.Operation, values: Mapping[ir.Value, Selection]) -> list[int]:
    """The parameters of `op` that do not depend on the payload."""
    known = [values[operand] for operand in op.operands if values.get(operand) is not None]
    for value in known:
        if not isinstance(value, int):
            raise invalid(op, f"{op.name} takes integer sizes, not {value!r}")
    return known
