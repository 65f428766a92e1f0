"""The pages. Each gathers its facts, and a template of the same name shows them."""

import re
from contextlib import suppress

from apiflask import APIBlueprint
from flask import redirect, render_template, request, url_for
from werkzeug import Response

from fusery.documents import Data
from fusery.errors import ArgumentError, FuseryError, NotFoundError, WaitError
from fusery.formats.names import Reference, model_of
from fusery.service import calls
from fusery_api.auth import needs
from fusery_api.context import service
from fusery_api.pages import filters, tuning
from fusery_api.pages.artifacts import Shown, launches
from fusery_api.pages.stages import Stages

routes = APIBlueprint(
    "pages",
    __name__,
    enable_openapi=False,
    template_folder="templates",
    static_folder="static",
    static_url_path="/static",
)
for _filter in filters.ALL:
    routes.add_app_template_filter(_filter)

_POLICY = "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
_ROWS = 25
_MOST_JOBS = 200
_DIGEST = re.compile("[0-9a-f]{64}")


@routes.after_app_request
def confine(response: Response) -> Response:
    """Even if a name did become markup, a browser would run none of it and fetch nothing."""
    response.headers["X-Content-Type-Options"] = "nosniff"
    if response.mimetype == "text/html":
        response.headers.update({"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"})
    return response


@routes.get("/")
@needs("read")
def search() -> str | Response:
    query, before = request.args.get("q", "").strip(), _before()
    if _DIGEST.fullmatch(query) and service().registry.builds.has_build(query):
        return redirect(url_for(".build", build_id=query))
    found = service().ask(calls.Search(query, request.args.get("after", ""), before, _ROWS))
    if not (request.args.keys() - {"q"} or query or found["tags"] or found["builds"]):
        return start()
    return render_template("search.html", query=query, found=found)


@routes.get("/start")
@needs("read")
def start() -> str:
    return render_template("start.html", url=request.url_root.rstrip("/"))


@routes.get("/builds/<build_id>")
@needs("read")
def build(build_id: str) -> str:
    try:
        shown, ask = Shown(service(), build_id, request.args.get("artifact")), service().ask
    except NotFoundError as error:
        return _collected("build", build_id, error)
    manifests = [name for item in shown.artifacts if (name := item.get("manifest"))]
    return render_template(
        "build.html",
        shown=shown,
        launches=launches(shown.manifest) if shown.manifest else [],
        revocations=ask(calls.FindRevocations(manifests))["revocations"],
        history=ask(calls.GetHistory(build=build_id, limit=_ROWS)),
        cause=ask(calls.GetMiss(build_id))["artifacts"][shown.index]["cause"],
    )


@routes.get("/builds/<build_id>/stages")
@needs("read")
def stages(build_id: str) -> str | tuple[str, int]:
    try:
        shown = Shown(service(), build_id, request.args.get("artifact"))
    except NotFoundError as error:
        return _collected("build", build_id, error)
    try:
        found = Stages.of(build_id, shown.key)
        explanation, diff = found.explanation, "diff" in request.args
        last = explanation.kernels[-1].hash if explanation.kernels else None  # known at once
        kernel = request.args.get("kernel") or last
        stage = request.args.get("stage", "fuse")
        text = (explanation.diff if diff else explanation.text)(stage, kernel)
    except WaitError:
        return render_template("stages.html", shown=shown), 202
    except FuseryError as error:  # the build is there all the same
        status = error.status if isinstance(error, ArgumentError) else 200
        return render_template("stages.html", shown=shown, error=error.to_problem()), status
    chosen = {"kernel": kernel, "stage": stage, "diff": diff}
    return render_template("stages.html", shown=shown, found=found, text=text, **chosen)


@routes.get("/tags/<path:name>")
@needs("read")
def tag(name: str) -> str:
    before, answer = _before(), None
    moves = service().ask(calls.GetHistory(tag=name, before=before, limit=_ROWS))
    if not moves["entries"] and not before:
        raise NotFoundError(f"there is no tag {name}")
    now = next((move for move in moves["entries"][:1] if move["tag"] == name and not before), None)
    if now and now["release"]:
        with suppress(NotFoundError):  # the history helps most when the release is lost
            answer = service().ask(calls.GetRelease(f"{model_of(name)}@{now['release']}"))
    return render_template("tag.html", name=name, moves=moves, now=now, answer=answer)


@routes.get("/releases/<path:reference>")
@needs("read")
def release(reference: str) -> str:
    try:
        answer = service().ask(calls.GetRelease(reference))
    except NotFoundError as error:
        return _collected("release", Reference.of(reference).digest, error)
    status = answer["status"]["statement"]
    found = service().ask(calls.Search(f"{answer['release']['name']}@{status['release']}"))
    return render_template(
        "release.html",
        release=answer["release"],
        status=status,
        signers=list(answer["signature"]["signatures"]),
        tags=found["tags"],
        history=service().ask(calls.GetHistory(release=status["release"], limit=_ROWS)),
    )


@routes.get("/diff")
@needs("read")
def diff() -> str:
    sides = [request.args.get(name, "").strip() for name in ("first", "second")]
    if not all(sides):
        return render_template("diff.html", sides=sides)
    try:
        found = service().ask(calls.GetDiff(*sides))
    except NotFoundError as error:  # such as a release in a tag's history, collected since
        return render_template("diff.html", sides=sides, error=error.to_problem())
    return render_template("diff.html", sides=sides, found=found)


@routes.get("/jobs")
@needs("read")
def jobs() -> str:
    active = service().ask(calls.ListJobs(limit=_MOST_JOBS))
    return render_template(
        "jobs.html",
        count=active["count"],
        jobs=active["jobs"],
        workers=service().registry.workers.present(),
        tunings=_latest("tune"),
        failures=_latest("failure"),
        cancellations=_latest("cancel"),
    )


@routes.get("/jobs/<job_id>")
@needs("read")
def job(job_id: str) -> str:
    try:
        jobs, found = service().registry.jobs, service().ask(calls.GetJob(job_id))
    except NotFoundError as error:
        return _collected("job", job_id, error)
    is_tuning = found["kind"] == "tune"
    events = jobs.events(jobs.get(job_id), limit=tuning.MOST_EVENTS) if is_tuning else []
    children = service().ask(calls.ListJobs(job_id))["jobs"]
    searches = tuning.searches([record["event"] for record in events])
    return render_template("job.html", job=found, children=children, searches=searches)


@routes.post("/jobs/<job_id>/cancel")
@needs("build")
def cancel(job_id: str) -> Response:
    service().ask(calls.CancelJob(job_id))
    return redirect(url_for(".job", job_id=job_id), 303)


def _collected(kind: str, name: str | None, error: NotFoundError) -> str:
    """What the log still says of a build, release or job that is gone. Else it never was."""
    if name and _DIGEST.fullmatch(name):
        subject: Data = {kind: name}
        history = service().ask(calls.GetHistory(**subject, limit=_ROWS))
        if history["entries"]:
            return render_template("collected.html", kind=kind, name=name, history=history)
    raise error


def _before() -> int | None:
    """The audit entry at which a page of older ones ends."""
    text = request.args.get("before", "")
    return int(text) if re.fullmatch("[1-9][0-9]{0,10}", text) else None


def _latest(action: str) -> list[Data]:
    return service().ask(calls.GetHistory(action=action, limit=10))["entries"]
