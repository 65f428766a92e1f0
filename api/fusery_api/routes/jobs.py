"""Jobs of any kind, and their events."""

from apiflask import APIBlueprint

from fusery.documents import Data
from fusery.errors import ForbiddenError
from fusery.service.protocol import ENDED
from fusery_api.context import actor, desk
from fusery_api.schemas import (
    EventNumber,
    EventPage,
    EventsQuery,
    JobReport,
    JobRequest,
    NewEvent,
    Wait,
)

routes = APIBlueprint("jobs", __name__, url_prefix="/v1/jobs")


@routes.post("")
@routes.input(JobRequest)
@routes.input(Wait, location="query")
@routes.output(JobReport)
@routes.doc(responses=[202, 400])
def submit_job(json_data: JobRequest, query_data: Wait) -> tuple[Data, int]:
    """Run a job of a named kind on a worker that serves the target."""
    report = desk().submit_job(dict(json_data, who=actor().name), query_data.wait)
    return report, 200 if report["state"] in ENDED else 202


@routes.get("/<job_id>")
@routes.input(Wait, location="query")
@routes.output(JobReport)
def get_job(job_id: str, query_data: Wait) -> Data:
    """Report on a job."""
    return desk().job(job_id, query_data.wait)


@routes.get("/<job_id>/events")
@routes.input(EventsQuery, location="query")
@routes.output(EventPage)
def get_events(job_id: str, query_data: EventsQuery) -> Data:
    """Read a job's events, in order."""
    return desk().job_events(job_id, query_data.after, query_data.wait)


@routes.post("/<job_id>/events")
@routes.input(NewEvent)
@routes.output(EventNumber)
def add_event(job_id: str, json_data: NewEvent) -> Data:
    """Add to a tuning job's events, as a client does that measures its candidates."""
    check_owner(job_id)
    return desk().add_event(job_id, json_data.event)


@routes.post("/<job_id>/cancel")
@routes.output(JobReport)
def cancel_job(job_id: str) -> Data:
    """Cancel a job and those that it waits for."""
    check_owner(job_id)
    return desk().cancel_job(job_id)


def check_owner(job_id: str) -> None:
    if not actor().owns(desk().jobs.get(job_id).who):
        raise ForbiddenError("a token that is limited to a project may change only its jobs")
