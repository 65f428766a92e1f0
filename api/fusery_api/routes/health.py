"""What a supervisor, a load balancer and a monitor ask."""

from contextlib import suppress

from apiflask import APIBlueprint
from flask import Response
from prometheus_client import CONTENT_TYPE_LATEST

from fusery.documents import Data
from fusery.errors import UnavailableError
from fusery_api.context import desk, metrics
from fusery_api.schemas import Health, Readiness

routes = APIBlueprint("health", __name__)


@routes.get("/healthz")
@routes.output(Health)
def get_health() -> Data:
    """Answer if the process is up."""
    return {"status": "ok"}


@routes.get("/readyz")
@routes.output(Readiness)
def get_readiness() -> Data:
    """Answer 200 if the store does, which is all that serving a hit or a release takes."""
    try:
        adverts = desk().registry.roster.lately()
    except UnavailableError:
        # Anyone may ask, so the store's address stays out of the answer.
        raise UnavailableError("the store does not answer", hint="see the service's log") from None
    ready = sum(advert.alive and advert.state == "ready" for advert in adverts)
    return {"status": "ok", "broker": _broker_answers(), "workers": ready}


@routes.get("/metrics")
def get_metrics() -> Response:
    """Report to Prometheus."""
    return Response(metrics().text(), content_type=CONTENT_TYPE_LATEST)


def _broker_answers() -> bool:
    with suppress(UnavailableError):
        return desk().jobs.broker.depth("probe") >= 0
    return False
