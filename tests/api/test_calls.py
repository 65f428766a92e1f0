"""The table of calls, and how its messages grow."""

import inspect
import json

import pytest
from flask import request

from fusery.service import calls
from fusery.service.http import HttpService
from fusery.service.protocol import ROUTES
from fusery_registry.service import HANDLERS, RegistryService
from tests.relay import Relay


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_the_registry_answers_each_call_with_its_declared_type(registry, route):
    service = RegistryService(registry)
    handler = HANDLERS[route.group](service.state, service.actor)
    declared = inspect.get_annotations(getattr(handler, route.name))
    assert declared == {
        "call": route.call,
        "return": None if route.answer is type(None) else route.answer,
    }


def test_defaults_stay_out_of_a_request(site):
    bodies = []
    site.app.before_request(lambda: bodies.append(request.get_data()))
    site.client().connection.ask(calls.GetHistory(action="tag", before=0, limit=50))
    site.client().connection.ask(calls.Collect(0, dry_run=False))
    assert site.requests == ["GET /v1/audit?action=tag&before=0", "POST /v1/gc?"]
    assert json.loads(bodies[1]) == {"grace_s": 0}


def test_a_client_passes_over_what_is_new_in_an_answer(site):
    site.rewrite_answers("/v1/tags/", lambda answer: answer | {"novelty": 1})
    assert site.release("m:prod", 2) == site.client().release("m:prod")


def test_each_faulty_field_is_named(http):
    answer = http.post("/v1/revocations", json={"build": "x", "reason": "x" * 1001, "new": 1})
    assert (answer.status_code, set(answer.json["details"])) == (422, {"build", "reason", "new"})


def test_a_request_whose_answer_is_lost_acts_once(site):
    with Relay(site.url) as relay:

        def ask_twice(call, token=None):
            relay.take()
            relay.losses = 1
            answer = HttpService(relay.url, token).ask(call)
            assert len(relay.take()) == 2
            return answer

        job = ask_twice(calls.SubmitJob("tune", "x86-64-v2", wait=10))  # which fails at once
        assert ask_twice(calls.AddEvent(job["id"], {"n": 1})) == {"number": 1}
        assert len(ask_twice(calls.ChangeKeys())["keys"]) == 2
        root = HttpService(site.url, None).ask(calls.CreateToken("root", "admin"))
        made = ask_twice(calls.CreateToken("ada", "admin"), root["token"])
    ask = HttpService(site.url, made["token"]).ask
    assert [token["name"] for token in ask(calls.ListTokens())["tokens"]] == ["root", "ada"]
    actions = [entry["action"] for entry in ask(calls.GetHistory())["entries"]]
    assert actions == ["token", "token", "keys", "failure"]
    assert [item.key for item in site.registry.jobs.store.list("jobs")] == [f"jobs/{job['id']}"]
    assert ask(calls.Verify())["problems"] == []
