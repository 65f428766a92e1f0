"""What a route may use."""

from typing import cast

from flask import current_app, g

from fusery_api.gate import Gate
from fusery_api.metrics import Metrics
from fusery_registry.access.actor import Actor
from fusery_registry.access.tokens import TokenDesk
from fusery_registry.service.builds import Desk
from fusery_registry.service.releases import ReleaseDesk


def desk() -> Desk:
    return cast(Desk, current_app.extensions["fusery.desk"])


def gate() -> Gate:
    return cast(Gate, current_app.extensions["fusery.gate"])


def metrics() -> Metrics:
    return cast(Metrics, current_app.extensions["fusery.metrics"])


def token_desk() -> TokenDesk:
    return TokenDesk(desk().registry.store, desk().registry.audit, actor())


def actor() -> Actor:
    return cast(Actor, g.token.actor)


def release_desk() -> ReleaseDesk:
    return ReleaseDesk(desk().registry, actor())
