"""A build's service dies at each of its writes in turn, broker and all, and another carries on."""

import itertools
import threading
import time
from contextlib import suppress

import pytest

from fusery.errors import UnavailableError
from fusery_registry.actor import Actor
from fusery_registry.desk import Desk
from fusery_registry.jobs import LEASE_S
from fusery_registry.reaper import Reaper
from fusery_registry.registry import Registry
from fusery_registry.release_desk import ReleaseDesk
from fusery_registry.stores import MemoryStore
from fusery_workers.sandbox.messages import dumps
from fusery_workers.worker import Worker, advertise, compiler_sandbox
from tests.networks import branches
from tests.registry.test_jobs import ListBroker

REQUEST = {"graphs": [branches([3, 5]).to_data()], "targets": ["x86-64-v2"]}


class Mortal:
    """A store that takes so many writes, and no more. The last one may land unacknowledged."""

    def __init__(self, store, writes, last_lands):
        self._store, self._left, self._last_lands = store, writes, last_lands
        self._lock = threading.Lock()

    @property
    def died(self):
        return self._left < 0

    def __getattr__(self, name):
        method = getattr(self._store, name)

        def write(*arguments):
            with self._lock:
                self._left -= 1
                if self._left == -1 and self._last_lands:
                    method(*arguments)
                if self.died:
                    raise UnavailableError("the process has died")
                return method(*arguments)

        return write if name in ("put", "create", "swap", "delete", "mark") else method


class Remembering:
    """The real compiler, which is spared the repeats."""

    def __init__(self):
        self.sandbox, self._answers = compiler_sandbox(), {}

    def call(self, call, *how):
        question = dumps(vars(call))
        if question not in self._answers:
            self._answers[question] = self.sandbox.call(call, *how)
        return self._answers[question]


@pytest.fixture(scope="module")
def compiler():
    made = Remembering()
    yield made
    made.sandbox.close()


def work(registry, compiler):
    worker = Worker(registry, compiler, slots=1)  # so `take` returns when the job has been run
    while registry.jobs.broker:
        worker.take(registry.jobs.broker.pop(0))


@pytest.mark.parametrize("last_lands", [False, True])
def test_a_build_survives_a_death_at_any_write(compiler, last_lands):
    for writes in itertools.count():
        store, accepted = MemoryStore(), None
        after = Registry(store, ListBroker())
        after.roster.announce(advertise(["cpu"]))
        before = Registry(mortal := Mortal(store, writes, last_lands), ListBroker())
        with suppress(UnavailableError):
            accepted = Desk(before).submit_build(REQUEST)
        work(before, compiler)

        desk, reaper = Desk(after, remember_s=0), Reaper(after, depth=lambda queue: 0)
        auditor = ReleaseDesk(after, Actor())
        assert auditor.verify({})["problems"] == [], writes
        accepted = accepted or desk.submit_build(REQUEST)
        for _ in range(2):  # one to end the leases, and one to wake a parent
            reaper.sweep(time.time() + LEASE_S + 1)
            work(after, compiler)
        report = desk.build(accepted["id"])
        assert report["state"] == "done", (writes, report)
        assert list(after.jobs.active(abandoned_s=0)) == list(store.list("active")) == []
        assert auditor.history({"build": accepted["id"]})["entries"], writes
        assert auditor.verify({})["problems"] == [], writes
        if not mortal.died:
            break
    assert writes > 30
