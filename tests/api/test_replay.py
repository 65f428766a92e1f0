"""An answer that is given again is the same, and is under the same rules, as a new one."""

import pytest

from fusery.service import calls
from fusery_api.app import create_app
from fusery_registry.access.actor import Actor
from fusery_registry.access.tokens import TokenService
from fusery_registry.service import RegistryService
from fusery_registry.service.builds import BuildService
from tests.api.test_access import ABSENT, bearer
from tests.networks import affine

BODY = {"graph": affine(3).to_data(), "targets": ["aarch64"]}


@pytest.fixture
def service(registry, monkeypatch):
    """Its registry has every artifact while `built` is set, and `asked` counts its work."""

    def submit_build(*arguments):
        service.asked += 1
        return real(*arguments)

    record, real = {"manifest": ABSENT, "signature": {}}, BuildService.submit_build
    service = RegistryService(registry, remember_s=3600)
    service.built, service.asked = True, 0
    monkeypatch.setattr(BuildService, "submit_build", submit_build)
    monkeypatch.setattr(registry.builds, "artifact", lambda key: record if service.built else None)
    return service


@pytest.fixture
def http(service):
    return create_app(service).test_client()


def test_a_hit_is_replayed_and_counted(service, http):
    first, second = (http.post("/v1/builds", json=BODY) for _ in range(2))
    assert (first.data, first.headers, service.asked) == (second.data, second.headers, 1)
    metrics = http.get("/metrics").text
    assert 'fusery_build_requests_total{outcome="hit"} 2' in metrics
    assert '{route="builds.submit_build",status="200"} 2' in metrics
    assert http.post("/v1/builds?wait=-1", json=BODY).status_code == 422
    assert http.post("/v1/builds", json=BODY | {"targets": ["x86-64-v2"]}).data != first.data


def test_a_miss_is_not_replayed_nor_a_hit_whose_blob_has_gone(service, http):
    assert http.post("/v1/builds", json=BODY).status_code == 200
    service.built = False
    assert http.get(f"/v1/blobs/{ABSENT}").status_code == 404
    started = [http.post("/v1/builds", json=BODY).json["artifacts"][0]["started"] for _ in "12"]
    assert started == [True, False]


def test_a_replay_is_authorised(service, http):
    def status(headers):
        return http.post("/v1/builds", json=BODY, headers=headers).status_code

    assert status({}) == 200
    assert [status({"Host": "site.example"}), status({"Origin": "null"})] == [403, 403]
    tokens = TokenService(service.registry.store, None, Actor())
    reader, builder = (
        bearer(tokens.ask(calls.CreateToken(r, r))["token"]) for r in ("read", "build")
    )
    auth = http.application.extensions["fusery.auth"]
    auth.forget()
    assert [status({}), status(reader), status(builder)] == [401, 403, 200]
    tokens.ask(calls.RevokeToken("build"))
    auth.forget()
    assert (status(builder), service.asked) == (401, 1)
