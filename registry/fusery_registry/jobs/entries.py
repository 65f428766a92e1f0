"""What the log says of jobs."""

import logging

from fusery.documents import Data
from fusery.errors import FuseryError
from fusery.formats.artifact import Manifest
from fusery_registry.audit.index import Subject
from fusery_registry.audit.log import Audit
from fusery_registry.audit.snapshot import Snapshot
from fusery_registry.jobs.table import Job

_ERROR_KEPT = 1000  # characters

log = logging.getLogger("fusery.audit")


def of_artifact(job: Job, manifest: Manifest) -> Data:
    inputs = [spec for slot, spec in enumerate(manifest.inputs) if slot not in manifest.weights]
    types = {"inputs": list(map(str, inputs)), "outputs": list(map(str, manifest.outputs))}
    dims = [f"{dim}={dim.min}..{dim.max}" for dim in manifest.dims]
    return _of_request(job) | {
        "manifest": manifest.digest,
        "kernels": [kernel.hash for kernel in manifest.kernels],
        "types": types | ({"dims": dims} if dims else {}),
    }


def record_failure(audit: Audit, job: Job) -> None:
    """Once, though several reapers may find the same job. Its end does not wait for the log."""
    problem = job.error or {}
    error = {"code": problem.get("code"), "detail": problem.get("detail", "")[:_ERROR_KEPT]}
    fields = {"job": job.id, "run": job.run, "kind": job.kind, "error": error}

    def unless_logged(snapshot: Snapshot) -> Data | None:
        logged = snapshot.latest(Subject("run", job.run))
        return None if logged else fields | (_of_request(job) if job.kind == "build" else {})

    try:
        audit.append("failure", job.who, unless_logged)
    except FuseryError as trouble:
        log.warning("the failure of job %s is not in the log: %s", job.id, trouble.message)


def _of_request(job: Job) -> Data:
    key = job.payload["key"]
    return {"build": job.payload["build"], "artifact": job.id, "graph": key["graph"], "key": key}
