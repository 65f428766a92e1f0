"""Measures candidates on this machine, by our own timing or by a user's evaluator."""

import functools
import json
import math
import numbers
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeAlias

from fusery.documents import Data, digest
from fusery.errors import ArgumentError, FuseryError, IntegrityError, WaitError
from fusery.formats.artifact import Artifact, Manifest
from fusery.schedule.choices import Selection
from fusery.service.calls import GetBlob
from fusery.service.protocol import Service
from fusery.tuning.bench import Bench, Loaded
from fusery.tuning.model_bench import ModelBench
from fusery.tuning.sample import Sample

_GLANCE_S = 0.05
_GRACE_S = 2.0  # for an evaluator to notice that it should stop


@dataclass(frozen=True)
class Candidate:
    """A compiled candidate that has passed the check, as an evaluator sees it."""

    index: int
    kernel: str
    choices: dict[str, Selection]
    digest: str
    run: Callable[[], float]  # launches the kernel once, and gives the seconds that it took
    cancelled: threading.Event  # set once the search is cancelled, or this one's time is up

    def seconds(self, launches: int = 20) -> float:
        return statistics.median(self.run() for _ in range(launches))


# Gives a number, the lower the better, or a number and a dict of JSON values.
Evaluator: TypeAlias = Callable[[Candidate], float | tuple[float, Mapping[str, Any]]]


class Measurer:
    """Answers the questions of a search."""

    def __init__(
        self,
        service: Service,
        evaluator: Evaluator | None,
        model: ModelBench | None,
        stopped: threading.Event,
    ) -> None:
        self._model = model
        self._service, self._evaluator, self._stopped = service, evaluator, stopped
        self._bench = functools.lru_cache(1)(
            lambda name: Bench(Sample.from_bytes(self._blob(name)))
        )
        self._artifact = functools.lru_cache(2)(self._fetch)
        self._library = functools.lru_cache(2)(lambda name: Loaded(self._artifact(name)))
        self._runtime = functools.cache(self._blob)

    def answer(self, question: Data) -> Data:
        cancelled, verdict = threading.Event(), Future[Data]()
        judge = self._judge(question, cancelled)

        def work() -> None:
            try:
                verdict.set_result(judge())
            except BaseException as error:
                verdict.set_exception(error)

        # In a thread of its own, so that a measurement that never ends can be left behind.
        thread = threading.Thread(target=work, name="fusery-measurement", daemon=True)
        thread.start()
        deadline = time.monotonic() + question["timeout_s"]
        while thread.is_alive() and time.monotonic() < deadline and not self._stopped.is_set():
            thread.join(_GLANCE_S)
        if verdict.done() and not self._stopped.is_set():
            return verdict.result()
        cancelled.set()
        thread.join(_GRACE_S)
        self._bench.cache_clear()  # it may still be running on these operands
        if self._stopped.is_set():
            return {"status": "cancelled"}
        error = WaitError(
            f"measuring took more than {question['timeout_s']:g} s",
            hint="allow longer with timeout_s, or --timeout",
        )
        return {"status": "timeout", "error": error.to_problem()}

    def _judge(self, question: Data, cancelled: threading.Event) -> Callable[[], Data]:
        """What is to be measured is fetched now, since the time for that does not count."""
        if self._model and "sample" not in question:
            builds = self._artifact(question["code"]), self._artifact(question["default"])
            how = question["parts"], question["seconds"], question["thorough"]
            return functools.partial(self._model.judge, *builds, *how)
        bench = self._bench(question["sample"])
        default = self._library(question["default"]) if question["default"] else None
        code, evaluator = self._library(question["code"]), self._evaluator
        if evaluator is None:
            return lambda: bench.judge(code, default, question["seconds"])
        naming = {name: question[name] for name in ("index", "kernel", "choices", "digest")}
        candidate = Candidate(**naming, run=lambda: bench.run(code), cancelled=cancelled)
        return lambda: bench.rejection(code) or _evaluated(evaluator, candidate)

    def _fetch(self, name: str) -> Artifact:
        manifest = Manifest.from_bytes(self._blob(name))
        library, runtime = manifest.blobs["library"], manifest.blobs["runtime"]
        blobs = {library: self._blob(library), runtime: self._runtime(runtime)}
        return Artifact(manifest, blobs)

    def _blob(self, name: str) -> bytes:
        """Not through the cache, as nothing will want it again."""
        data = b"".join(self._service.ask(GetBlob(name)))
        if digest(data) != name:
            raise IntegrityError(f"blob {name[:12]} does not match its digest")
        return data


def _evaluated(evaluator: Evaluator, candidate: Candidate) -> Data:
    try:
        given = evaluator(candidate)
        value, metadata = given if isinstance(given, tuple) else (given, {})
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ArgumentError(f"the evaluator gave {value!r:.60}", hint="return a finite number")
        metadata = json.loads(json.dumps(dict(metadata), default=repr, allow_nan=False))
    except FuseryError as error:
        return {"status": "failed", "error": error.to_problem()}
    except Exception as error:  # one bad candidate does not end the search
        reason = FuseryError(f"the evaluator raised {type(error).__name__}: {error}")
        return {"status": "failed", "error": reason.to_problem()}
    return {"status": "ok", "value": float(value), "score": float(value), "metadata": metadata}
