"""A search of a whole model, in rounds: child jobs build variants, and the client times them.

The *base* is the build of the best choices so far. Each trial races it, and it races the default.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from fusery.documents import Data
from fusery.errors import ArgumentError, FuseryError
from fusery.options import Options
from fusery.tuning.keys import Choices, knobs_in, subject_of
from fusery.tuning.settings import Settings
from fusery_compiler.ir.plan_format import decode_plan
from fusery_registry.builds.tuning import BUILT_IN, WHOLE_MODEL, TuningKey
from fusery_registry.jobs.entries import record_tuning
from fusery_registry.jobs.job import Job
from fusery_registry.stores.records import digest_of
from fusery_workers.kinds.schedules import STEPS
from fusery_workers.kinds.tuning import candidates, credit, variants
from fusery_workers.kinds.tuning.climb import Climb
from fusery_workers.kinds.tuning.credit import Variant
from fusery_workers.kinds.tuning.state import is_undecided, stands
from fusery_workers.run import Run, Suspend

_RACE_SHARE, _RACE_S = 1 / 600, (0.02, 1.0)  # of the budget for a trial's race, within these bounds
_AGAIN, _FINAL = 2, 6  # times as long, for changes that are tried again and for the winner
_LAST_ROUND = 1.2  # of the time of the one before, which must be left for another
_SETBACK = 1.03  # a new base that is this much slower than the last is given up


@dataclass
class _Progress:
    started: float
    best: Data | None  # the winner of the last search
    default: str = ""  # the blobs of these two variants
    base: str = ""
    score: float = 1  # the base's time, as a share of the default's
    round: list[Data] = field(default_factory=list)  # `changes` to the base, or None for itself
    round_started: float = 0
    rounds: int = 0
    candidates: int = 0
    exhausted: bool = False
    undecided: bool = False  # whether what earlier searches found could not be timed
    last_event: int = 0


class ModelSearch:
    def __init__(self, run: Run) -> None:
        self.run, self.settings = run, Settings.of(run.payload)
        if run.payload.get("schedule") is not None or not self.settings.processor:
            raise ArgumentError(
                "a whole model is tuned with no script, on a client that can run it"
            )
        options = Options.of(run.payload.get("options")).to_data()
        self.build = {"target": run.payload["target"], "options": options}
        self.graph, self.records = str(run.payload.get("graph")), run.registry.tuning
        self.key, self.toolchain = self._key(self.graph, WHOLE_MODEL), run.job.queue
        self.saved_as = str(self.settings.calls)  # times at other shapes do not compare
        if memo := run.job.memo:
            self.progress, self.climb = _Progress(**memo["progress"]), Climb(**memo["climb"])
        else:
            self._resume()

    def advance(self) -> Data | Suspend:
        progress = self.progress
        if progress.round:
            self._finish_round()
        else:
            self._announce()
        progress.round, progress.round_started = self._next_round(), time.time()
        if progress.round:
            children = [self._start(candidate) for candidate in progress.round]
            return Suspend(children, {"progress": asdict(progress), "climb": vars(self.climb)})
        self._conclude()
        summary = {
            "status": "done",
            "candidates": progress.candidates,
            "exhausted": progress.exhausted,
            "seconds": time.time() - progress.started,
        }
        self._emit({"type": "search_stop", **summary})
        return summary

    def _resume(self) -> None:
        record = self.records.read(self.key, self.toolchain)
        saved = [each["climb"] for each in record["trials"] if each["digest"] == self.saved_as]
        self.progress = _Progress(time.time(), record["best"])
        self.climb = Climb(**saved[0]) if saved else Climb()
        self.climb.choices = self.climb.choices or self._held

    @property
    def _held(self) -> Choices:
        return dict(self.progress.best["choices"]) if self.progress.best else {}

    def _announce(self) -> None:
        whole = {"kernel": self.graph, "label": "the whole model", "launches": 1, "default": {}}
        where = {"target": self.build["target"], "on": "client", "processor": self.key.processor}
        kernels = [whole | {"earlier": [], "best": self.progress.best}]
        start = {"type": "search_start", "status": "running", "scope": "model"}
        self._emit(start | where | {"kernels": kernels})

    def _next_round(self) -> list[Data]:
        """The base first, if it has changed, and then as many trials as there is time for."""
        progress, climb = self.progress, self.climb
        if not progress.default:
            return [{"changes": None}]
        base = variants.read(self.run, progress.base)
        found: list[Data] = [{"changes": None}] * (base.choices != climb.choices)
        now, kept = time.time(), self._race_s * _FINAL
        left = progress.started + self.settings.budget_s - kept - now
        rounds_left = left / (now - progress.round_started) if progress.rounds > 1 else math.inf
        if explores := rounds_left > _LAST_ROUND + 1:  # or a gain could not be tried again
            self._list_knobs(base)
        for _ in range(self.settings.concurrency if rounds_left > _LAST_ROUND else 0):
            trial = climb.next_trial(base, explores)
            if trial is None:
                progress.exhausted = explores and not found
                break
            found.append(trial)
        return found

    def _list_knobs(self, base: Variant) -> None:
        if new := self.climb.worth_turning(base) - set(map(subject_of, self.climb.knobs)):
            sources = decode_plan(candidates.stored(self.run, base.plan)).kernels
            arguments = {"sources": {name: sources[name] for name in new}}
            self.climb.knobs |= self.run.isolated(f"{STEPS}:knobs", arguments | self.build)

    def _start(self, candidate: Data) -> Job:
        progress = self.progress
        choices = self.climb.choices | (candidate["changes"] or {}) if progress.default else {}
        request = {"graph": self.graph, "build": self.build, "timeout_s": self.settings.timeout_s}
        child = self.run.child("variant", request | {"choices": choices, "like": progress.base})
        candidate["shown"] = self._begin(candidate["changes"] or choices, choices, child.id)
        return child

    def _begin(self, shown: Choices, choices: Choices, job: str) -> Data:
        """Announce a candidate, and give what its events say of it."""
        index, self.progress.candidates = self.progress.candidates, self.progress.candidates + 1
        naming = {"index": index, "kernel": self.graph, "choices": shown}
        naming["digest"] = digest_of(choices)
        self._emit({"type": "candidate_start", **naming, "status": "running", "job": job})
        return naming

    def _finish_round(self) -> None:
        progress, stale = self.progress, False
        progress.rounds += 1
        for candidate, child in zip(progress.round, self.run.children(), strict=True):
            if candidate["changes"] is None:
                outcome = self._judge_base(candidate["shown"], child)
                stale = progress.base != child.result  # the trials were built on one that failed
            else:
                outcome = {"status": "cancelled"} if stale else self._judge_trial(candidate, child)
            self._emit({"type": "candidate_stop", **candidate["shown"], **outcome})
        saved = {"digest": self.saved_as, "climb": vars(self.climb) | {"knobs": {}}}
        self.records.add_trials(self.key, self.toolchain, [saved])

    def _judge_base(self, naming: Data, child: Job) -> Data:
        progress, blob = self.progress, child.result
        default = progress.default or blob
        outcome = (
            candidates.failed(child.error) if child.error else self._race(naming, blob, default)
        )
        if not progress.default:
            if outcome["status"] != "ok":
                raise FuseryError.from_problem(outcome["error"] or candidates.NOT_MEASURED)
            progress.default = progress.base = blob
            return outcome
        if outcome["status"] == "ok" and outcome["score"] < progress.score * _SETBACK:
            progress.base, progress.score = blob, outcome["score"]
        progress.undecided |= progress.base == progress.default and is_undecided(outcome)
        self.climb.choices = variants.read(self.run, progress.base).choices
        return outcome

    def _judge_trial(self, trial: Data, child: Job) -> Data:
        base, changes, length = (
            self.progress.base,
            trial["changes"],
            _AGAIN if trial["again"] else 1,
        )
        if child.error:
            outcome = candidates.failed(child.error)
        else:
            outcome = self._race(trial["shown"], child.result, base, length, list(changes))
        if outcome["status"] != "ok":
            self.climb.note_failure(changes)
            return outcome
        self.climb.learn(trial, variants.read(self.run, base), outcome["metadata"]["parts"])
        return outcome | {"score": outcome["score"] * self.progress.score}

    def _race(
        self, naming: Data, own: str, rival: str, length: int = 1, changed: Sequence[str] = ()
    ) -> Data:
        """The client's verdict on a variant, with one on each of its `parts` that has changed."""
        built, other = (variants.read(self.run, each) for each in (own, rival))
        question = {
            "id": f"{self.run.job.id}/{self.run.job.run}/{naming['index']}",
            "code": built.code,
            "default": other.code,
            "parts": credit.parts(other, built, changed),
            "seconds": self._race_s * length,
            "thorough": length > 1,
            "timeout_s": self.settings.timeout_s * length,
        }
        outcome = candidates.ask_client(self.run, naming | question, self._emit)
        if outcome["status"] == "ok":
            launches = outcome["metadata"].pop("launches", None)
            if not _is_whole(outcome["metadata"].get("parts"), launches, len(built.launches)):
                return candidates.failed(candidates.NOT_MEASURED)
            self.climb.note_times(built, launches)
        return outcome

    @property
    def _race_s(self) -> float:
        return min(max(self.settings.budget_s * _RACE_SHARE, _RACE_S[0]), _RACE_S[1])

    def _conclude(self) -> None:
        progress = self.progress
        winner = progress.best if progress.undecided else None
        if choices := variants.read(self.run, progress.base).choices:
            naming = self._begin(choices, choices, self.run.job.id)
            trial = naming | self._race(naming, progress.base, progress.default, _FINAL)
            self._emit({"type": "candidate_stop", **trial})
            if is_undecided(trial):
                winner = progress.best
            elif trial["status"] == "ok" and stands(trial, is_holder=choices == self._held):
                winner = trial
        entry = {"best": winner, "graph": self.graph, **vars(self.key)}
        record_tuning(self.run.registry.audit, self.run.job, entry)
        knobs = knobs_in(winner["choices"] if winner else {})
        for kernel in knobs | knobs_in(self._held):  # for every model that has the kernel
            best = _untimed(knobs[kernel]) if kernel in knobs else None
            self.records.set_best(self._key(kernel, BUILT_IN), self.toolchain, best)
        self.records.set_best(self.key, self.toolchain, winner)
        outcome = {"best": winner, "exhausted": progress.exhausted}
        self._emit({"type": "kernel_stop", "kernel": self.graph, **outcome})

    def _key(self, subject: str, script: str) -> TuningKey:
        target, options = self.build["target"], self.build["options"]
        return TuningKey(subject, target, script, options, str(self.settings.processor))

    def _emit(self, event: Data) -> int:
        progress = self.progress
        progress.last_event = self.run.registry.jobs.emit(self.run.job, event, progress.last_event)
        return progress.last_event


def _untimed(choices: Choices) -> Data:
    """A kernel's winner with all that a client reads of one, though it was never timed alone."""
    naming = {"choices": choices, "digest": digest_of(choices)}
    return naming | {"status": "ok", "value": None, "metadata": {"default_seconds": None}}


def _is_whole(parts: object, launches: object, count: int) -> bool:
    """Whether a client's answer has the rest of what a whole model's must."""
    if not (isinstance(parts, dict) and isinstance(launches, list) and len(launches) == count):
        return False
    times = all(type(seconds) is float and 0 < seconds < math.inf for seconds in launches)
    return times and all(candidates.verdict_of(x)["status"] == "ok" for x in parts.values())
