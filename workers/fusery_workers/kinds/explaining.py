"""Explaining a graph: its plan, and every stage of the kernels that the client asks for."""

import json

from fusery.errors import ArgumentError
from fusery.options import Options
from fusery.protocol import Data
from fusery_workers.run import Run

STEPS = "fusery_workers.explain_steps"


def explain(run: Run) -> Data:
    """The answer is a blob, since listings are far larger than a job's record should be."""
    payload = run.payload
    wanted, options = payload.get("kernels"), payload.get("options", {})
    if "graph" not in payload:
        raise ArgumentError("there is no graph to explain")
    if not isinstance(options, dict) or not isinstance(wanted, list | None):
        raise ArgumentError("`options` must be an object, and `kernels` a list of hashes")
    settings = {"target": payload["target"], "options": Options.of(options).to_data()}
    arguments = {"graph": run.graph(payload["graph"]), "schedule": payload.get("schedule")}
    planned = run.isolated(f"{STEPS}:describe", arguments | settings)

    explanation, kernels = planned["explanation"], planned["kernels"]
    if wanted is None:  # one kernel, from which the client learns the names of the stages
        wanted = [kernel["hash"] for kernel in explanation["kernels"][-1:]]
    explanation["listings"] = {
        name: run.isolated(f"{STEPS}:listings", kernel | settings)
        for name, kernel in kernels.items()
        if name in wanted
    }
    return {"blob": run.registry.blobs.put(json.dumps(explanation).encode())}
