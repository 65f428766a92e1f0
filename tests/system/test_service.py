"""Whole services, as processes: the embedded default, and the parts apart on Redis and MinIO."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from fusery.errors import CancelledError, CompileError, TargetError
from fusery.service import calls
from tests import deployments
from tests.deployments import CRASHES
from tests.networks import affine, branches, check_affine
from tests.servers import Fusery, wait_until


@pytest.fixture(scope="module", params=[deployments.EMBEDDED, deployments.APART])
def site(request, tmp_path_factory):
    with deployments.running(request.param, tmp_path_factory.mktemp("site")) as site:
        yield site


slow_when_apart = pytest.mark.parametrize(
    "site",
    [deployments.EMBEDDED, pytest.param(deployments.APART, marks=pytest.mark.slow)],
    indirect=True,
)


def builds_done(site):
    return site.worker.log.count("(build) done")


def test_fifty_equal_requests_cause_one_compile(site):
    graph, before = branches([11, 12, 13]), builds_done(site)
    with ThreadPoolExecutor(50) as clients:
        builds = list(clients.map(lambda _: site.api.client().compile(graph), range(50)))
    assert len({build.id for build in builds}) == 1
    assert sorted(build.kernels_compiled for build in builds) == [0] * 49 + [3]
    assert wait_until(lambda: builds_done(site) - before) == 1


@slow_when_apart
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
        assert subprocess.run(replay, env=deployments.faults(site.api.folder)).returncode == -6


@slow_when_apart
def test_a_cancelled_job_ends_and_can_be_submitted_again(site):
    job, graph = site.hold()
    job.cancel()
    with pytest.raises(CancelledError):
        job.wait()
    site.release()
    check_affine(site.api.client().compile(graph), graph)


def measure(service, name, **labels):
    text = urllib3.request("GET", f"{service.url}/metrics").data.decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_metrics_readiness_and_logs_follow_a_job(site):
    hits = measure(site.api, "fusery_build_requests_total", outcome="hit")
    job, graph = site.hold()
    assert measure(site.api, "fusery_jobs", state="running") == 1
    site.release()
    job.wait()
    site.api.client().compile(graph)
    assert measure(site.api, "fusery_build_requests_total", outcome="hit") == hits + 1
    assert measure(site.api, "fusery_http_requests_total", route="builds.get_build", status="200")
    wait_until(lambda: measure(site.api, "fusery_job_runs_total", kind="build", outcome="ok"))
    ready = {"status": "ok", "broker": True, "workers": 1}
    wait_until(lambda: urllib3.request("GET", f"{site.api.url}/readyz").json() == ready)

    def states():
        logs = "".join(dict.fromkeys([site.api.log, site.worker.log]))
        lines = [json.loads(line) for line in logs.splitlines() if "is serving at" not in line]
        return [line["state"] for line in lines if line.get("job") == job_id]

    job_id = job._report["artifacts"][0]["job"]
    wait_until(lambda: states() == ["queued", "running", "done"])


@pytest.mark.slow
def test_the_counts_of_several_processes_add_up(site):
    with Fusery("api", site.api.folder, "--processes=2", settings=site.api.settings) as api:
        for _ in range(20):  # each on a connection of its own, so both processes get some
            urllib3.request("GET", f"{api.url}/v1/tags", headers={"Connection": "close"})
        assert measure(api, "fusery_http_requests_total", route="releases.list_tags") == 20
        assert api.stop() == 0


@pytest.mark.slow
def test_a_shutdown_answers_long_polls_and_hands_its_jobs_back(site):
    job, graph = site.hold()
    poll = f"{site.api.url}/v1/builds/{job.id}?wait=20"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(urllib3.request, "GET", poll, retries=False, timeout=60)
        time.sleep(2)  # for the request to arrive
        parts = {site.api, site.worker}
        assert {part.stop() for part in parts} == {0}
        assert waiting.result().json()["state"] == "running"
    site.release()
    for part in parts:
        part.start()
    check_affine(job.wait(), graph)
    (artifact,) = job._report["artifacts"]
    assert site.api.client().connection.ask(calls.GetJob(artifact["job"]))["interruptions"] == 0


@pytest.mark.slow
def test_a_job_fails_soon_if_no_worker_is_left(site):
    assert site.worker.stop() == 0
    with Fusery("api", site.api.folder, settings=site.api.settings) as api:
        job = api.client().submit(affine(23))
        with pytest.raises(TargetError, match="no worker serves the cpu back end"):
            job.wait(20)
    site.worker.start()


@slow_when_apart
def test_after_a_restart_a_hit_needs_no_worker(site, tmp_path):
    """This one stays last, as it leaves the site without its worker."""
    graph = affine(19)
    first = site.api.client().compile(graph)
    assert site.worker.stop() == 0
    with Fusery("api", site.api.folder, settings=site.api.settings) as api:
        second = api.client(tmp_path).compile(graph)
        assert (second.id, second.cached) == (first.id, True)
        check_affine(second, graph)
