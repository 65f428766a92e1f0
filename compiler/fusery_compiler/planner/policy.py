"""What the planner may do, which depends on the back end that will take its kernels."""

from dataclasses import dataclass, field, replace

from fusery.placement import CPU
from fusery_compiler.machines import Machine
from fusery_compiler.planner.placement import Placement


@dataclass(frozen=True)
class Policy:
    machine: Machine | None = None  # the CPU to pack and tile products for; None leaves them be
    fuse: bool = True
    relayout: bool = True  # whether a buffer may be in another order than row-major
    split_reductions: bool = True
    chain_products: bool = True  # whether one kernel may hold a product and one that it feeds
    plain_nodes: frozenset[int] = frozenset()  # positions in the planned graph's nodes
    placement: Placement = field(default_factory=Placement)
    device: str = CPU  # of the stages that are being made

    def on(self, device: str) -> "Policy":
        """For a node on that device. A GPU tiles products itself, and one to a kernel."""
        return self if device in (CPU, "") else replace(self, machine=None, device=device)

    def plain(self) -> "Policy":
        """For kernels that a user's schedule will see: no packing, reordering or splitting."""
        return replace(self, machine=None, relayout=False, split_reductions=False)
