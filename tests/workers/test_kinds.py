"""A new kind of job takes a handler and a line in the table, and no other code."""

import pytest

import fusery as fy
from fusery.errors import CancelledError, CompileError, UnsupportedError, WaitError
from fusery_workers.kinds import KINDS, building
from fusery_workers.run import Kind, Suspend
from tests.networks import affine


def total(run):
    if run.job.memo is None:
        run.registry.jobs.emit(run.job, {"stage": "split"})
        return Suspend([run.child("square", {"n": n}) for n in run.payload["numbers"]], {})
    run.registry.jobs.emit(run.job, {"stage": "join"})
    return sum(child.result for child in run.children())


def refuse(run):
    assert fy.Graph.from_json(run.graph(run.payload["graph"])).hash == affine(3).hash
    raise UnsupportedError("cannot do that", where="node #2")


def give_up(run):
    raise WaitError("nobody answers", hint="ask again")


@pytest.fixture
def client(tmp_path, monkeypatch):
    handlers = {
        "total": total,
        "square": lambda run: run.payload["n"] ** 2,
        "refuse": refuse,
        "give_up": give_up,
        "stumble": lambda run: run.payload["absent"],
        "linger": lambda run: run.stopped.wait(),
    }
    for name, handler in handlers.items():
        monkeypatch.setitem(KINDS, name, Kind(handler, public=True))
    return fy.Client(cache_dir=tmp_path)


def test_a_job_fans_out_and_reports_events(client):
    task = client.connection.start("total", {"numbers": list(range(100))})
    assert list(task.events()) == [{"stage": "split"}, {"stage": "join"}]
    assert task.wait() == 328350


@pytest.mark.parametrize(("kernels", "slots"), [(2, 2), (11, 2), (81, 2), (81, 16), (249, 1)])
def test_batches_hold_every_kernel_once_and_shrink_so_that_slots_end_together(kernels, slots):
    batches = list(building._split(list(range(kernels)), slots))
    sizes = list(map(len, batches))
    assert sorted(kernel for batch in batches for kernel in batch) == list(range(kernels))
    assert sizes == sorted(sizes, reverse=True) and sizes[0] <= 16
    assert sizes[-slots:] == [1] * slots


def test_an_error_names_the_users_line(client):
    with pytest.raises(UnsupportedError, match=r"networks\.py:\d+: cannot do that"):
        client.connection.start("refuse", {}, affine(3)).wait()


def test_an_error_that_is_also_an_oserror_is_not_taken_for_the_workers(client):
    with pytest.raises(WaitError, match="ask again"):
        client.connection.start("give_up", {}).wait()


def test_a_fault_in_a_handler_fails_its_job_alone(client):
    with pytest.raises(CompileError, match="KeyError"):
        client.connection.start("stumble", {}).wait()
    assert client.connection.start("square", {"n": 3}).wait() == 9


def test_a_wait_can_time_out_and_a_job_be_cancelled(client):
    task = client.connection.start("linger", {})
    with pytest.raises(WaitError):
        task.wait(0.05)
    task.cancel()
    with pytest.raises(CancelledError):
        task.wait()
