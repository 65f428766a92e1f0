"""The kernels of a plan, the fusions that were refused, and where each buffer lies."""

from collections.abc import Mapping, Sequence

from fusery.documents import Data
from fusery.explain.facts import AT_LOAD, EACH_CALL
from fusery.graph import Node
from fusery.sizes import is_open
from fusery_compiler.explain.members import Members, of_nodes
from fusery_compiler.ir.kernel import Buffer, Stage
from fusery_compiler.ir.plan import Launch, Plan, Transfer, loop_depths
from fusery_compiler.planner.planning import Fusion


class PlanReader:
    """Kernels are numbered in the order in which they run, those at load first."""

    def __init__(
        self, fusion: Fusion, plan: Plan, slots: Sequence[Node], numbers: Mapping[Node, int]
    ) -> None:
        self._fusion, self._plan, self._slots, self._numbers = fusion, plan, slots, numbers
        self._kernels = fusion.prepare + fusion.run
        self._launches = [step for step in (*plan.prepare, *plan.run) if isinstance(step, Launch)]
        self._members = Members(fusion.graph, slots, self._kernels)

    def kernels(self) -> list[Data]:
        depths = loop_depths(self._plan.prepare) + loop_depths(self._plan.run)
        return [
            {
                "number": number,
                "hash": launch.kernel,
                "label": launch.label,
                "runs": AT_LOAD if number < len(self._fusion.prepare) else EACH_CALL,
                "device": launch.device,
                "grid": [str(size) if is_open(size) else size for size in kernel.grid],
                "computes": [self._numbers[node] for node in self._members.computed_by(kernel)],
                "serves": [self._numbers[node] for node in self._members.served_by(kernel)],
                **({"loops": depths[number]} if depths[number] else {}),
            }
            for number, (kernel, launch) in enumerate(zip(self._kernels, self._launches))
        ]

    def refusals(self) -> list[Data]:
        """One for each pair of kernels and reason, unless the stage got in another way."""
        kernel_of = {
            (stage.source, stage.target.buffer): number
            for number, kernel in enumerate(self._kernels)
            for stage in of_nodes(kernel)
        }
        found: dict[object, Data] = {}
        for refusal in self._fusion.refusals:
            stages = refusal.stage, refusal.other
            ours, theirs = (kernel_of.get((stage.source, stage.target.buffer)) for stage in stages)
            if ours is None or theirs is None or ours == theirs:
                continue
            entry = {
                "kernel": ours,
                "value": self._value(refusal.stage),
                "other_kernel": theirs,
                "other_value": self._value(refusal.other),
                "reason": refusal.reason,
            }
            found.setdefault((ours, theirs, refusal.reason), entry)
        return list(found.values())

    def memory(self) -> Data:
        return {
            "arena_bytes": self._plan.arena_bytes,
            "load_arena_bytes": self._plan.prepare_arena_bytes,
            "prepared_bytes": self._plan.prepared_bytes,
            "constant_bytes": len(self._plan.constants),
            "buffers": self._buffers(),
            "transfers": self._transfers(),
        }

    def _value(self, stage: Stage) -> int:
        return self._numbers[self._members.stored_by(stage)]

    def _buffers(self) -> list[Data]:
        """A buffer that both devices use has an entry for each copy, with one id."""
        stages = [stage for kernel in self._kernels for stage in of_nodes(kernel)]
        values = {stage.target.buffer: self._value(stage) for stage in stages}
        ids: dict[Buffer, int] = {}
        found: dict[tuple[Buffer, str], Data] = {}
        for number, (kernel, launch) in enumerate(zip(self._kernels, self._launches, strict=True)):
            operands = zip(kernel.operands, launch.operands, launch.written, strict=True)
            for buffer, place, written in operands:
                if buffer.space == "input" and buffer.index < len(self._slots):  # or the dims
                    values[buffer] = self._numbers[self._slots[buffer.index]]
                entry: Data = {
                    "id": ids.setdefault(buffer, len(ids)),
                    "value": values.get(buffer),
                    "space": place.space,
                    "index": place.index,
                    "bytes": place.nbytes,
                    "writers": [],
                    "readers": [],
                }
                if is_open(buffer.size):
                    entry["open_bytes"] = str(buffer.size * buffer.dtype.itemsize)
                entry = found.setdefault((buffer, place.space), entry)
                entry["writers" if written else "readers"].append(number)
        return list(found.values())

    def _transfers(self) -> list[Data]:
        found, launched = [], 0
        for runs, steps in ((AT_LOAD, self._plan.prepare), (EACH_CALL, self._plan.run)):
            for step in steps:
                launched += isinstance(step, Launch)
                if isinstance(step, Transfer):
                    spaces = {"source": step.source.space, "target": step.target.space}
                    when = {"runs": runs, "kernels_before": launched}
                    found.append(spaces | when | {"bytes": step.source.nbytes})
        return found
