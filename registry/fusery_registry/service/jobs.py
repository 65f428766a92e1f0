"""Jobs of any kind, and their events."""

import secrets

from fusery import targets
from fusery.errors import ArgumentError, ForbiddenError, NotFoundError, VersionError
from fusery.service import answers, calls
from fusery_registry.jobs.job import Job
from fusery_registry.jobs.workers import queue_name
from fusery_registry.service.privacy import job_report, sees_job
from fusery_registry.service.state import GroupService
from fusery_registry.stores.records import digest_of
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
        who, share = self.actor.name, self.actor.share
        job_id = digest_of(who, call.request_id or secrets.token_hex(16), call.kind, payload)
        job = Job(job_id, call.kind, queue, payload, who=who, share=share)
        self.state.backlog.make_room([job.id], share)
        self.jobs.submit(job, needed=lambda: False)
        return job_report(self.actor, self.jobs.await_end(job.id, call.wait))

    def list_jobs(self, call: calls.ListJobs) -> answers.JobList:
        if call.parent:
            children = self._visible(call.parent).children
            jobs, count = self.store.each(self.jobs.find, children[: call.limit]), len(children)
        else:
            own = [job for job in self.jobs.census() if not job.parent and self.actor.owns(job.who)]
            jobs, count = sorted(own, key=lambda job: job.created)[: call.limit], len(own)
        return {"jobs": [job_report(self.actor, job) for job in jobs if job], "count": count}

    def get_job(self, call: calls.GetJob) -> answers.JobReport:
        job = self._visible(call.job_id)
        if call.wait and not job.ended:
            job = self.jobs.await_end(job.id, call.wait)
        return job_report(self.actor, job)

    def get_events(self, call: calls.GetEvents) -> answers.EventPage:
        def look() -> answers.EventPage:
            job = self._visible(call.job_id)  # first, so that no event can follow an "ended"
            events = self.jobs.events(job, call.after)
            return {"events": events, "ended": job.ended and not events}

        return self.jobs.watch(look, lambda page: bool(page["events"] or page["ended"]), call.wait)

    def add_event(self, call: calls.AddEvent) -> answers.EventNumber:
        job = self._own(call.job_id)
        if job.kind != "tune":
            raise ArgumentError("only a tuning job takes events from a client")
        return {"number": self.jobs.emit_once(job, call.event, call.request_id)}

    def cancel_job(self, call: calls.CancelJob) -> answers.JobReport:
        self.jobs.cancel(self._own(call.job_id).id, self.actor.name)
        return job_report(self.actor, self.jobs.get(call.job_id))

    def _visible(self, job_id: str) -> Job:
        job = self.jobs.get(job_id)
        if not sees_job(self.actor, self.audit, job):
            raise NotFoundError(f"there is no job {job_id}")
        return job

    def _own(self, job_id: str) -> Job:
        job = self.jobs.get(job_id)
        if not self.actor.owns(job.who):
            raise ForbiddenError("a token that is limited to a project may change only its jobs")
        return job
