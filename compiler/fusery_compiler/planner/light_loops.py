"""The stage that runs a light loop as one procedure, and the checks that follow it."""

from collections.abc import Mapping

from fusery.graph import Node, ops
from fusery.graph.spec import INT64
from fusery.placement import CPU
from fusery.sizes import is_open
from fusery_compiler.ir import procedure_text
from fusery_compiler.ir.formulas import Formula
from fusery_compiler.ir.kernel import Access, Buffer, procedure_stage
from fusery_compiler.planner import procedures
from fusery_compiler.planner.checks import Bounds, Requirement
from fusery_compiler.planner.procedures import Axis, Lowered
from fusery_compiler.planner.program import Program


def procedure_for(program: Program, node: Node) -> Lowered | None:
    """None for a node that is to be jumps."""
    inner = (x for body in node.op.bodies for x in body.every_node)
    if not program.policy.fuse or any(x.device not in ("", CPU) for x in (node, *inner)):
        return None
    return procedures.lowered(node)


def stage(
    program: Program, lowered: Lowered, homes: Mapping[int, Buffer], values: Mapping[Node, Formula]
) -> None:
    """The homes hold the first state. `values` has those of the nodes before the loop."""
    buffers = {x: homes.get(i) or Buffer(1, x.dtype) for i, x in enumerate(lowered.state)}
    buffers |= {x: Buffer(x.size, x.dtype) for x in lowered.temporaries}
    for report, memories in lowered.reports.items():
        value, *size = slots = [Buffer(1, INT64) for _ in memories]
        buffers |= dict(zip(memories, slots))
        if isinstance(reason := report.reason, Axis):
            nothing = ops.constant(0, INT64)  # since no input is to be blamed
            program.checks.append(
                Bounds((value, value, *size), reason.size, nothing, report.origin)
            )
        else:
            program.checks.append(Requirement(Access(value, 0, ()), reason, report.origin))
    written = len(buffers)
    buffers |= {
        x: Buffer(x.size, x.dtype, "constant", data=y) for x, y in lowered.constants.items()
    }
    places = {memory: Access(buffer, 0, ()) for memory, buffer in buffers.items()}
    places |= {memory: program.dims[dim] for memory, dim in lowered.dims.items()}
    places |= {memory: _start(program, values.get(x)) for memory, x in lowered.inputs.items()}
    operands = [places[memory] for memory in lowered.procedure.operands]
    text = procedure_text.write(lowered.procedure)
    program.blocks[-1].stages.append(procedure_stage(text, operands, written, program.source))


def _start(program: Program, x: Formula | None) -> Access:
    """Where an array starts, once it lies in row-major order."""
    if x is None:
        return Access(Buffer(1, INT64), 0, ())
    (access,) = program.stored(x, row_major=True).reads
    if is_open(access.offset):
        (access,) = program.copied(x, row_major=True).reads
    return Access(access.buffer, access.offset, ())
