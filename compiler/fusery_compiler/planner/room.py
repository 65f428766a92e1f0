"""What open sizes ask of a machine: addresses for their bounds, and memory for each call."""

from collections.abc import Mapping, Sequence

from fusery.errors import OutOfMemoryError
from fusery.sizes import dims_in, is_open, largest
from fusery_compiler.ir.kernel import Buffer, Kernel
from fusery_compiler.ir.plan import Plan

_ADDRESS_SPACE = 2**46  # half of what a process has


def largest_buffers(kernels: Sequence[Kernel], offsets: Mapping[Buffer, int]) -> tuple[int, ...]:
    """The bytes of the open temporaries of the kernel that has the most, each place once."""

    def held_by(kernel: Kernel) -> tuple[int, ...]:
        held = {offsets[b]: b for b in kernel.operands if b.space == "arena" and b in offsets}
        return tuple(b.size * b.dtype.itemsize for b in held.values() if is_open(b.size))

    return max(map(held_by, kernels), key=lambda sizes: sum(map(largest, sizes)), default=())


def check_bounds(plan: Plan) -> None:
    ports = [spec.nbytes for spec in (*plan.inputs, *plan.outputs)]
    most = max([plan.arena_bytes, *map(largest, ports)])
    worst = max(filter(is_open, (*ports, *plan.largest_buffers)), key=largest, default=0)
    if most > _ADDRESS_SPACE and (dims := dims_in([worst])):
        listed = " or ".join(f"{dim} (now {dim.max:,})" for dim in dims)
        raise OutOfMemoryError(
            f"at its bounds the program needs {most:,} bytes, more than a process can address",
            hint=f"lower the max of {listed}",
        )
