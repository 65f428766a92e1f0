"""What a caller asks to have built, checked before anything is sent."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusery import placement
from fusery import targets as known_targets
from fusery.documents import Data, canonical_json, digest
from fusery.errors import ArgumentError, NotFoundError, VersionError
from fusery.graph import Graph
from fusery.graph.anonymous import anonymize
from fusery.options import Options
from fusery.service.answers import BuildReport
from fusery.service.calls import SubmitBuild
from fusery.service.protocol import Service


@dataclass(frozen=True)
class Request:
    graphs: tuple[Graph, ...]  # one for each shape of a model
    targets: tuple[str, ...]
    schedule: Any  # a JSON value
    place: dict[str, str]
    options: Options

    @staticmethod
    def of(
        graph: Graph | Iterable[Graph],
        targets: str | Sequence[str],
        schedule: Any,
        place: Mapping[str, str] | None,
        options: Options | Mapping[str, Any] | None,
    ) -> "Request":
        graphs = tuple(graph) if isinstance(graph, Iterable) else (graph,)
        if not graphs or not all(isinstance(each, Graph) for each in graphs):
            raise ArgumentError(
                f"expected a Graph, not {type(graph).__name__}",
                hint="make one with fy.trace, fy.from_onnx or fy.from_torch",
            )
        for each in graphs:
            each.check_dims_are_given()
        names = targets if isinstance(targets, list | tuple | set) else [targets]
        in_bytes = any(each.multiplies_bytes for each in graphs)
        resolved = tuple(dict.fromkeys(known_targets.resolve(name, in_bytes) for name in names))
        if not resolved:
            raise ArgumentError("a build needs a target", hint='pass targets=["host"]')
        schedule = _schedule_data(schedule)
        return Request(graphs, resolved, schedule, placement.checked(place), Options.of(options))

    def settings(self) -> Data:
        """All but graphs and targets. Defaults stay out, for a service that lacks an option."""
        defaults = vars(Options())
        options = {k: value for k, value in vars(self.options).items() if value != defaults[k]}
        return {"schedule": self.schedule, "place": self.place, "options": options}

    @property
    def digest(self) -> str:
        hashes = [graph.hash for graph in self.graphs]
        return digest(canonical_json([hashes, self.targets, self.settings()]))

    def send(self, service: Service, patience: float | None = None) -> BuildReport:
        """Ask by hash, and upload the graphs only if they turn out to be needed."""
        hashes = [graph.hash for graph in self.graphs]
        settings = {name: value for name, value in self.settings().items() if value}
        call = SubmitBuild(list(self.targets), graphs=list(hashes), **settings)
        try:
            report = service.ask(call, patience)
        except NotFoundError:
            report = service.ask(replace(call, graphs=[anonymize(g).data for g in self.graphs]))
        if {item["graph"] for item in report["artifacts"]} != set(hashes):
            raise VersionError(
                "the service answered for another graph than the one it was sent",
                hint="use one version of Fusery on both sides",
            )
        return report


def _schedule_data(schedule: Any) -> Data | None:
    """A schedule, a script in any form, the path of one, or "tuned", as a request carries it."""
    if schedule is None:
        return None
    from fusery.schedule.script import as_schedule
    from fusery.schedule.source import TUNED

    if isinstance(schedule, str) and schedule == TUNED:
        from fusery.tuning.processors import cpu_model

        return {TUNED: cpu_model()}
    return as_schedule(schedule).source.to_data()
