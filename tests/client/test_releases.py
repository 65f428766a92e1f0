"""Publishing, moving and loading releases, and what the cache does for them."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusery as fy
from fusery import errors
from fusery.formats.names import Reference, names_a_release
from fusery.service import calls
from fusery.service.cache import Cache
from tests.networks import affine
from tests.private_service import flip_a_byte, model, scale_of

pytestmark = pytest.mark.filterwarnings("error::fusery.errors.StaleTagWarning")

LARGE = 700_000  # its weights take several chunks


@pytest.fixture(params=["no server", "service"])
def client(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSERY_CACHE", str(tmp_path / "cache"))
    if request.param == "service":
        request.getfixturevalue("site")
    return fy.Client()


def stale(name="m:prod"):
    with pytest.warns(errors.StaleTagWarning, match=f"{name} may be stale"):
        return fy.load(name)


def test_a_tag_moves_and_rolls_back_step_by_step(client):
    releases = [client.tag("team/m:prod", client.compile(model(scale))) for scale in (1, 2, 3)]
    assert client.tag("team/m:prod", releases[2]) == releases[2]  # which is not a move
    for scale in (3, 2):
        assert scale_of(fy.load("team/m:prod")) == scale
        assert client.rollback("team/m:prod") == releases[scale - 2]
    with pytest.raises(errors.ConflictError, match="no earlier release"):
        client.rollback("team/m:prod")
    assert scale_of(fy.load("team/m:prod")) == 1
    assert scale_of(fy.load(releases[2].reference)) == 3
    assert scale_of(fy.load(f"sha256:{releases[1].digest}")) == 2


def test_promotion_keeps_the_release_and_a_new_name_makes_another(client):
    build = client.compile(model(2))
    staged = client.tag("m:staging", build)
    assert scale_of(fy.load(build.id)) == 2
    assert client.tag("m:prod", "m:staging") == staged
    copy = client.tag("other/n", "m:prod")
    assert copy.digest != staged.digest and scale_of(fy.load("other/n:latest")) == 2
    with pytest.raises(errors.ArgumentError, match="2 releases hold build"):
        fy.load(build.id)
    with pytest.raises(errors.NotFoundError):
        fy.load(f"m@{copy.digest}")


def test_of_racing_conditional_moves_one_wins(client):
    first = client.tag("m:prod", client.compile(model(0)), expect="none")
    builds = [client.compile(model(scale)) for scale in range(1, 7)]

    def promote(build):
        try:
            return client.tag("m:prod", build, expect=first)
        except errors.ConflictError:
            return None

    with ThreadPoolExecutor(len(builds)) as racers:
        (winner,) = filter(None, racers.map(promote, builds))
    assert client.release("m:prod") == winner
    for expect in ("none", first.reference):
        with pytest.raises(errors.ConflictError, match=winner.digest):
            client.rollback("m:prod", expect=expect)


def test_a_revoked_build_is_refused_everywhere_until_it_is_reinstated(client):
    bad = client.compile(model(1))
    client.tag("m:prod", bad)
    client.tag("m:prod", client.compile(model(2, size=9)))
    client.tag("m:old", bad)
    client.revoke(bad, "wrong scores")
    wider = client.compile(model(5), targets=["host", "aarch64"])  # which shares its code
    uses = [
        bad.load,
        wider.load,
        lambda: fy.load("m:old"),
        lambda: client.rollback("m:prod"),
        lambda: client.tag("m:new", bad),
    ]
    for use in uses:
        with pytest.raises(errors.RevokedError, match="wrong scores"):
            use()
    assert scale_of(fy.load("m:prod"), 9) == 2
    client.revoke(bad.id, undo=True)
    assert scale_of(fy.load("m:old")) == 1


def test_weights_can_be_replaced_left_out_or_tied(site):
    client, shared = site.client(), np.full(8, 3, "f4")
    build = client.compile(model(1))
    client.tag("m:new", build, weights={"w": shared})
    assert scale_of(fy.load("m:new")) == 3
    assert client.tag("m:bare", build, weights=False).weights is None
    assert scale_of(fy.load("m:bare", weights=model(4).weights)) == 4
    tied = client.tag("m:tied", client.compile(affine(8, weights={"w": shared, "b": shared})))
    assert tied.tied == {"w": "b"} and scale_of(fy.load("m:tied")) == 5
    for wrong in ({"w": np.ones(9, "f4")}, {"unknown": shared}, [shared]):
        with pytest.raises(errors.ArgumentError):
            client.tag("m:new", build, weights=wrong)
    assert scale_of(fy.load("m:new")) == 3


def test_a_load_fetches_only_what_this_machine_runs(site, tmp_path):
    client = site.client()
    builds = [client.compile(model(2), targets=[target]) for target in ("host", "arm64-macos")]
    assert len(client.tag("m:prod", builds).targets) == 2
    site.requests.clear()
    program = site.client(tmp_path / "fresh").load("m:prod")
    manifest = builds[0].variants[0].artifact().manifest
    wanted = {manifest.digest, manifest.blobs["library"], manifest.blobs["runtime"]}
    fetched = {path.name for path in (tmp_path / "fresh/downloads").iterdir()}
    assert scale_of(program) == 2 and fetched == wanted | {client.release("m:prod").weights}
    assert not any(request.startswith("POST") for request in site.requests)
    site.requests.clear()
    site.client(tmp_path / "fresh").load("m:prod")
    assert len(site.requests) == 1


def test_a_release_of_several_shapes_picks_by_the_call(site):
    w = np.float32([2])
    graphs = [fy.trace(lambda x: x * w, np.ones(size, "f4")) for size in (3, 5)]
    client = site.client()
    client.tag("m:prod", [client.compile(graph) for graph in graphs])
    program = fy.load("m:prod")
    assert [program(np.ones(size, "f4")).sum() for size in (3, 5)] == [6, 10]
    uneven = [client.compile(graphs[0]), client.compile(graphs[1], targets=["aarch64"])]
    with pytest.raises(errors.ArgumentError, match="differ in their targets"):
        client.tag("m:prod", uneven)


def test_the_cache_serves_through_an_outage_and_writes_nothing(site):
    release = site.release("m:prod", 2)
    site.release("m:never", 3)
    fy.load("m:prod")
    site.stop()
    before = {path: path.read_bytes() for path in site.cache.rglob("*") if path.is_file()}
    assert scale_of(stale()) == 2
    assert scale_of(fy.load(release.reference)) == scale_of(fy.load(release.digest)) == 2
    assert before == {path: path.read_bytes() for path in site.cache.rglob("*") if path.is_file()}
    with pytest.raises(errors.UnavailableError):
        fy.load("m:never")


def test_an_outage_does_not_bring_back_what_was_revoked_or_deleted(site):
    release = site.release("m:prod", 2)
    site.release("m:other", 3)  # another release of the same code
    site.release("m:gone", 2, size=9)
    for name in ("m:prod", "m:other", "m:gone"):
        fy.load(name)
    build = site.client().compile(model(2))
    site.client().revoke(release.builds[0])
    site.service.ask(calls.DeleteTag("m:gone"))
    with pytest.raises(errors.RevokedError):
        fy.load("m:prod")
    with pytest.raises(errors.NotFoundError):
        fy.load("m:gone")
    site.stop()
    for name in ("m:prod", "m:other", release.reference):
        with pytest.raises(errors.RevokedError):
            fy.load(name)
    with pytest.raises(errors.RevokedError):
        build.load()
    with pytest.raises(errors.UnavailableError):
        fy.load("m:gone")


def test_an_outage_does_not_pass_one_cached_release_for_another(site):
    first, second = site.release("m:a", 1), site.release("m:b", 2)
    fy.load("m:b")
    notes = site.client().connection.notes
    for name in ("m:a", first.digest):
        notes.write(name, notes.read(second.digest))
    site.stop()
    for name in ("m:a", first.reference):
        with pytest.raises(errors.UnavailableError):
            fy.load(name)


def test_a_broken_download_falls_back_on_the_last_release_and_then_resumes(site):
    site.release("m:prod", 1, LARGE)
    fy.load("m:prod")
    release = site.release("m:prod", 2, LARGE)

    def break_off(path, body):
        return body[: 2**20 + 5 if "start=0" in path else 0] if "/weights/" in path else body

    site.meddle = break_off
    assert scale_of(stale(), LARGE) == 1
    site.meddle, seen = None, []
    site.requests.clear()
    assert scale_of(fy.load("m:prod", progress=lambda *pair: seen.append(pair)), LARGE) == 2
    (request,) = (each for each in site.requests if "/weights/" in each)
    assert "start=0" not in request
    assert seen == sorted(seen) and seen[-1] == (release.weights_bytes,) * 2


def test_a_cache_that_cannot_be_written_is_done_without(site, tmp_path):
    site.release("m:prod", 2)
    (tmp_path / "file").touch()
    assert scale_of(site.client(tmp_path / "file/cache").load("m:prod")) == 2


def test_a_full_disk_keeps_no_part_of_a_download_and_keeps_the_last_release(site):
    site.release("m:prod", 1, LARGE)
    fy.load("m:prod")
    site.release("m:prod", 2, LARGE)

    def fill_the_disk(*_):
        if list(site.cache.rglob("*.part")):
            raise OSError(errno.ENOSPC, "No space left on device")

    assert scale_of(fy.load("m:prod", progress=fill_the_disk), LARGE) == 2
    site.stop()
    assert scale_of(stale(), LARGE) == 1


def test_a_changed_byte_in_any_cached_file_is_found_and_healed(site):
    release = site.release("m:prod", 2)
    fy.load("m:prod")
    for path in [path for path in site.cache.rglob("*") if path.is_file()]:
        flip_a_byte(path, -2)
        assert scale_of(fy.load("m:prod")) == 2
    weights = site.cache / "downloads" / release.weights
    weights.rename(weights.with_suffix(".part"))
    flip_a_byte(weights.with_suffix(".part"), -2)
    assert scale_of(fy.load("m:prod")) == 2
    site.stop()
    assert scale_of(stale()) == 2
    flip_a_byte(weights, -2)
    with pytest.raises(errors.UnavailableError):
        fy.load("m:prod")


def test_the_cache_drops_what_was_used_least_recently(site, monkeypatch):
    releases = [site.release(f"m:v{scale}", scale, LARGE) for scale in range(3)]
    monkeypatch.setenv("FUSERY_CACHE_MB", "12")  # room for two of them
    programs = [fy.load(f"m:v{scale}") for scale in (0, 1, 0, 2)]
    kept = [(site.cache / "downloads" / each.weights).exists() for each in releases]
    assert kept == [True, False, True] and scale_of(programs[1], LARGE) == 1


def test_making_room_spares_a_download_that_is_under_way(site, monkeypatch):
    site.release("m:prod", 2, LARGE)
    monkeypatch.setenv("FUSERY_CACHE_MB", "0")
    program = fy.load("m:prod", progress=lambda *_: Cache(site.cache).trim(keep=()))
    assert scale_of(program, LARGE) == 2


def test_processes_that_share_a_cache_download_once(site):
    site.release("m:prod", 2, LARGE)
    script = (
        f"import fusery, numpy; assert fusery.load('m:prod')(numpy.ones({LARGE}, 'f4'))[5] == 3"
    )
    settings = os.environ | {"FUSERY_THREADS": "1"}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=settings) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert sum(request.startswith("GET /v1/weights/") for request in site.requests) == 1
    assert not list(site.cache.rglob("*.part"))


@pytest.mark.parametrize("name", ["../x:y", "a/b/c:d", "m:", ":t", "Team/m:t", "m:a b", "m@12", 7])
def test_a_name_that_is_not_one_is_refused(name):
    with pytest.raises(errors.ArgumentError, match="not the name of a release"):
        Reference.of(name)


def test_a_path_is_not_taken_for_a_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here:1").touch()
    assert all(map(names_a_release, ["m", "team/m:v1.2", f"m@{'0' * 64}"]))
    assert not any(map(names_a_release, ["here:1", "a:b.fsy", "model.onnx", "/a/b", tmp_path]))
