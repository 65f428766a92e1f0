"""Signing in, which keeps a token in a cookie that scripts and other sites cannot use."""

import re

from apiflask import APIBlueprint
from flask import redirect, render_template, request
from werkzeug import Response

from fusery.errors import FuseryError, UnauthorizedError
from fusery_api.auth import COOKIE, PUBLIC, needs
from fusery_api.context import auth

routes = APIBlueprint("session", __name__, enable_openapi=False)

_LARGEST_FORM = 8192


@routes.post("/sign-in")
@needs(PUBLIC)
def sign_in() -> Response | tuple[str, int]:
    request.max_content_length = _LARGEST_FORM
    secret, wanted = request.form.get("token", "").strip(), request.form.get("next", "")
    wanted = wanted if re.fullmatch(r"/(?![/\\])[!-~]*", wanted) else "/"  # never another site
    if auth().identify(secret) is None:
        return render_template("sign_in.html", next=wanted, refused=True), 401
    response = redirect(wanted, 303)
    secure = (request.origin or request.url).startswith("https:")  # a proxy may end the TLS
    response.set_cookie(COOKIE, secret, httponly=True, samesite="Lax", secure=secure)
    return response


@routes.post("/sign-out")
@needs(PUBLIC)
def sign_out() -> Response:
    response = redirect("/", 303)
    response.delete_cookie(COOKIE)
    return response


def failure_page(error: FuseryError) -> str:
    if isinstance(error, UnauthorizedError):
        return render_template("sign_in.html", next=request.full_path.removesuffix("?"))
    return render_template("failure.html", error=error.to_problem())
