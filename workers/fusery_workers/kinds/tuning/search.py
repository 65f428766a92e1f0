"""A search of single kernels, in rounds: candidates compile as child jobs, and are then measured.

The job is suspended while its children run, so nothing of its own compiles while it times.
"""

import time

from fusery.documents import Data
from fusery.errors import TargetError
from fusery.options import Options
from fusery.tuning.settings import Settings
from fusery_registry.builds.tuning import BUILT_IN, TuningKey
from fusery_registry.jobs.entries import record_tuning
from fusery_registry.jobs.job import Job
from fusery_workers.kinds.schedules import STEPS, blaming_script
from fusery_workers.kinds.tuning import candidates
from fusery_workers.kinds.tuning.state import KernelSearch, State, is_undecided
from fusery_workers.run import Run, Suspend

_TRIAL_S, _CONFIRMATION_S = 0.08, 0.4  # how long a candidate races the default
_OVERHEAD_S = 0.3  # of each measurement, roughly


class KernelsSearch:
    def __init__(self, run: Run) -> None:
        self.run, self.settings = run, Settings.of(run.payload)
        options = Options.of(run.payload.get("options")).to_data()
        self.build = {"target": run.payload["target"], "options": options}
        self.records, self.toolchain = run.registry.tuning, run.job.queue
        self.state = State.from_data(run.job.memo) if run.job.memo else self._survey()

    def advance(self) -> Data | Suspend:
        state = self.state
        if state.round:
            self._finish_round(state.kernels[state.current], self.run.children())
        else:
            self._announce()
        if self._choose_candidates() or self._choose_finalists():
            children = [self._start(candidate) for candidate in state.round]
            return Suspend(children, state.to_data())
        summary = {
            "status": "done",
            "candidates": state.candidates,
            "exhausted": all(search.exhausted for search in state.kernels),
            "seconds": time.time() - state.started,
        }
        self._emit({"type": "search_stop", **summary})
        return summary

    def _survey(self) -> State:
        started, settings, payload = time.time(), self.settings, self.run.payload
        schedule = payload.get("schedule")
        arguments = {"graph": self.run.graph(str(payload.get("graph"))), "schedule": schedule}
        arguments["sizes"] = settings.sizes
        with blaming_script(schedule is not None):
            found = self.run.isolated(f"{STEPS}:survey", arguments | self.build)
        processors = {"worker": found["processor"], "client": settings.processor}
        places = (
            ["client"] if settings.evaluated else [settings.on] if settings.on else list(processors)
        )
        on = next((place for place in places if processors[place]), None)
        if on is None:
            raise TargetError(
                f"{self.build['target']} does not run on the {' or on the '.join(places)}",
                hint='tune from a machine that runs it, with on="client"',
            )
        return State(
            [KernelSearch(subject) for subject in found["subjects"]], started, on, processors[on]
        )

    def _announce(self) -> None:
        """Take up what earlier searches have left, and say what this one is about."""
        state, kernels = self.state, []
        for search in state.kernels:
            if not self.settings.evaluated:
                record = self.records.read(self._key(search), self.toolchain)
                dims, search.best = search.subject["sizes"][0], record["best"]
                search.earlier = [each for each in record["trials"] if each.get("dims", []) == dims]
            shown = {
                name: search.subject[name] for name in ("kernel", "label", "launches", "default")
            }
            kernels.append(shown | {"earlier": search.earlier, "best": search.best})
        where = {"target": self.build["target"], "on": state.on, "processor": state.processor}
        self._emit({"type": "search_start", "status": "running", **where, "kernels": kernels})

    def _choose_candidates(self) -> bool:
        state = self.state
        while not state.confirming and (not state.candidates or self._time_left() > 0):
            index = state.most_promising(timed=not self.settings.evaluated)
            if index is None:
                break
            search, count = state.kernels[index], self.settings.concurrency
            found = [] if search.trials else self._propose(search, search.subject["default"], [], 1)
            tried = [trial["choices"] for trial in (*search.earlier, *search.trials, *found)]
            centre = search.ranked[0]["choices"] if search.ranked else search.subject["default"]
            found += self._propose(search, centre, tried, count - len(found))
            search.exhausted = len(found) < count
            if found:
                state.current, state.round = index, found
                return True
        state.confirming = True
        return False

    def _propose(
        self, search: KernelSearch, centre: Data, tried: list[Data], count: int
    ) -> list[Data]:
        arguments = {"subject": search.subject, "centre": centre, "tried": tried, "count": count}
        return list(self.run.isolated(f"{STEPS}:propose", arguments | self.build))

    def _choose_finalists(self) -> bool:
        state = self.state
        for index, search in enumerate(state.kernels):
            if search.concluded or search.default is None:
                continue
            if self.settings.evaluated:
                self._conclude(search, search.ranked[0])
            elif search.finalists:
                state.current, state.round = index, search.finalists
                return True
            else:
                self._conclude(search, None)
        return False

    def _time_left(self) -> float:
        """For searching, with enough kept back to confirm the finalists."""
        finalists = (
            0 if self.settings.evaluated else sum(len(x.finalists) for x in self.state.kernels)
        )
        kept = finalists * (_CONFIRMATION_S + _OVERHEAD_S)
        return self.state.started + self.settings.budget_s - kept - time.time()

    def _start(self, candidate: Data) -> Job:
        state, subject = self.state, self.state.kernels[self.state.current].subject
        request = {
            "subject": subject,
            "on": state.on,
            "trace": self.settings.trace and not state.confirming,
            "timeout_s": self.settings.timeout_s,
        }
        child = self.run.child("candidate", request | candidate | self.build)
        if not state.confirming:
            candidate["index"], state.candidates = state.candidates, state.candidates + 1
            started = {"kernel": subject["kernel"], "status": "running", "job": child.id}
            self._emit({"type": "candidate_start", **candidate, **started})
        return child

    def _finish_round(self, search: KernelSearch, children: list[Job]) -> None:
        state, kernel = self.state, search.subject["kernel"]
        if state.confirming:
            retimed = [
                each | self._judge(search, each, job) for each, job in zip(state.round, children)
            ]
            undecided = any(map(is_undecided, retimed))
            self._conclude(search, search.winner(retimed) or (search.best if undecided else None))
            return
        for candidate, child in zip(state.round, children):
            for event in child.result["events"] if child.result else []:
                self._emit(event | {"index": candidate["index"], "digest": candidate["digest"]})
            trial = candidate | self._judge(search, candidate, child)
            if dims := search.subject["sizes"][0]:  # scores at other sizes do not compare
                trial["dims"] = dims
            search.trials.append(trial)
            if search.default is None and trial["status"] == "ok":
                search.default = trial | {"code": child.result["code"]}
            if not self.settings.evaluated and trial["status"] in ("ok", "failed"):
                self.records.add_trials(self._key(search), self.toolchain, [trial])
            self._emit({"type": "candidate_stop", "kernel": kernel, **trial})

    def _judge(self, search: KernelSearch, candidate: Data, child: Job) -> Data:
        state = self.state
        if child.error:
            return candidates.failed(child.error)
        shared = not (self.settings.evaluated or search.subject["recipe"]["script"])
        if shared and search.trials and search.default is None:
            # Without the default to compare with, a winner could be a loss for everyone.
            search.exhausted = True
            return {"status": "cancelled"}
        question = {
            **candidate,
            "id": f"{child.id}/{state.confirming}",
            "kernel": search.subject["kernel"],
            "code": child.result["code"],
            "default": search.default and search.default["code"],
            "seconds": _CONFIRMATION_S if state.confirming else _TRIAL_S,
            "timeout_s": self.settings.timeout_s,
        }
        main, *others = search.subject["sizes"]
        verdict = self._measure(search, main, question)
        for dims in others if state.confirming and verdict["status"] == "ok" else ():
            again = {"id": f"{question['id']}/{dims}", "seconds": _TRIAL_S}
            other = self._measure(search, dims, question | again)
            if other["status"] != "ok":
                return other
            metadata = verdict["metadata"]
            metadata["elsewhere"] = max(metadata.get("elsewhere", 0), other["score"])
        return verdict

    def _measure(self, search: KernelSearch, dims: list[int], question: Data) -> Data:
        source = search.subject["source"]
        if self.state.on == "worker":
            return candidates.measure_here(self.run, source, dims, question)
        if str(dims) not in search.samples:
            sample = self.run.isolated(f"{STEPS}:sample", {"source": source, "dims": dims})
            search.samples[str(dims)] = self.run.registry.blobs.put(sample)
        question = question | {"sample": search.samples[str(dims)]}
        return candidates.ask_client(self.run, question, self._emit)

    def _conclude(self, search: KernelSearch, winner: Data | None) -> None:
        search.best, search.concluded = winner, True
        if not self.settings.evaluated:
            key = self._key(search)
            record_tuning(self.run.registry.audit, self.run.job, {"best": winner, **vars(key)})
            self.records.set_best(key, self.toolchain, winner)
        outcome = {"best": winner, "exhausted": search.exhausted}
        self._emit({"type": "kernel_stop", "kernel": search.subject["kernel"], **outcome})

    def _key(self, search: KernelSearch) -> TuningKey:
        script = search.subject["recipe"]["script_digest"] or BUILT_IN
        target, options = self.build["target"], self.build["options"]
        return TuningKey(search.subject["kernel"], target, script, options, self.state.processor)

    def _emit(self, event: Data) -> int:
        """Add to the job's event stream, whose end is remembered so as not to search for it."""
        state = self.state
        state.last_event = self.run.registry.jobs.emit(self.run.job, event, state.last_event)
        return state.last_event
