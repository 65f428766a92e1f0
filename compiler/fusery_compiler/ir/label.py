"""What a kernel does, in a few words, for manifests, profiles and messages."""

from fusery.graph import Spec, topological
from fusery.graph.primitives import Binary, Compare, Constant, Unary
from fusery_compiler.ir.kernel import Kernel, Load

_COMBINING = ("reduce", "scan", "scatter")


def label(kernel: Kernel) -> str:
    if kernel.call and (loop := kernel.stages[0].source):
        if not loop.op.bodies:
            return "copy"
        return f"loop -> {', '.join(map(str, loop.op.results))}"
    words = []
    for stage in kernel.stages:
        for node in [] if stage.kind in ("matmul", "attention") else topological([stage.body]):
            if isinstance(node.op, Unary | Binary | Compare):
                words.append(node.op.fn)
            elif not isinstance(node.op, Constant | Load):
                words.append(node.op.tag)
            elif node.operands:
                words.append("gather")
        if stage.kind != "map":
            words.append(f"{stage.kind}.{stage.fn}" if stage.kind in _COMBINING else stage.kind)
    last = kernel.stages[-1]
    shape = [size for size, stride in zip(last.sizes, last.target.strides) if stride]
    shown = [word for i, word in enumerate(words) if word == "matmul" or word not in words[:i]]
    copy = "copy unless in place" if kernel.takes_over else "copy"
    return f"{' '.join(shown) or copy} -> {Spec(shape, last.target.buffer.dtype)}"
