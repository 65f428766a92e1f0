"""The life of a job, with the clock and the broker in the test's hands."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusery.errors import CompileError, UnavailableError
from fusery_registry.jobs.table import ATTEMPTS, LEASE_S, Job
from fusery_registry.jobs.workers import WorkerRecord, queue_name
from fusery_registry.registry import Registry
from fusery_registry.stores import DirectoryStore
from fusery_registry.upkeep.reaper import Reaper

TOOLCHAIN = "t" * 64
A, B, C = "a" * 64, "b" * 64, "c" * 64


class ListBroker(list):
    down = False

    def send(self, queue, job_id):
        if self.down:
            raise UnavailableError("the broker is down")
        self.append(job_id)


def job(job_id, parent=None, backend="cpu"):
    return Job(job_id, "explain", queue_name(backend, TOOLCHAIN), {}, parent)


@pytest.fixture
def registry(tmp_path):
    made = Registry(DirectoryStore(tmp_path, durable=False), ListBroker())
    made.workers.announce(WorkerRecord("worker", {"cpu": TOOLCHAIN}, []))
    return made


@pytest.fixture
def jobs(registry):
    return registry.jobs


@pytest.fixture
def sweep(registry):
    reaper = Reaper(registry, depth=lambda queue: len(registry.jobs.broker))
    return lambda later: reaper.sweep(time.time() + later)


def test_fifty_equal_submissions_are_one_job_for_one_worker(jobs):
    with ThreadPoolExecutor(50) as threads:
        assert sum(threads.map(lambda _: jobs.submit(job(A)), range(50))) == 1
        assert sum(held is not None for held in threads.map(jobs.claim, [A] * 50)) == 1
    assert jobs.broker == [A]
    assert len(list(jobs.store.list("active"))) == 1


def test_a_failure_is_not_cached(jobs):
    jobs.submit(job(A))
    jobs.fail(jobs.claim(A), CompileError("broke"))
    assert jobs.get(A).error["code"] == "compiler_failed"
    assert list(jobs.store.list("active")) == []
    assert jobs.submit(job(A))
    assert [(each.state, each.error) for each in jobs.active()] == [("queued", None)]


def test_an_expired_lease_passes_the_job_on_and_shuts_out_its_holder(jobs, sweep):
    jobs.submit(job(A))
    first = jobs.claim(A)
    sweep(LEASE_S - 1)
    assert jobs.renew(first)
    sweep(LEASE_S + 1)
    second = jobs.claim(A)
    assert not jobs.renew(first)
    jobs.succeed(first, "late")
    jobs.succeed(second, "in time")
    assert jobs.get(A).result == "in time"


def test_a_job_that_keeps_losing_its_worker_ends(jobs, sweep):
    jobs.submit(job(A))
    for _ in range(ATTEMPTS):
        assert jobs.claim(A)
        sweep(LEASE_S + 1)
    assert "interrupted 3 times" in jobs.get(A).error["detail"]


def test_a_lost_message_is_sent_again_but_a_backlog_is_not(jobs, sweep):
    jobs.broker.down = True
    assert jobs.submit(job(A))
    jobs.broker.down = False
    for _ in range(3):
        sweep(5)
    assert jobs.broker == [A]


def test_a_queue_that_nobody_serves_fails_its_jobs(jobs, sweep):
    jobs.submit(job(A, backend="cuda"))
    sweep(0)
    assert jobs.get(A).state == "queued"
    sweep(7)
    assert jobs.get(A).error["detail"] == "no worker serves the cuda back end"


def test_the_last_child_to_end_queues_its_parent(jobs):
    jobs.submit(job(A))
    jobs.suspend(jobs.claim(A), [job(B, parent=A), job(C, parent=A)], {"note": 1})
    jobs.succeed(jobs.claim(B), 1)
    assert (jobs.get(A).state, jobs.get(A).report()["progress"]) == ("waiting", [1, 2])
    jobs.fail(jobs.claim(C), CompileError("broke"))
    assert jobs.broker == [A, B, C, A]
    assert jobs.claim(A).memo == {"note": 1}


def test_the_reaper_wakes_a_parent_whose_child_never_told_it(jobs, sweep):
    jobs.submit(job(A))
    jobs.suspend(jobs.claim(A), [job(B)], {})
    jobs.succeed(jobs.claim(B), 1)
    assert jobs.get(A).state == "waiting"
    sweep(0)
    assert jobs.get(A).state == "queued"


def test_cancelling_reaches_running_and_queued_children(jobs):
    jobs.submit(job(A))
    jobs.suspend(jobs.claim(A), [job(B, parent=A), job(C, parent=A)], {})
    running = jobs.claim(B)
    jobs.cancel(A)
    assert not jobs.renew(running)
    assert jobs.claim(C) is None
    assert {jobs.get(each).state for each in (A, B, C)} == {"cancelled"}


def test_events_keep_their_order_across_attempts(jobs):
    made = job(A)
    assert [jobs.emit(made, {"n": n}) for n in range(3)] == [1, 2, 3]
    assert [record["event"] for record in jobs.events(made, after=1)] == [{"n": 1}, {"n": 2}]
