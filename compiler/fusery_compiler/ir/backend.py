"""All that the planner and the linker ask of a device. They never ask which one it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from fusery.graph import Node
from fusery.options import Options
from fusery_compiler.ir.grids import Member
from fusery_compiler.ir.kernel import Kernel, Stage
from fusery_compiler.ir.narrow import Panels
from fusery_compiler.ir.pass_events import Observer
from fusery_compiler.ir.plan import CompiledKernel, Plan
from fusery_compiler.ir.product import Arrangement, Product
from fusery_compiler.ir.sharing import Sharing


@dataclass(frozen=True)
class Traits:
    own_memory: bool = False  # its operands must be copied to it, and its results back
    local_bytes: int | None = None  # the most for a kernel's locals at one point of its grid
    offset_operands: bool = False  # an operand may start anywhere in a buffer
    whole_columns: bool = False  # a grid has all of a product's columns as one axis, or none
    widening_loads: bool = False  # a product widens half floats and codes as it reads them
    one_row_products: bool = False  # it reads a large matrix faster in those than in a reduction
    simd: bool = False  # only maps and reductions along contiguous axes run in vectors
    lanes: int = 0  # of float32 in a vector, if a sum over windows should fill them
    attention: bool = False  # it runs a stage of that kind
    key_parts: bool = False  # few queries keep it busy only if their keys are cut into parts
    longest_sort: int | None = None  # a power of two; the planner merges runs of that length
    chains_products: bool = False  # a kernel may hold several small ones
    winograd: bool = False  # fewer multiplications pay for more passes over memory


class Backend(Protocol):
    """The questions come in the order of a build."""

    traits: Traits

    def unsupported(self, node: Node) -> str | None:
        """Why it cannot run a node, if it cannot."""
        return None

    def rewrite(self, node: Node) -> Node:
        """A node of its own, or an equal one that suits it better."""
        return node

    def narrow_panels(self, columns: int, is_blocked: bool, of_bytes: bool) -> Panels | None:
        """How it takes the product of ir/narrow.py, if it has one.

        `of_bytes` says that both operands are integers of 8 bits.
        With `widening_loads` it gets only weights of integers, and blocks only against floats.
        """

    def takes_vector(self, product: Product) -> bool:
        """Whether one with no rows or no columns is faster as a product than as a reduction."""
        return False

    def arrange(self, product: Product) -> Arrangement:
        """How it wants a product's operands."""

    def depth_chunk(self, product: Stage) -> int | None:
        """How much of a product's depth to sum in one go, if it has a limit."""
        return None

    def refusal(self, old: Sequence[Member], new: Member, joined: Sequence[Member]) -> str | None:
        """Why a stage should not join a kernel, though it may."""

    def space(self, kernel: Kernel, options: Options) -> tuple[str, dict[str, int]]:
        """A kernel's built-in script, unresolved, and its default choices."""

    def compile(
        self, source: str, options: Options, choices: Mapping[str, int], observe: Observer | None
    ) -> CompiledKernel:
        """A kernel in the `fusery` dialect, with these choices in place of the defaults."""

    def sharing(self, source: str, options: Options, choices: Mapping[str, int]) -> Sharing | None:
        """How the pool's threads share what `compile` makes, if they do. Only `explain` asks."""
        return None

    def tables(self, plan: Plan, kernels: Sequence[CompiledKernel]) -> list[str]:
        """Lines of LLVM IR that list its kernels for the runtime, as native/program.h has it."""
