"""The routes, a module for each resource. They translate HTTP, and the desk does the work."""

from fusery_api.routes import builds, health, jobs

BLUEPRINTS = (builds.routes, jobs.routes, health.routes)
