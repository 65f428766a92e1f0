"""`fusery token`, and what a client meets at a service that has tokens and limits."""

import json

import pytest

import fusery as fy
from fusery.cli import main
from fusery.errors import (
    ArgumentError,
    ForbiddenError,
    LimitError,
    TooLargeError,
    UnauthorizedError,
)
from fusery.graph import Graph, Spec, ops
from fusery.graph.primitives import Input
from fusery.service import calls
from tests.networks import affine
from tests.servers import Fusery


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    limits = {"FUSERY_MAX_BODY_MB": "1", "FUSERY_MAX_RATE": "3", "FUSERY_MAX_RANK": "4"}
    with Fusery("api", tmp_path_factory.mktemp("api"), settings=limits) as running:
        yield running


@pytest.fixture
def token(capsys):
    def run(line):
        status, (out, errors) = main(["token", *line.split()]), capsys.readouterr()
        return errors if status else out.strip()

    return run


def test_tokens_are_made_in_the_store_and_then_through_the_service(api, token):
    assert token(f"list --data {api.data}") == "there are no tokens"
    admin = token(f"create alice --role admin --data {api.data}")
    remote = f"--url {api.url} --token {admin}"
    made = json.loads(token(f"create ci --project search --json {remote}"))
    assert "has the role read" in token(f"list --url {api.url} --token {made['token']}")
    with pytest.raises(ForbiddenError, match="--role build"):
        fy.Client(api.url, made["token"]).compile(affine(3))

    assert token(f"revoke {made['id']} {remote}").split()[6:10] == [
        made["id"],
        "ci",
        "read",
        "search",
    ]
    with pytest.raises(UnauthorizedError, match="unknown or revoked"):
        fy.Client(api.url, made["token"]).compile(affine(3))
    assert "FUSERY_TOKEN" in token(f"list --url {api.url}")
    assert "there is no token" in token(f"revoke nobody {remote}")
    assert "fusery token create NAME" in token(f"create {remote}")
    with pytest.raises(ArgumentError, match="copy it again"):
        fy.Client(api.url, "fy_…").compile(affine(3))


def test_a_client_waits_out_the_rate_and_is_told_of_other_limits(api, token):
    service = fy.Client(api.url, token(f"create bob --role build --data {api.data}")).connection
    assert [service.ask(calls.ListTags())["tags"] for _ in range(5)] == [[]] * 5
    with pytest.raises(TooLargeError, match="FUSERY_MAX_BODY_MB"):
        service.ask(calls.SubmitBuild(["aarch64"], "0" * 2**24))
    graph = Graph([ops.unary("neg", Input("x", Spec((1,) * 5))())])
    with pytest.raises(LimitError, match="5 axes"):
        service.ask(calls.SubmitBuild(["aarch64"], graph.to_data()))
