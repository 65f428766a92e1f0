"""The Flask application."""

from importlib import metadata

from apiflask import APIFlask

from fusery_api import problems
from fusery_api.routes import BLUEPRINTS
from fusery_api.schemas import Problem
from fusery_registry.desk import Desk

MAX_BODY_BYTES = 256 * 2**20


def create_app(desk: Desk) -> APIFlask:
    # APIFlask's own pages load scripts from other sites.
    app = APIFlask(__name__, title="Fusery", version=metadata.version("fusery"), docs_path=None)
    app.config.update(
        MAX_CONTENT_LENGTH=MAX_BODY_BYTES,
        OPENAPI_VERSION="3.1.0",
        HTTP_ERROR_SCHEMA=Problem.model_json_schema(),
        VALIDATION_ERROR_SCHEMA=Problem.model_json_schema(),
    )
    app.extensions["fusery.desk"] = desk
    problems.install(app)
    for blueprint in BLUEPRINTS:
        app.register_blueprint(blueprint)
    return app
