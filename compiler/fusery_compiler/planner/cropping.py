"""Hand a kernel only the part of each operand that it touches.

The steps of an unrolled loop, such as `h = tanh(xs[t] @ w + h)`, differ only in where their
operands start. With that left to the launch, they are one kernel and compile once.
"""

from collections import defaultdict
from dataclasses import replace

from fusery_compiler.ir.kernel import Access, Buffer, Kernel


def cropped(kernel: Kernel) -> tuple[Kernel, list[int]]:
    """An equal kernel, and how many bytes into each of the old operands the new one starts."""
    spans = _spans(kernel)
    parts = {buffer: Buffer(len(span), buffer.dtype) for buffer, span in spans.items()}

    def change(access: Access) -> Access:
        if access.buffer not in parts:
            return access
        start = spans[access.buffer].start
        return Access(parts[access.buffer], access.offset - start, access.strides)

    skipped = [spans[b].start * b.dtype.itemsize if b in spans else 0 for b in kernel.operands]
    if parts:
        kernel = replace(kernel, stages=tuple(s.reindexed(s.sizes, change) for s in kernel.stages))
    return kernel, skipped


def _spans(kernel: Kernel) -> dict[Buffer, range]:
    """The elements that it may touch, for each operand of which that is known to be a part."""
    ends: dict[Buffer, list[int]] = defaultdict(list)
    whole = {*kernel.locals, *(place.buffer for place in kernel.dims.values())}
    for stage in kernel.stages:
        whole |= stage.shifted
        if stage.layout:
            whole.add(stage.factors[1].buffer)
        for access in (stage.target, *stage.reads):
            if stage.dims:
                whole.add(access.buffer)
            else:
                ends[access.buffer] += access.extremes(stage.sizes)
    spans = {b: range(min(ends[b]), max(ends[b]) + 1) for b in ends if b not in whole}
    return {buffer: span for buffer, span in spans.items() if len(span) != buffer.size}
