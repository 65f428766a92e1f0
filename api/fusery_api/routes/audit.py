"""Questions about the past, and the upkeep of the store."""

from apiflask import APIBlueprint

from fusery.documents import Data
from fusery_api import release_schemas as schemas
from fusery_api.context import desk, release_desk

routes = APIBlueprint("audit", __name__, url_prefix="/v1")


@routes.get("/audit")
@routes.input(schemas.HistoryQuery, location="query")
@routes.output(schemas.HistoryPage)
def get_history(query_data: schemas.HistoryQuery) -> Data:
    """Read the entries of the audit log that meet every filter, newest first."""
    return release_desk().history(dict(query_data))


@routes.get("/diff")
@routes.input(schemas.DiffQuery, location="query")
@routes.output(schemas.DiffReport)
@routes.doc(responses=[404])
def get_diff(query_data: schemas.DiffQuery) -> Data:
    """Say what differs between two builds or releases."""
    return release_desk().diff(query_data.first, query_data.second)


@routes.get("/builds/<build_id>/miss")
@routes.output(schemas.MissReport)
def get_miss(build_id: str) -> Data:
    """Say why a build had to be compiled."""
    return release_desk().why(build_id)


@routes.post("/verify")
@routes.input(schemas.VerifyRequest)
@routes.output(schemas.VerifyReport)
@routes.doc(responses=[400])
def verify(json_data: schemas.VerifyRequest) -> Data:
    """Check a part of the store. Repeat with `after` until `next` is null."""
    report = release_desk().verify(dict(json_data))
    if report["repaired"]:
        desk().forget_hits()
    return report


@routes.post("/gc")
@routes.input(schemas.CollectRequest)
@routes.output(schemas.CollectReport)
@routes.doc(responses=[400])
def collect(json_data: schemas.CollectRequest) -> Data:
    """Delete what no tag, rollback history or running job reaches."""
    report = release_desk().collect(dict(json_data))
    desk().forget_hits()
    return report
