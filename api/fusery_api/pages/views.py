"""The pages. Each gathers its facts from the desks, and a template of the same name shows them."""

import re
from contextlib import suppress

from apiflask import APIBlueprint
from flask import redirect, render_template, request, url_for
from werkzeug import Response

from fusery.documents import Data
from fusery.errors import NotFoundError, WaitError
from fusery_api.context import actor, desk, release_desk
from fusery_api.pages import filters, finding, tuning
from fusery_api.pages.artifacts import Shown, launches
from fusery_api.routes.jobs import check_owner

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


@routes.after_app_request
def confine(response: Response) -> Response:
    """Even if a name did become markup, a browser would run none of it and fetch nothing."""
    response.headers["X-Content-Type-Options"] = "nosniff"
    if response.mimetype == "text/html":
        response.headers.update({"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"})
    return response


@routes.get("/")
def search() -> str | Response:
    query, before = request.args.get("q", "").strip(), _before()
    if re.fullmatch("[0-9a-f]{64}", query):
        with suppress(NotFoundError):
            desk().builds.build(query)
            return redirect(url_for(".build", build_id=query))
    found = finding.find(release_desk(), query, before, request.args.get("after", ""), _ROWS)
    return render_template("search.html", query=query, found=found)


@routes.get("/builds/<build_id>")
def build(build_id: str) -> str:
    shown, releases = Shown(desk(), build_id, request.args.get("artifact")), release_desk()
    manifests = [item["manifest"] for item in shown.artifacts if "manifest" in item]
    return render_template(
        "build.html",
        shown=shown,
        launches=launches(shown.manifest) if shown.manifest else [],
        revocations=releases.revocations(manifests)["revocations"],
        history=releases.history({"build": build_id, "limit": _ROWS})["entries"],
        cause=releases.why(build_id)["artifacts"][shown.index]["cause"],
    )


@routes.get("/builds/<build_id>/stages")
def stages(build_id: str) -> str | tuple[str, int]:
    shown, kernel = (
        Shown(desk(), build_id, request.args.get("artifact")),
        request.args.get("kernel"),
    )
    try:
        explanation = shown.explanation(actor().name)
        if not kernel and explanation.kernels:
            kernel = explanation.kernels[-1].hash
        stage, diff = request.args.get("stage", explanation.stages[0]), "diff" in request.args
        text = (explanation.diff if diff else explanation.text)(stage, kernel)
    except WaitError:
        return render_template("stages.html", shown=shown), 202
    chosen = {"kernel": kernel, "stage": stage, "diff": diff}
    return render_template("stages.html", shown=shown, explanation=explanation, text=text, **chosen)


@routes.get("/tags/<path:name>")
def tag(name: str) -> str:
    before = _before()
    moves = release_desk().history({"tag": name, "before": before, "limit": _ROWS})
    if not moves["entries"] and not before:
        raise NotFoundError(f"there is no tag {name}")
    return render_template("tag.html", name=name, moves=moves, newest=not before)


@routes.get("/releases/<path:reference>")
def release(reference: str) -> str:
    releases = release_desk()
    answer = releases.resolve(reference)
    status = answer["status"]["statement"]
    history = releases.history({"release": status["release"], "limit": _ROWS})["entries"]
    return render_template(
        "release.html",
        release=answer["release"],
        status=status,
        signers=list(answer["signature"]["signatures"]),
        history=history,
    )


@routes.get("/jobs")
def jobs() -> str:
    registry = desk().registry
    active = [job for job in registry.jobs.active() if not job.parent and actor().owns(job.who)]
    return render_template(
        "jobs.html",
        count=len(active),
        jobs=sorted(active, key=lambda job: job.created)[:_MOST_JOBS],
        workers=[advert for advert in registry.roster.lately() if advert.alive],
        tunings=_latest("tune"),
        failures=_latest("failure"),
    )


@routes.get("/jobs/<job_id>")
def job(job_id: str) -> str:
    found = desk().jobs.get(job_id)
    events = desk().jobs.events(found, limit=tuning.MOST_EVENTS) if found.kind == "tune" else []
    children = filter(None, map(desk().jobs.find, found.children))
    searches = tuning.searches([record["event"] for record in events])
    return render_template("job.html", job=found, children=list(children), searches=searches)


@routes.post("/jobs/<job_id>/cancel")
def cancel(job_id: str) -> Response:
    check_owner(job_id)
    desk().cancel_job(job_id)
    return redirect(url_for(".job", job_id=job_id), 303)


def _before() -> int | None:
    """The audit entry at which a page of older ones ends."""
    text = request.args.get("before", "")
    return int(text) if re.fullmatch("[1-9][0-9]{0,10}", text) else None


def _latest(action: str) -> list[Data]:
    return list(release_desk().history({"action": action, "limit": 10})["entries"])
