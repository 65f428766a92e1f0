"""What a supervisor, a load balancer and a monitor ask."""

from contextlib import suppress
from typing import Literal

from apiflask import APIBlueprint
from flask import Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from fusery.documents import Data
from fusery.errors import UnavailableError
from fusery_api.auth import PUBLIC, needs
from fusery_api.context import metrics, shared
from fusery_registry.jobs.broker import PROBE

routes = APIBlueprint("health", __name__)


class Health(BaseModel):
    status: Literal["ok"]


class Readiness(Health):
    broker: bool = Field(description="Whether it answers. Without it, new jobs wait.")
    workers: int = Field(description="How many are ready. Without any, only hits are served.")


@routes.get("/healthz")
@needs(PUBLIC)
@routes.output(Health)
def get_health() -> Data:
    """Answer if the process is up."""
    return {"status": "ok"}


@routes.get("/readyz")
@needs(PUBLIC)
@routes.output(Readiness)
def get_readiness() -> Data:
    """Answer 200 if the store does, which is all that serving a hit or a release takes."""
    try:
        records = shared().registry.workers.lately()
    except UnavailableError:
        # Anyone may ask, so the store's address stays out of the answer.
        raise UnavailableError("the store does not answer", hint="see the service's log") from None
    ready = sum(record.ready for record in records)
    return {"status": "ok", "broker": _broker_answers(), "workers": ready}


@routes.get("/metrics")
@needs("read")
def get_metrics() -> Response:
    """Report to Prometheus."""
    return Response(metrics().text(), content_type=CONTENT_TYPE_LATEST)


def _broker_answers() -> bool:
    with suppress(UnavailableError):
        return shared().registry.jobs.broker.depth(PROBE) >= 0
    return False
