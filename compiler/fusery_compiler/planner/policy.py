"""What the planner may do, which depends on the back end that will take its kernels."""

from dataclasses import dataclass, replace

from fusery.placement import CPU
from fusery_compiler.ir.backend import Backend
from fusery_compiler.planner.placement import Placement


@dataclass(frozen=True)
class Policy:
    placement: Placement
    fuse: bool = True
    plain: bool = False  # for a user's schedule to see: no packing, reordering or splitting
    plain_nodes: frozenset[int] = frozenset()  # positions in the planned graph's `every_node`
    device: str = CPU  # of the stages that are being made

    def on(self, device: str) -> "Policy":
        """For a node on that device. An input has none."""
        return replace(self, device=device) if device not in ("", self.device) else self

    @property
    def backend(self) -> Backend:
        return self.placement.backends[self.device]

    @property
    def is_scripted(self) -> bool:
        """Whether a user's script will see any of the graph's kernels."""
        return self.plain or bool(self.plain_nodes)

    @property
    def simd(self) -> bool:
        """Whether a copy pays if it lets work run in vectors."""
        return self.backend.traits.simd and not self.plain
