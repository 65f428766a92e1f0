"""The routes, a module for each resource. They translate HTTP, and the desk does the work."""

from fusery_api.routes import audit, builds, health, jobs, releases, tokens

BLUEPRINTS = (
    builds.routes,
    releases.routes,
    audit.routes,
    jobs.routes,
    tokens.routes,
    health.routes,
)
