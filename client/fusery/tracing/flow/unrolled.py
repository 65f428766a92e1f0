"""Whether a loop is better unrolled, judged by the nodes of its first steps."""

from collections.abc import Sequence

from fusery.graph import Node
from fusery.graph import primitives as p
from fusery.graph.control import Loop
from fusery.sizes import largest

SHORT = 32  # steps
_FEW = 2  # steps, which are unrolled unless that would copy an inner loop
_LARGE = 1024  # elements
_LOOP_NODES = 1000  # what a copy of an inner loop counts for
_VIEWS = (p.Slice, p.Reshape, p.Transpose, p.Broadcast)

# The most steps and nodes, for a loop that
_ON_WEIGHTS = 128, 50_000  # takes a layer's weights from a stack, which are then packed at load
_ON_MAPS = 1000, 2500  # is elementwise on large arrays, so that all its steps fuse
_ON_ARRAYS = SHORT, 2500
_ON_SMALL_ARRAYS = SHORT, 600  # is faster as one kernel
_ON_ELEMENTS = SHORT, 150


class Unrolled:
    def __init__(self, made: Sequence[Node]) -> None:
        """`made` grows with each step."""
        self._made, self._counted, self._nodes = made, 0, 0
        self._computed: set[Node] = set()
        self.has_arrays = self._has_elements = self._has_weights = self._has_barrier = False
        self._has_loop = False

    def is_too_large(self, taken: int, steps: int) -> bool:
        """Whether it would be with so many steps."""
        for node in self._made[self._counted :]:
            self._count(node)
        self._counted = len(self._made)
        if steps <= _FEW and not self._has_loop:
            return False
        most_steps, most_nodes = self._limits
        return bool(self._nodes) and (
            steps > most_steps or self._nodes * steps > most_nodes * taken
        )

    def _count(self, node: Node) -> None:
        op = node.op
        self._nodes += 1 + sum(len(body.every_node) for body in op.bodies)
        self._nodes += _LOOP_NODES * isinstance(op, Loop)
        self._has_loop |= isinstance(op, Loop)
        size = largest(
            (node.operands[1] if isinstance(op, p.SetSlice | p.Scatter) else node).spec.size
        )
        self.has_arrays |= size >= _LARGE and not isinstance(op, p.Result | p.Input)
        self._has_elements |= size == 1 and isinstance(
            op, p.Slice | p.Gather | p.SetSlice | p.Scatter
        )
        if isinstance(op, p.Slice) and isinstance(source := node.operands[0].op, p.Input):
            self._has_weights |= source.weight and node.ndim > 2 and size >= _LARGE
        if isinstance(op, p.Elementwise):
            self._computed.update([node] * bool(node.shape))
        elif isinstance(op, _VIEWS):
            self._has_barrier |= node.operands[0] in self._computed
        else:
            self._has_barrier |= bool(node.operands)

    @property
    def _limits(self) -> tuple[int, int]:
        if self._has_weights:
            return _ON_WEIGHTS
        if self.has_arrays:
            return _ON_ARRAYS if self._has_barrier else _ON_MAPS
        return _ON_ELEMENTS if self._has_elements else _ON_SMALL_ARRAYS
