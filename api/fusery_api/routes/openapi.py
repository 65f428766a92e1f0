"""What /openapi.json says beyond the routes' own schemas: tokens, roles and problems."""

import re
from functools import partial
from typing import Any

from apiflask import APIFlask

from fusery.service.answers import ProblemData
from fusery_api import problems
from fusery_api.auth import PUBLIC, role_of
from fusery_api.routes.schemas import answer_model

_PROBLEM = {
    "description": "A problem document",
    "content": {problems.CONTENT_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}


def install(app: APIFlask) -> None:
    app.config["OPENAPI_VERSION"] = "3.1.0"
    app.spec_processor(partial(_complete, app))


def _complete(app: APIFlask, document: Any) -> Any:
    components = document.setdefault("components", {})
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schemas = components.setdefault("schemas", {})
    for unused in ("HTTPError", "ValidationError"):
        schemas.pop(unused, None)
    schemas["Problem"] = answer_model(ProblemData).model_json_schema()
    for rule in app.url_map.iter_rules():
        operations = document["paths"].get(re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule), {})
        for method in {method.lower() for method in rule.methods or ()} & operations.keys():
            _describe(operations[method], role_of(app, rule.endpoint))
    return document


def _describe(operation: dict[str, Any], role: str) -> None:
    responses = operation["responses"]
    responses |= {status: _PROBLEM for status in responses if str(status) >= "400"}
    responses["default"] = _PROBLEM
    if role != PUBLIC:
        operation["security"] = [{"token": [role]}]
