"""How a convolution or a pool slides, from the attributes that they share."""

from collections.abc import Sequence

from fusery.errors import ShapeError
from fusery.graph.composites.spatial import Window
from fusery.graph.spec import Shape
from fusery.onnx.call import Call


def stated_window(op: Call, kernel: Sequence[int]) -> Window:
    """The window with the node's explicit padding."""
    rank = len(kernel)
    pads = tuple(op.get("pads") or [0] * 2 * rank)
    strides, dilations = (tuple(op.get(key) or [1] * rank) for key in ("strides", "dilations"))
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise ShapeError(f"the strides, dilations and pads do not fit a kernel of {rank} axes")
    return Window(tuple(kernel), strides, dilations, pads[:rank], pads[rank:])


def window_over(op: Call, kernel: Sequence[int], sizes: Shape) -> Window:
    """The window over an input of these spatial sizes, with `auto_pad` resolved."""
    if len(sizes) != len(kernel):
        raise ShapeError(f"a kernel of shape {kernel} cannot slide over sizes {sizes}")
    window, mode = stated_window(op, kernel), auto_pad(op)
    if mode == "NOTSET":
        return window
    totals = [
        0 if mode == "VALID" else max((-(-size // stride) - 1) * stride + span - size, 0)
        for size, stride, span in zip(sizes, window.strides, window.spans)
    ]
    return window.sharing(totals, more_after=mode == "SAME_UPPER")


def auto_pad(op: Call) -> str:
    if op.get("auto_pad") == "":  # as some converters write it
        return "NOTSET"
    return op.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
