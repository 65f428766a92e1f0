"""What a route may use."""

from typing import cast

from flask import current_app

from fusery_registry.actor import Actor
from fusery_registry.desk import Desk


def desk() -> Desk:
    return cast(Desk, current_app.extensions["fusery.desk"])


def actor() -> Actor:
    return Actor()
