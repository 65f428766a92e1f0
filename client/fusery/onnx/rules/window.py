"""How a convolution or a pool slides, from the attributes that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusery.errors import ShapeError
from fusery.graph.primitives import Pool
from fusery.graph.spec import Shape
from fusery.onnx.call import Call


@dataclass(frozen=True)
class Window:
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    @staticmethod
    def of(op: Call, kernel: Sequence[int]) -> "Window":
        """The window with the node's explicit padding."""
        rank = len(kernel)
        pads = tuple(op.get("pads") or [0] * 2 * rank)
        strides, dilations = (tuple(op.get(key) or [1] * rank) for key in ("strides", "dilations"))
        if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
            raise ShapeError(f"the strides, dilations and pads do not fit a kernel of {rank} axes")
        return Window(tuple(kernel), strides, dilations, pads[:rank], pads[rank:])

    @staticmethod
    def over(op: Call, kernel: Sequence[int], sizes: Shape) -> "Window":
        """The window over an input of these spatial sizes, with `auto_pad` resolved."""
        if len(sizes) != len(kernel):
            raise ShapeError(f"a kernel of shape {kernel} cannot slide over sizes {sizes}")
        window, mode = Window.of(op, kernel), auto_pad(op)
        if mode == "NOTSET":
            return window
        totals = [
            0 if mode == "VALID" else max((-(-size // stride) - 1) * stride + span - size, 0)
            for size, stride, span in zip(sizes, window.strides, window.spans)
        ]
        return window.sharing(totals, more_after=mode == "SAME_UPPER")

    @property
    def spans(self) -> Shape:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations))

    def sharing(self, totals: Sequence[int], more_after: bool) -> "Window":
        """With each axis's total padding shared between its ends."""
        less, more = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
        before, after = (less, more) if more_after else (more, less)
        return replace(self, before=before, after=after)

    def rounded_up(self, sizes: Shape) -> "Window":
        """With room for a last, partial window, unless that would start in the padding."""
        after = []
        for size, stride, span, a, b in zip(
            sizes, self.strides, self.spans, self.before, self.after
        ):
            last_start = -(-(size + a + b - span) // stride) * stride
            if last_start >= size + a:
                last_start -= stride
            after.append(last_start + span - size - a)
        return replace(self, after=tuple(after))

    def pool(self, fn: str) -> Pool:
        return Pool(fn, self.kernel, self.strides, self.dilations, self.before, self.after)


def auto_pad(op: Call) -> str:
    if op.get("auto_pad") == "":  # as some converters write it
        return "NOTSET"
    return op.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
