"""The Flask application."""

from importlib import metadata

from apiflask import APIFlask

from fusery_api import openapi, problems
from fusery_api.bodies import Json, JsonRequest
from fusery_api.gate import Gate
from fusery_api.metrics import Metrics
from fusery_api.pages import session, views
from fusery_api.replay import Replay
from fusery_api.routes import BLUEPRINTS
from fusery_registry.access.tokens import Tokens
from fusery_registry.service.builds import Desk


def create_app(desk: Desk, exposed: bool = False) -> APIFlask:
    """A service that is `exposed` beyond loopback admits nobody without a token."""
    version = metadata.version("fusery")
    app = APIFlask(
        __name__,
        title="Fusery",
        version=version,
        docs_path=None,  # APIFlask's own pages load scripts from other sites
        static_folder=None,  # type: ignore[arg-type]  # as Flask documents it
    )
    app.json, app.request_class = Json(app, desk.limits), JsonRequest
    app.config["MAX_CONTENT_LENGTH"] = desk.limits.body_mb * 2**20
    gate = Gate(Tokens(desk.registry.store), desk.limits, exposed)
    app.extensions["fusery.desk"], app.extensions["fusery.gate"] = desk, gate
    metrics = Metrics(app, desk.registry)  # first, to count refusals too
    app.extensions["fusery.metrics"] = metrics
    Replay(app, desk, gate, metrics)
    app.before_request(gate.admit)
    problems.install(app)
    openapi.install(app)
    for blueprint in (*BLUEPRINTS, views.routes, session.routes):
        app.register_blueprint(blueprint)
    return app
