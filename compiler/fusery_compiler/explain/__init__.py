"""What the compiler did with a graph, as JSON values; docs/explain.md gives the fields."""

from typing import Any

from fusery.documents import Data
from fusery.graph import Graph
from fusery.placement import CPU
from fusery.targets import CPU_TARGETS
from fusery_compiler.driver import REAL_PORTS, backend_of
from fusery_compiler.explain.kernels import PlanReader
from fusery_compiler.explain.threads import describe_threads
from fusery_compiler.explain.values import Numbering
from fusery_compiler.ir.plan import Plan
from fusery_compiler.planner.planning import Fusion

__all__ = ["Recorder", "describe_plan", "describe_threads"]


class Recorder:
    """An observer that keeps each stage, under a name that no earlier one has."""

    def __init__(self) -> None:
        self.stages: dict[str, Any] = {}

    def __call__(self, stage: str, thing: Any) -> None:
        name = base = stage.replace(" ", "-").replace("_", "-")
        count = 1
        while name in self.stages:
            count += 1
            name = f"{base}-{count}"
        self.stages[name] = thing

    def listings(self) -> list[Data]:
        """The stages of a kernel."""
        return [{"name": name, "text": str(thing)} for name, thing in self.stages.items()]


def describe_plan(graph: Graph, plan: Plan, recorder: Recorder, target: str) -> Data:
    """`recorder` has observed the planning of `graph`."""
    slots = recorder.stages.get(REAL_PORTS, graph).slots
    numbering = Numbering(slots)
    graphs = {"graph": graph} | {n: g for n, g in recorder.stages.items() if isinstance(g, Graph)}
    stages = [{"name": name, **numbering.describe(each)} for name, each in graphs.items()]
    [fusion] = [thing for thing in recorder.stages.values() if isinstance(thing, Fusion)]
    reader = PlanReader(fusion, plan, slots, numbering.of(fusion.graph))
    return {
        "stages": stages,
        "kernels": reader.kernels(),
        "refusals": reader.refusals(),
        "decisions": [
            {
                "key": key,
                "answer": plan.decisions.get(key, x.answer),
                "default": x.default,
                "options": sorted(x.options),
            }
            for key, x in recorder.stages["decisions"].items()
        ],
        "memory": reader.memory(),
        "notes": _fallbacks(fusion.graph, target),
    }


def _fallbacks(graph: Graph, target: str) -> list[str]:
    """Why nodes that the GPU was to run are on the CPU."""
    gpus = {target, *(node.device for node in graph.every_node)} - {"", CPU, *CPU_TARGETS}
    backends = [backend_of(target, gpu) for gpu in gpus]
    reasons = [
        (node, backend.unsupported(node)) for backend in backends for node in graph.every_node
    ]
    return [f"{node.origin}: {node.op.tag} runs on the CPU: {why}" for node, why in reasons if why]
