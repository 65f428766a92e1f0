"""Explaining a graph: its plan, and every stage of the kernels that the client asks for."""

import json

from fusery.documents import Data
from fusery.errors import ArgumentError
from fusery.options import Options
from fusery.service.protocol import DEFAULT_SCHEDULE
from fusery_registry.builds.catalog import ArtifactKey
from fusery_workers.kinds.schedules import SCRIPT_SECONDS, blaming_script, settle
from fusery_workers.run import Run

STEPS = "fusery_workers.explain_steps"


def explain(run: Run) -> Data:
    key, wanted = _key(run.payload), run.payload.get("kernels")
    if not isinstance(wanted, list | None):
        raise ArgumentError("`kernels` must be a list of hashes")
    if (schedule := run.payload.get("schedule")) is not None:
        schedule = settle(run, run.registry.schedules.question(key, schedule))["schedule"]
    return _describe(run, key, schedule, wanted)


def stages(run: Run) -> Data:
    """For the web pages: explain an artifact, whose schedule is settled already."""
    key = ArtifactKey(**run.payload["key"])
    return _describe(run, key, run.payload["schedule"], run.payload["kernels"])


def _describe(run: Run, key: ArtifactKey, schedule: Data | None, wanted: list[str] | None) -> Data:
    """The answer is a blob, since listings are far larger than a job's record should be."""
    settings = {"target": key.target, "options": key.options}
    arguments = {"graph": run.graph(key.graph), "schedule": schedule, "place": key.place}
    with blaming_script(schedule is not None):
        planned = run.isolated(f"{STEPS}:describe", arguments | settings)

    explanation, kernels = planned["explanation"], planned["kernels"]
    if wanted is None:  # one for each device, from which the client learns the stages' names
        wanted = list({each["device"]: each["hash"] for each in explanation["kernels"]}.values())
    explanation["listings"] = {
        name: _listings(run, kernel | settings)
        for name, kernel in kernels.items()
        if name in wanted
    }
    return {"blob": run.registry.blobs.put(json.dumps(explanation).encode())}


def _key(payload: Data) -> ArtifactKey:
    options, place = payload.get("options", {}), payload.get("place", {})
    if "graph" not in payload:
        raise ArgumentError("there is no graph to explain")
    if not (isinstance(options, dict) and isinstance(place, dict)):
        raise ArgumentError("`options` and `place` must be objects")
    options = Options.of(options).to_data()
    return ArtifactKey(payload["graph"], DEFAULT_SCHEDULE, payload["target"], options, place, None)


def _listings(run: Run, arguments: Data) -> list[Data]:
    scripted = arguments["recipe"]["script"] is not None
    with blaming_script(scripted):
        seconds = SCRIPT_SECONDS if scripted else None
        return list(run.isolated(f"{STEPS}:listings", arguments, seconds=seconds))
