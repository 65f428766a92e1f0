"""One candidate: compiled as a job of its own, then measured here or by the client."""

import math
import time
from collections.abc import Callable

from fusery.documents import Data
from fusery.errors import CancelledError, FuseryError, TargetError, UnavailableError, WaitError
from fusery.formats.artifact import Manifest
from fusery_registry.builds.catalog import KernelKey
from fusery_workers.kinds.schedules import STEPS, blaming_script
from fusery_workers.run import Run

NOT_MEASURED = FuseryError("the client's answer is not a measurement").to_problem()
_ABSENCE_S = 30.0  # beyond a candidate's timeout, after which a silent client is taken to be gone


def compile_candidate(run: Run) -> Data:
    """Gives the blob of its `code`: a kernel, or for a client the manifest of a program."""
    request, registry = run.payload, run.registry
    subject, target = request["subject"], request["target"]
    # Filed apart from the kernels of builds, since nothing has checked it yet.
    schedule = f"candidate-{request['digest']}"
    key = KernelKey(subject["kernel"], schedule, target, request["options"], run.job.queue)
    kernel, events = None if request["trace"] else registry.builds.kernel(key), []
    if kernel is None:
        arguments = {
            name: request[name] for name in ("subject", "choices", "target", "options", "trace")
        }
        with blaming_script(subject["recipe"]["plain"]):
            made = run.isolated(
                f"{STEPS}:compile_candidate", arguments, seconds=request["timeout_s"]
            )
        kernel, events = made["kernel"], made["events"]
        registry.builds.put_kernel(key, kernel)
    if request["on"] == "worker":
        return {"code": registry.blobs.put(kernel), "events": events}
    arguments = {"source": subject["source"], "kernel": kernel, "target": target}
    linked = run.isolated(f"{STEPS}:link_candidate", arguments)
    return {"code": put_program(run, linked), "events": events}


def put_program(run: Run, linked: Data) -> str:
    """Store it for a client to fetch, and give the blob of its manifest.

    The library is written even if it is there, or a collection might take it during the search.
    """
    library = Manifest.from_bytes(linked["manifest"]).blobs["library"]
    for digest, blob in linked["blobs"].items():
        if digest == library or not run.registry.blobs.has(digest):
            run.registry.blobs.put(blob)
    return run.registry.blobs.put(linked["manifest"])


def stored(run: Run, digest: str) -> bytes:
    data = run.registry.blobs.find(digest)
    if data is None:
        raise UnavailableError("a candidate is no longer in the store")
    return data


def failed(problem: Data) -> Data:
    """The verdict on a candidate that ended with this error."""
    if problem.get("details", {}).get("timed_out"):
        return {"status": "timeout", "error": problem}
    return {
        "status": "cancelled" if problem["code"] == CancelledError.code else "failed",
        "error": problem,
    }


def measure_here(run: Run, source: str, dims: list[int], question: Data) -> Data:
    arguments = {
        "source": source,
        "dims": dims,
        "target": run.payload["target"],
        "code": stored(run, question["code"]),
        "default": question["default"] and stored(run, question["default"]),
        "seconds": question["seconds"],
    }
    try:
        return dict(run.isolated(f"{STEPS}:measure", arguments, seconds=question["timeout_s"]))
    except (CancelledError, TargetError, UnavailableError):
        raise
    except FuseryError as error:
        return failed(error.to_problem())


def ask_client(run: Run, question: Data, emit: Callable[[Data], int]) -> Data:
    """Put a question into the job's event stream, and wait there for its answer."""
    number, jobs = emit({"type": "question", **question}), run.registry.jobs

    def look() -> Data | None:
        events = [record["event"] for record in jobs.events(run.job, number)]
        return next((each for each in events if each.get("answers") == question["id"]), None)

    deadline = time.monotonic() + question["timeout_s"] + _ABSENCE_S
    while not run.stopped.is_set():
        if answer := jobs.watch(look, bool, 0.2):
            return verdict_of(answer)
        if time.monotonic() > deadline:
            raise WaitError("the client stopped measuring", hint="tune again to resume the search")
    raise CancelledError("the job was cancelled")


def verdict_of(answer: object) -> Data:
    """What a client says is not trusted to be well formed."""
    match answer:
        case {
            "status": "ok",
            "value": float(value),
            "score": float(score),
            "metadata": dict(metadata),
        }:
            numbers = (metadata.get(name, 0) for name in ("wins", "elsewhere"))
            if math.isfinite(value + score) and all(isinstance(x, int | float) for x in numbers):
                return {"status": "ok", "value": value, "score": score, "metadata": metadata}
        case {"status": "failed" | "timeout" | "cancelled" as status, **rest}:
            return {"status": status, "error": rest.get("error")}
    return failed(NOT_MEASURED)
