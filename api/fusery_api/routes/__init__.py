"""The routes, a module for each resource. They translate HTTP, and the desk does the work."""

from fusery_api.routes import builds, health, jobs, tokens

BLUEPRINTS = (builds.routes, jobs.routes, tokens.routes, health.routes)
