"""The life of a job, with the clock and the broker in the test's hands."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusery.errors import CompileError, UnavailableError
from fusery_registry.jobs.boards import MemoryBroker
from fusery_registry.jobs.job import Job
from fusery_registry.jobs.table import ATTEMPTS, LEASE_S
from fusery_registry.jobs.turns import Turns
from fusery_registry.jobs.workers import WorkerRecord, queue_name
from fusery_registry.registry import Registry
from fusery_registry.stores import DirectoryStore
from fusery_registry.upkeep.reaper import IDLE_PERIOD_S, Reaper

TOOLCHAIN = "t" * 64
A, B, C = "a" * 64, "b" * 64, "c" * 64


def queued(jobs):
    return [ticket.id for ticket in jobs.tickets()]


def take(jobs, job_id):
    """As a worker does."""
    jobs.broker.rings.get_nowait()
    assert jobs.take_ticket(job_id)
    return jobs.claim(job_id)


def job(job_id, parent=None, backend="cpu"):
    return Job(job_id, "explain", queue_name(backend, TOOLCHAIN), {}, parent)


@pytest.fixture
def registry(tmp_path):
    made = Registry(DirectoryStore(tmp_path, durable=False), MemoryBroker())
    made.workers.announce(WorkerRecord("worker", {"cpu": TOOLCHAIN}, []))
    return made


@pytest.fixture
def jobs(registry):
    return registry.jobs


@pytest.fixture
def sweep(registry):
    reaper = Reaper(registry)
    return lambda later: reaper.sweep(time.time() + later)


def test_fifty_equal_submissions_are_one_job_for_one_worker(jobs):
    with ThreadPoolExecutor(50) as threads:
        assert sum(threads.map(lambda _: jobs.submit(job(A)), range(50))) == 1
        assert sum(held is not None for held in threads.map(jobs.claim, [A] * 50)) == 1
    assert (queued(jobs), jobs.broker.depth("")) == ([A], 1)
    assert len(list(jobs.store.list("active"))) == 1


def test_a_failure_is_not_cached(jobs):
    jobs.submit(job(A))
    jobs.fail(jobs.claim(A), CompileError("broke"))
    assert jobs.get(A).error["code"] == "compiler_failed"
    assert list(jobs.store.list("active")) == []
    assert jobs.submit(job(A))
    assert [(each.state, each.error) for each in jobs.active()] == [("queued", None)]
    jobs.cancel(A, "ada")
    assert queued(jobs) == [] and jobs.submit(job(A))
    earlier = [(each["state"], each["cancelled_by"]) for each in jobs.get(A).earlier]
    assert earlier == [("failed", None), ("cancelled", "ada")]


def test_an_expired_lease_passes_the_job_on_and_shuts_out_its_holder(jobs, sweep):
    jobs.submit(job(A))
    first = take(jobs, A)
    sweep(LEASE_S - 1)
    assert jobs.renew(first)
    sweep(LEASE_S + 1)
    second = take(jobs, A)
    assert not jobs.renew(first)
    jobs.succeed(first, "late")
    jobs.succeed(second, "in time")
    assert jobs.get(A).result == "in time"


def test_a_job_that_keeps_losing_its_worker_ends(jobs, sweep):
    jobs.submit(job(A))
    for _ in range(ATTEMPTS):
        assert take(jobs, A)
        sweep(LEASE_S + 1)
    assert "interrupted 3 times" in jobs.get(A).error["detail"]


@pytest.mark.parametrize("lost", ["post", "ring"])
def test_a_lost_message_is_sent_again_but_a_backlog_is_not(jobs, sweep, monkeypatch, lost):
    def away(*_):
        raise UnavailableError("the broker is down")

    with monkeypatch.context() as patch:
        patch.setattr(jobs.broker, lost, away)
        assert jobs.submit(job(A))
    for _ in range(5):
        sweep(5)
    assert queued(jobs) == [A] and jobs.broker.depth("") in (1, 2)


def test_an_idle_reaper_finds_in_the_end_what_the_broker_has_lost(registry, sweep):
    sweep(0)
    assert Registry(registry.store, MemoryBroker()).jobs.submit(job(A))
    for later in (1, 2, IDLE_PERIOD_S + 1):
        sweep(later)
        assert queued(registry.jobs) == []
    sweep(IDLE_PERIOD_S + 2)
    assert queued(registry.jobs) == [A]


def test_slots_go_round_projects_and_then_their_clients():
    def jobs_of(share, count):
        return [
            Job(f"{share} {n}", "", "", {}, share=share.split(), updated=n) for n in range(count)
        ]

    waiting, turns, served = (
        [*jobs_of("a x", 4), *jobs_of("a y", 2), *jobs_of("b z", 2)],
        Turns(),
        [],
    )
    while waiting:
        served.append(turns.in_order(waiting, [])[0])
        turns.serve(served[-1])
        waiting.remove(served[-1])
    order = ["a x 0", "b z 0", "a y 0", "b z 1", "a x 1", "a y 1", "a x 2", "a x 3"]
    assert [each.id for each in served] == order
    # One whose jobs are long does not get a second slot, and what has begun goes first.
    part = Job("part", "", "", {}, parent=A, share=["a", "x"])
    assert turns.in_order(served, running=jobs_of("b z", 1))[0].id == "a y 0"
    assert turns.in_order([*jobs_of("a x", 2), part], [])[0] is part


def test_a_queue_that_nobody_serves_fails_its_jobs(jobs, sweep):
    jobs.submit(job(A, backend="cuda"))
    sweep(0)
    assert jobs.get(A).state == "queued"
    sweep(7)
    assert jobs.get(A).error["detail"] == "no worker serves the cuda back end"


def test_jobs_can_be_told_to_wait_longer_for_a_worker(registry, jobs, monkeypatch):
    monkeypatch.setenv("FUSERY_WORKER_WAIT_SECONDS", "60")
    reaper, states = Reaper(registry), []
    jobs.submit(job(A, backend="cuda"))
    for later in (0, 59, 61):
        reaper.sweep(time.time() + later)
        states.append(jobs.get(A).state)
    assert states == ["queued", "queued", "failed"]


def test_the_last_child_to_end_queues_its_parent(jobs):
    jobs.submit(job(A))
    jobs.suspend(take(jobs, A), [job(B, parent=A), job(C, parent=A)], {"note": 1})
    jobs.succeed(take(jobs, B), 1)
    assert (jobs.get(A).state, jobs.get(A).progress) == ("waiting", [1, 2])
    jobs.fail(take(jobs, C), CompileError("broke"))
    assert queued(jobs) == [A]
    assert jobs.claim(A).memo == {"note": 1}


def test_the_reaper_wakes_a_parent_whose_child_never_told_it(jobs, sweep):
    jobs.submit(job(A))
    jobs.suspend(take(jobs, A), [job(B)], {})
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


def logged(registry):
    return [entry["action"] for entry in registry.audit.snapshot().select()]


@pytest.mark.parametrize("fails", [False, True])
def test_a_job_that_ends_as_it_is_cancelled_is_logged_as_it_ended(
    registry, jobs, monkeypatch, fails
):
    def end_first(*write):
        monkeypatch.undo()
        jobs.fail(held, CompileError("broke")) if fails else jobs.succeed(held, "in time")
        return jobs.store.replace(*write)

    jobs.submit(job(A))
    held = jobs.claim(A)
    monkeypatch.setattr(jobs.store, "replace", end_first)
    jobs.cancel(A, "ada")
    expected = ("failed", ["failure"]) if fails else ("done", [])
    assert (jobs.get(A).state, logged(registry)) == expected


@pytest.mark.parametrize("state", ["queued", "running", "waiting"])
def test_a_cancellation_that_dies_before_the_log_is_finished(
    registry, jobs, sweep, monkeypatch, state
):
    def die(*_):
        raise UnavailableError("the process has died")

    jobs.submit(job(A))
    held = take(jobs, A) if state != "queued" else None
    if state == "waiting":
        jobs.suspend(held, [job(B, parent=A)], {})
    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(registry.audit, "record_once", die)
        jobs.cancel(A, "ada")
    if state == "queued":
        assert jobs.claim(A) is None
    sweep(LEASE_S + 1)
    assert (jobs.get(A).state, logged(registry), jobs.active()) == ("cancelled", ["cancel"], [])


def test_events_keep_their_order_across_attempts(jobs):
    made = job(A)
    assert [jobs.emit(made, {"n": n}) for n in range(3)] == [1, 2, 3]
    assert [record["event"] for record in jobs.events(made, after=1)] == [{"n": 1}, {"n": 2}]
