"""Builds, and the blobs that they are made of."""

from apiflask import APIBlueprint
from flask import Response

from fusery.documents import Data
from fusery_api import replay
from fusery_api.context import actor, desk, metrics, release_desk
from fusery_api.release_schemas import DownloadQuery
from fusery_api.schemas import BuildReport, BuildRequest, Wait

routes = APIBlueprint("builds", __name__, url_prefix="/v1")


@routes.post("/builds")
@routes.input(BuildRequest)
@routes.input(Wait, location="query")
@routes.output(BuildReport)
@routes.doc(responses=[202, 400, 404])
def submit_build(json_data: BuildRequest, query_data: Wait) -> tuple[Data, int]:
    """Build a graph for some targets.

    202 means that work is under way. A compile that fails is reported in its artifact's `error`.
    """
    report = desk().submit_build(dict(json_data, who=actor().name), query_data.wait)
    hit = report["cached"] and report["state"] == "done"
    metrics().count_build(hit)
    if hit and json_data.schedule is None:  # what "tuned" means can change at any moment
        replay.allow()
    return report, 202 if report["state"] == "running" else 200


@routes.get("/builds/<build_id>")
@routes.input(Wait, location="query")
@routes.output(BuildReport)
def get_build(build_id: str, query_data: Wait) -> Data:
    """Report on a build."""
    return desk().build(build_id, query_data.wait)


@routes.get("/blobs/<digest>")
@routes.input(DownloadQuery, location="query")
@routes.doc(responses=[307, 404])
def get_blob(digest: str, query_data: DownloadQuery) -> Response:
    """Download a manifest or a blob that it names, by SHA-256 digest."""
    if query_data.direct and (link := release_desk().link(digest)):
        return Response(status=307, headers={"Location": link})
    return Response(desk().blob(digest, query_data.start), mimetype="application/octet-stream")
