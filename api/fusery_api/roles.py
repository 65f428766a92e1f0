"""The least role that each route needs. One that is not listed is for admins alone."""

PUBLIC = "public"

_ENDPOINTS = {
    PUBLIC: (
        "health.get_health",
        "health.get_readiness",
        "openapi.spec",
        "pages.static",
        "session.sign_in",
        "session.sign_out",
    ),
    "read": (
        "audit.get_diff",
        "audit.get_history",
        "audit.get_miss",
        "builds.get_blob",
        "builds.get_build",
        "health.get_metrics",
        "jobs.get_events",
        "jobs.get_job",
        "pages.build",
        "pages.job",
        "pages.jobs",
        "pages.release",
        "pages.search",
        "pages.stages",
        "pages.tag",
        "releases.find_revocations",
        "releases.get_keys",
        "releases.get_release",
        "releases.get_weights",
        "releases.list_tags",
    ),
    "build": (
        "builds.submit_build",
        "jobs.add_event",
        "jobs.cancel_job",
        "jobs.submit_job",
        "pages.cancel",
    ),
    "release": (
        "releases.delete_tag",
        "releases.move_tag",
        "releases.put_weights",
        "releases.roll_back",
    ),
}
_NEEDED = {endpoint: role for role, endpoints in _ENDPOINTS.items() for endpoint in endpoints}


def needed(endpoint: str) -> str:
    return _NEEDED.get(endpoint, "admin")
