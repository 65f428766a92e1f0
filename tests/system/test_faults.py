"""Whatever dies or fills up, accepted jobs end soon after, and the store still verifies."""

import errno
import os
import random
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import redis
import urllib3

from fusery.cli import main
from fusery.errors import UnavailableError
from tests import deployments
from tests.deployments import APART, EMBEDDED
from tests.networks import affine, check_affine
from tests.servers import wait_until

pytestmark = pytest.mark.slow

RECOVERY_S = 20


@pytest.fixture(scope="module", params=[EMBEDDED, APART])
def shared_site(request, tmp_path_factory):
    with deployments.running(request.param, tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    check_store(shared_site)


def only(kind):
    return pytest.mark.parametrize("shared_site", [kind], indirect=True)


def check_store(site):
    assert main(["verify", "--url", site.api.url]) == 0


def check_recovery(site, job, graph):
    check_affine(job.wait(RECOVERY_S), graph)
    assert site.api.client().compile(graph).cached


def restart(*parts, meanwhile=lambda: None):
    parts = [part for part in dict.fromkeys(parts) if part]
    for part in parts:
        part.kill()
    meanwhile()
    with ThreadPoolExecutor() as starters:
        for batch in (parts[:-2], parts[-2:]):  # the API and the worker need the others
            list(starters.map(lambda part: part.start(), batch))


def test_kill_9_of_the_worker(site):
    job, graph = site.hold(1)
    if site.worker is site.api:  # `serve` replaces it
        os.kill(find_child(site, worker=True), signal.SIGKILL)
        site.release()
    else:
        restart(site.worker, meanwhile=site.release)
    check_recovery(site, job, graph)


def test_kill_9_of_the_api_under_a_waiting_client(site):
    job, graph = site.hold(2)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(job.wait)
        if site.worker is site.api:
            os.kill(find_child(site, worker=False), signal.SIGKILL)
            site.release()
        else:
            restart(site.api, meanwhile=site.release)
        check_affine(waiting.result(RECOVERY_S), graph)


def test_kill_9_of_everything(site):
    job, graph = site.hold(3)
    restart(site.minio, site.redis, site.api, site.worker, meanwhile=site.release)
    check_recovery(site, job, graph)


def test_kill_9_in_the_middle_of_many_builds(site, tmp_path):
    rng = random.Random(0)
    for first in (100, 200, 300):
        graphs = [affine(size) for size in range(first, first + 8)]
        jobs = [site.api.client(tmp_path).submit(graph) for graph in graphs]
        time.sleep(rng.uniform(0, 0.4))
        restart(site.api, site.worker)
        deadline = time.monotonic() + RECOVERY_S
        for job, graph in zip(jobs, graphs):
            check_affine(job.wait(max(0.1, deadline - time.monotonic())), graph)


def test_a_wiped_broker(site):
    held = [site.hold(10 + slot) for slot in range(len(os.sched_getaffinity(0)))]
    queued = [(site.api.client().submit(affine(size)), affine(size)) for size in (41, 42, 43)]
    if site.redis:
        broker = redis.Redis.from_url(site.redis.url)
        assert any(map(broker.llen, broker.keys("cpu-*")))
        broker.flushall()
    else:
        messages = list((site.api.data / "broker").glob("*/*.json"))
        assert messages
        for message in messages:
            message.unlink()
    site.release()
    for job, graph in held + queued:
        check_recovery(site, job, graph)


@only(APART)
def test_a_job_accepted_without_redis_runs_when_it_is_back(site):
    site.redis.kill()
    job = site.api.client().submit(affine(29))
    assert urllib3.request("GET", f"{site.api.url}/readyz").json()["broker"] is False
    site.redis.start()
    check_recovery(site, job, affine(29))


@only(APART)
def test_a_bucket_that_is_away(site):
    job, graph = site.hold(4)
    site.minio.kill()
    site.release()
    wait_until(lambda: "left to its lease" in site.worker.log)
    wait_until(lambda: status(site, "readyz") == 503)
    assert status(site, "healthz") == 200
    with pytest.raises(UnavailableError, match="cannot use the store"):
        site.api.client().submit(affine(31))
    time.sleep(10)  # longer than a lease
    site.minio.start()
    check_recovery(site, job, graph)
    assert status(site, "readyz") == 200


@only(APART)
def test_a_bucket_that_hangs(site):
    job, graph = site.hold(5)
    site.minio.process.send_signal(signal.SIGSTOP)
    site.release()
    time.sleep(25)  # until requests have timed out, and may yet arrive
    site.minio.process.send_signal(signal.SIGCONT)
    check_recovery(site, job, graph)


def status(site, path):
    return urllib3.request("GET", f"{site.api.url}/{path}", retries=False, timeout=60).status


@only(EMBEDDED)
def test_serve_leaves_no_orphans(site):
    family = descendants(site.api.process.pid)
    assert len(family) == 3  # the API's process, the worker and its fork server
    site.api.process.kill()
    wait_until(lambda: not any(map(command_line, family)))
    site.api.start()


@pytest.fixture
def small_disk(tmp_path):
    """A file system of its own, or None where we may not mount one."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]).returncode:
        yield None
        return
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@contextmanager
def filled(disk, spare):
    filler = disk / "filler"
    with filler.open("wb", buffering=0) as file:
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            while True:
                file.write(bytes(1 << 20))
        file.truncate(file.tell() - spare)
    yield
    filler.unlink()


@contextmanager
def files_limited(server, size):
    """What comes nearest to a full disk without one: longer writes are cut off, and fail."""
    pids = [server.process.pid, *descendants(server.process.pid)]
    for limit in (size, resource.RLIM_INFINITY):
        for pid in pids:
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        if limit == size:
            yield


@pytest.mark.parametrize("how", ["tmpfs", "file size"])
@pytest.mark.parametrize("kind", [EMBEDDED, APART])
def test_a_full_disk(kind, how, tmp_path, request):
    disk = request.getfixturevalue("small_disk") if how == "tmpfs" else None
    if how == "tmpfs" and disk is None:
        pytest.skip("mounting is not permitted here")
    with deployments.running(kind, tmp_path, disk) as site:
        built = affine(7)
        site.api.client().compile(built)
        # With no room at all, and with room for records but not for a library.
        for number, spare in enumerate([0, 16_000]):
            job, graph = site.hold(number)
            with filled(disk, spare) if disk else files_limited(site.minio or site.api, spare):
                site.release()
                time.sleep(10)  # longer than a lease
                check_affine(site.api.client(tmp_path / f"cache{number}").compile(built), built)
                if not spare:
                    with pytest.raises(UnavailableError, match="cannot use the store"):
                        site.api.client().submit(affine(31))
            try:
                check_recovery(site, job, graph)
            except UnavailableError as error:
                assert "interrupted" in error.message and "cannot use the store" in error.message
                check_affine(site.api.client().compile(graph), graph)  # which was not cached
            check_store(site)


def find_child(site, worker):
    pids = children(site.api.process.pid)
    (found,) = [pid for pid in pids if (b"--stop-with-stdin" in command_line(pid)) == worker]
    return found


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def command_line(pid):
    """Empty for a process that has ended."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""
