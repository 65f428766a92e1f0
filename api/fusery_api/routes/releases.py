"""Releases, their tags and weights, revocations, and the keys that sign them."""

from functools import partial

from apiflask import APIBlueprint
from flask import Response, request

from fusery.documents import Data
from fusery_api import release_schemas as schemas
from fusery_api.context import desk, release_desk
from fusery_registry.settings import number
from fusery_registry.stores.base import CHUNK

routes = APIBlueprint("releases", __name__, url_prefix="/v1")

BYTES = "application/octet-stream"


@routes.get("/releases/<path:reference>")
@routes.input(schemas.ResolveQuery, location="query")
@routes.output(schemas.ReleaseReport)
def get_release(reference: str, query_data: schemas.ResolveQuery) -> Data:
    """Find the release that a tag or a digest means, now or at an earlier time."""
    return release_desk().resolve(reference, dict(query_data))


@routes.get("/tags")
@routes.input(schemas.TagsQuery, location="query")
@routes.output(schemas.TagPage)
def list_tags(query_data: schemas.TagsQuery) -> Data:
    """List the tags, each as its latest move."""
    return release_desk().tags(query_data.prefix, query_data.after, query_data.limit)


@routes.put("/tags/<path:tag>")
@routes.input(schemas.MoveRequest)
@routes.output(schemas.ReleaseReport)
@routes.doc(responses=[400, 404, 409, 410])
def move_tag(tag: str, json_data: schemas.MoveRequest) -> Data:
    """Point a tag at a release."""
    return release_desk().move_tag(tag, dict(json_data))


@routes.delete("/tags/<path:tag>")
@routes.input(schemas.Conditions, location="query")
@routes.output(schemas.Entry)
@routes.doc(responses=[404, 409])
def delete_tag(tag: str, query_data: schemas.Conditions) -> Data:
    """Delete a tag. The audit log keeps its history."""
    return release_desk().delete_tag(tag, dict(query_data))


@routes.post("/rollbacks")
@routes.input(schemas.RollbackRequest)
@routes.output(schemas.ReleaseReport)
@routes.doc(responses=[400, 404, 409, 410])
def roll_back(json_data: schemas.RollbackRequest) -> Data:
    """Return a tag to the release that it had before."""
    return release_desk().roll_back(dict(json_data))


@routes.put("/weights/<project>/<digest>")
@routes.output({}, status_code=204)
@routes.doc(responses=[400, 404, 413])
def put_weights(project: str, digest: str) -> str:
    """Upload a safetensors file as the body. `_` stands for no project."""
    request.max_content_length = int(number("FUSERY_MAX_WEIGHTS_MB", 65_536) * 2**20)
    chunks = iter(partial(request.stream.read, CHUNK), b"")
    release_desk().put_weights(project, digest, chunks, request.content_length or 0)
    return ""


@routes.get("/weights/<project>/<digest>")
@routes.input(schemas.DownloadQuery, location="query")
@routes.doc(responses=[307, 404])
def get_weights(project: str, digest: str, query_data: schemas.DownloadQuery) -> Response:
    """Download a release's weights."""
    if query_data.direct and (link := release_desk().link(digest, project)):
        return Response(status=307, headers={"Location": link})
    return Response(release_desk().download(digest, query_data.start, project), mimetype=BYTES)


@routes.post("/revocations")
@routes.input(schemas.RevokeRequest)
@routes.output(schemas.Entry)
@routes.doc(responses=[400, 404])
def revoke(json_data: schemas.RevokeRequest) -> Data:
    """Revoke a build, or undo that."""
    return release_desk().revoke(dict(json_data))


@routes.post("/revocations/search")
@routes.input(schemas.RevocationSearch)
@routes.output(schemas.Revocations)
@routes.doc(responses=[400])
def find_revocations(json_data: schemas.RevocationSearch) -> Data:
    """Find out whether any of some manifests is revoked."""
    return release_desk().revocations(json_data.manifests)


@routes.get("/keys")
@routes.output(schemas.KeysReport)
def get_keys() -> Data:
    """List the public keys that the service signs with, and their changes."""
    return release_desk().keys()


@routes.post("/keys")
@routes.input(schemas.KeysRequest)
@routes.output(schemas.KeysReport)
@routes.doc(responses=[400])
def change_keys(json_data: schemas.KeysRequest) -> Data:
    """Add a new signing key, or retire an old one."""
    report = release_desk().change_keys(dict(json_data))
    desk().forget_hits()
    return report
