"""What a supervisor asks."""

from apiflask import APIBlueprint

from fusery.protocol import Data
from fusery_api.schemas import Health

routes = APIBlueprint("health", __name__)


@routes.get("/healthz")
@routes.output(Health)
def health() -> Data:
    """Answer if the process is up."""
    return {"status": "ok"}
