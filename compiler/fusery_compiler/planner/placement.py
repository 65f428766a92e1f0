"""Give every node a device: `cpu`, or the build's GPU target.

The device then travels with the node's stages, into its kernels' source and on to the manifest.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from fusery import placement, targets
from fusery.errors import CompileError, UnsupportedError
from fusery.graph import Graph, Node
from fusery.graph import primitives as p
from fusery.placement import CPU, EVERYTHING_ELSE

LONGEST_GPU_SORT = 4096  # its time grows with the square of the length
_LEAVES = (p.Input, p.Constant, p.Iota)
_VIEWS = (p.Reshape, p.Transpose, p.Broadcast, p.Slice, p.Windows)


def _long_sort(node: Node) -> str | None:
    if isinstance(node.op, p.ArgSort) and node.shape[node.op.axis] > LONGEST_GPU_SORT:
        return f"a GPU sorts at most {LONGEST_GPU_SORT} elements along an axis"
    return None


# What each kind of device does not support. A rule gives the reason, or None.
LIMITS: dict[str, tuple[Callable[[Node], str | None], ...]] = {
    "cpu": (),
    "cuda": (_long_sort,),
    "opencl": (_long_sort,),
}


def refusal(node: Node, device: str) -> str | None:
    """Why a device cannot run a node, if it cannot."""
    kind = CPU if device == CPU else targets.backend(device)
    return next(filter(None, (limit(node) for limit in LIMITS[kind])), None)


@dataclass(frozen=True)
class Placement:
    """The devices of the operations that were named, and of the rest."""

    named: Mapping[str, str] = field(default_factory=dict)
    default: str = CPU

    @staticmethod
    def of(target: str, place: Mapping[str, str]) -> "Placement":
        gpu = placement.gpu_of(target, placement.checked(place))
        named = {name: gpu if gpu and where != CPU else CPU for name, where in place.items()}
        own = CPU if target in targets.CPU_TARGETS else target
        return Placement(named, named.get(EVERYTHING_ELSE, own))

    def device_of(self, node: Node) -> str:
        """What the default device does not support goes to the CPU, unless it was named."""
        fn = node.op.fn if isinstance(node.op, p.Unary | p.Binary | p.Compare) else ""
        name = fn if fn in self.named else node.op.tag
        if name not in self.named:
            return CPU if refusal(node, self.default) else self.default
        if reason := refusal(node, self.named[name]):
            raise UnsupportedError(
                f"cannot place {name} on {self.named[name]}: {reason}",
                where=node.origin,
                hint="place it on cpu",
            )
        return self.named[name]

    def place(self, graph: Graph) -> Graph:
        computed: set[Node] = set()  # the nodes that are more than leaves, or views of them

        def rule(node: Node) -> Node:
            if isinstance(node.op, p.Input):
                return node
            # A view moves nothing, so it stays with its data.
            follows = isinstance(node.op, _VIEWS) and node.operands[0] in computed
            new = replace(node, device=node.operands[0].device if follows else self.device_of(node))
            if follows or not isinstance(node.op, _LEAVES + _VIEWS):
                computed.add(new)
            return new

        return graph.rewrite(rule)


def verify(graph: Graph, blame: str) -> None:
    """Inputs are the caller's, and lie wherever the caller has them. All else needs a device."""
    for node in graph.nodes:
        if not node.device and not isinstance(node.op, p.Input):
            raise CompileError(
                f"after {blame}, a {node.op.tag} node has no device", where=node.origin
            )
