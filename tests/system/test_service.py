"""Whole services, as processes: the embedded default, and the parts apart on Redis and MinIO."""

import json
import os
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from fusery.errors import CancelledError, CompileError, TargetError, UnavailableError
from fusery_registry.stores.directory import DRAFTS
from tests import servers
from tests.networks import affine, branches, check_affine
from tests.servers import Fusery, wait_until

FAULTY = str(Path(__file__).with_name("faulty"))
CRASHES, HELD = 1237, 1249  # the sizes that it reacts to


@dataclass
class Site:
    api: Fusery
    worker: Fusery  # the same process, in the embedded default
    gate: Path
    redis: servers.Redis | None = None
    minio: servers.Minio | None = None

    def hold(self, other_size):
        """Start a build, and return it with its graph while a kernel of it is being compiled."""
        reached = self.gate.with_suffix(".reached")
        reached.unlink(missing_ok=True)
        self.gate.touch()
        graph = affine(HELD * 1000 + other_size)
        job = self.api.client().submit(graph)
        wait_until(reached.exists)
        return job, graph


@pytest.fixture(scope="module", params=["embedded", "redis and minio"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    settings = {"PYTHONPATH": FAULTY, "GATE": str(folder / "gate")}
    with ExitStack() as running:
        if request.param == "embedded":
            whole = running.enter_context(Fusery("serve", folder, settings=settings))
            yield Site(whole, whole, folder / "gate")
            return
        redis = running.enter_context(servers.Redis(folder))
        minio = running.enter_context(servers.Minio(folder / "minio"))
        store = f"s3://{minio.BUCKET}/{uuid.uuid4().hex}"
        settings |= minio.settings | {"FUSERY_BROKER": redis.url, "FUSERY_STORE": store}
        api = running.enter_context(Fusery("api", folder, settings=settings))
        worker = running.enter_context(Fusery("worker", folder, "--backend=cpu", settings=settings))
        yield Site(api, worker, folder / "gate", redis, minio)


def builds_done(site):
    return site.worker.log.count("(build) done")


def test_fifty_equal_requests_cause_one_compile(site):
    graph, before = branches([11, 12, 13]), builds_done(site)
    with ThreadPoolExecutor(50) as clients:
        builds = list(clients.map(lambda _: site.api.client().compile(graph), range(50)))
    assert len({build.id for build in builds}) == 1
    assert sorted(build.kernels_compiled for build in builds) == [0] * 49 + [3]
    assert wait_until(lambda: builds_done(site) - before) == 1


def test_a_crash_fails_one_target_and_the_worker_lives_on(site):
    client = site.api.client()
    with pytest.warns(RuntimeWarning, match="x86-64-v2 was not built"):
        build = client.compile(branches([CRASHES, 11]), targets=["x86-64-v2", "aarch64"])
    assert build.targets == ("aarch64",)
    with pytest.raises(CompileError, match=r"(?s)crashed \(Aborted\).*reproducer"):
        build.load("x86-64-v2")
    with pytest.raises(CompileError) as caught:
        client.compile(affine(CRASHES), targets=["x86-64-v2"])
    check_affine(client.compile(affine(17)), affine(17))

    if site.minio is None:
        reproducer = Path(caught.value.details["reproducer"])
        assert "Fatal Python error" in json.loads(reproducer.read_text())["output"]
        replay = [sys.executable, "-m", "fusery", "replay", reproducer]
        assert subprocess.run(replay, env={"PYTHONPATH": FAULTY}).returncode == -6


def test_a_cancelled_job_ends_and_can_be_submitted_again(site):
    job, graph = site.hold(1)
    job.cancel()
    with pytest.raises(CancelledError):
        job.wait()
    site.gate.unlink()
    check_affine(site.api.client().compile(graph), graph)


def test_after_a_restart_a_hit_needs_no_worker(site, tmp_path):
    graph = affine(19)
    first = site.api.client().compile(graph)
    assert site.worker.stop() == 0
    with Fusery("api", site.api.folder, settings=site.api.settings) as api:
        second = api.client(tmp_path).compile(graph)
        assert (second.id, second.cached) == (first.id, True)
        check_affine(second, graph)
        with pytest.raises(TargetError, match="no worker serves the cpu back end"):
            api.client().submit(affine(23)).wait(20)
    site.worker.start()


@pytest.mark.slow
def test_a_job_outlives_kill_9_of_everything(site):
    job, graph = site.hold(2)
    parts = [site.worker, site.api, site.redis] if site.redis else [site.api]
    for part in parts:
        part.kill()
    site.gate.unlink()
    for part in reversed(parts):
        part.start()
    check_affine(job.wait(20), graph)


@pytest.mark.slow
@pytest.mark.parametrize("site", ["redis and minio"], indirect=True)
def test_a_job_accepted_without_redis_runs_when_it_is_back(site):
    site.redis.kill()
    job = site.api.client().submit(affine(29))
    site.redis.start()
    check_affine(job.wait(20), affine(29))


@pytest.mark.slow
@pytest.mark.parametrize("site", ["redis and minio"], indirect=True)
def test_a_job_outlives_a_bucket_that_is_away(site):
    job, graph = site.hold(3)
    site.minio.kill()
    site.gate.unlink()
    wait_until(lambda: "left to its lease" in site.worker.log)
    site.minio.start()
    check_affine(job.wait(20), graph)


@pytest.mark.slow
@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_a_job_outlives_a_store_that_takes_no_writes(site):
    job, graph = site.hold(4)
    drafts = site.api.data / "store" / DRAFTS
    wait_until(lambda: block_with_a_file(drafts))
    site.gate.unlink()
    wait_until(lambda: "left to its lease" in site.worker.log)
    with pytest.raises(UnavailableError, match="cannot use the store"):
        site.api.client().submit(affine(31))
    drafts.unlink()
    check_affine(job.wait(20), graph)


def block_with_a_file(folder):
    with suppress(OSError):  # a write is under way
        folder.rmdir()
        folder.touch(exist_ok=False)
    return folder.is_file()


@pytest.mark.slow
@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_serve_replaces_a_killed_worker_and_leaves_no_orphans(site):
    job, graph = site.hold(5)
    pid = site.api.process.pid
    (worker,) = [p for p in children(pid) if b"--stop-with-stdin" in command_line(p)]
    os.kill(worker, signal.SIGKILL)
    site.gate.unlink()
    check_affine(job.wait(20), graph)

    family = children(pid)
    family += [grandchild for child in family for grandchild in children(child)]
    assert len(family) == 3  # the API's process, the worker and its fork server
    site.api.process.kill()
    wait_until(lambda: not any(map(command_line, family)))
    site.api.start()


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def command_line(pid):
    """Empty for a process that has ended."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""
