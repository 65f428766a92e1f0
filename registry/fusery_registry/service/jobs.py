"""Jobs of any kind, and their events."""

import secrets

from fusery import targets
from fusery.errors import ArgumentError, ForbiddenError, VersionError
from fusery.service import answers, calls
from fusery_registry.jobs.table import Job
from fusery_registry.jobs.workers import queue_name
from fusery_registry.service.state import GroupService
from fusery_registry.upkeep.reaper import unserved


class JobService(GroupService):
    def submit_job(self, call: calls.SubmitJob) -> answers.JobReport:
        backend = targets.backend(call.target)
        worker = self.state.workers([backend]).get(backend)
        if worker is None:
            raise unserved(backend)
        if call.kind not in worker.kinds:
            raise VersionError(
                f"this service's workers run no job of kind {call.kind!r:.40}",
                hint="check the spelling, or upgrade the service",
            )
        payload = {**call.payload, "target": call.target}
        payload.pop("graph", None)
        if call.graph is not None:
            upload = self.state.upload(call.graph)
            self.builds.put_graph(upload.graph)
            payload["graph"] = upload.hash
        queue = queue_name(backend, worker.toolchains[backend])
        job = Job(secrets.token_hex(32), call.kind, queue, payload, who=self.actor.name)
        self.state.backlog.make_room([job.id])
        self.jobs.submit(job)
        return self.get_job(calls.GetJob(job.id, call.wait))

    def get_job(self, call: calls.GetJob) -> answers.JobReport:
        return self.jobs.await_end(call.job_id, call.wait).report()

    def get_events(self, call: calls.GetEvents) -> answers.EventPage:
        def look() -> answers.EventPage:
            job = self.jobs.get(call.job_id)  # first, so that no event can follow an "ended"
            events = self.jobs.events(job, call.after)
            return {"events": events, "ended": job.ended and not events}

        return self.jobs.watch(look, lambda page: bool(page["events"] or page["ended"]), call.wait)

    def add_event(self, call: calls.AddEvent) -> answers.EventNumber:
        job = self._own(call.job_id)
        if job.kind != "tune":
            raise ArgumentError("only a tuning job takes events from a client")
        return {"number": self.jobs.emit(job, call.event, self.jobs.last_event(job))}

    def cancel_job(self, call: calls.CancelJob) -> answers.JobReport:
        self.jobs.cancel(self._own(call.job_id).id)
        return self.jobs.get(call.job_id).report()

    def _own(self, job_id: str) -> Job:
        job = self.jobs.get(job_id)
        if not self.actor.owns(job.who):
            raise ForbiddenError("a token that is limited to a project may change only its jobs")
        return job
