"""A worker's process: a Celery consumer that feeds a `Worker`, and its heartbeat."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from celery.worker.consumer import Consumer

from fusery.errors import UnavailableError
from fusery_registry.deployment import Deployment
from fusery_registry.jobs.broker import TASK
from fusery_registry.settings import Settings
from fusery_workers.worker import Worker, compiler_sandbox, describe_worker

HEARTBEAT_S = 1.5
_DRAIN_S = 5.0

log = logging.getLogger("fusery.worker")


class _PromptConsumer(Consumer):  # type: ignore[misc]
    """Tries a broker that is away every second. Celery's own pauses grow to half a minute."""

    def ensure_connected(self, connection: Any) -> Any:
        def note(error: Exception, pause: float) -> None:
            log.warning("cannot reach the broker: %s", error)

        return connection.ensure_connection(note, interval_start=1, interval_step=0)


class Daemon:
    def __init__(self, settings: Settings, backends: Sequence[str] | None, slots: int) -> None:
        self.deployment = Deployment(settings)
        self.record = replace(describe_worker(backends), slots=slots)
        self.worker = Worker(self.deployment.registry, compiler_sandbox(), slots)
        self.stopping = threading.Event()
        self._warm = threading.Event()

    def stop_with_stdin(self) -> None:
        """`fusery serve` holds the other end, so this worker cannot outlive it."""

        def watch() -> None:
            sys.stdin.buffer.raw.read()  # type: ignore[union-attr]
            self.stopping.set()

        threading.Thread(target=watch, daemon=True).start()

    def run(self, alive_file: Path | None = None) -> None:
        """Serve until SIGTERM or SIGINT, and touch the file at each heartbeat once ready."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.stopping.set())
        self._announce("starting")
        consumer = threading.Thread(target=self._consume, name="consumer", daemon=True)
        consumer.start()
        self.deployment.reaper.start()
        while consumer.is_alive() and not self.stopping.is_set():
            self._beat()
            if alive_file and self._warm.is_set():
                with suppress(OSError):  # the health check then fails, as it should
                    alive_file.touch()
            (self.stopping if self._warm.is_set() else self._warm).wait(HEARTBEAT_S)
        with suppress(UnavailableError):
            self._beat()
            self.worker.drain(_DRAIN_S)
            self._announce("stopped")
        self.worker.sandbox.close()
        if not self.stopping.is_set():
            raise UnavailableError("the worker can no longer read its queues")

    def _beat(self) -> None:
        try:
            self.worker.renew_leases()
            self._announce("ready" if self._warm.is_set() else "starting")
        except UnavailableError as error:
            log.warning("%s", error.message)

    def _announce(self, state: str) -> None:
        record = replace(self.record, state=state, seen=time.time(), runs=self.worker.totals())
        self.deployment.registry.workers.announce(record)

    def _consume(self) -> None:
        app = self.deployment.broker.app
        app.set_current()  # for this thread, in which the solo pool looks tasks up
        app.task(name=TASK, lazy=False, shared=False, typing=False)(self.worker.take)
        # The solo pool only hands jobs to the worker's slots, and the sandbox has the processes.
        controller = app.WorkController(
            pool_cls="solo",
            concurrency=1,
            consumer_cls=_PromptConsumer,
            queues=self.record.queues,
            hostname=self.record.id,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
            ready_callback=lambda consumer: self._warm_up(),
        )
        controller.start()

    def _warm_up(self) -> None:
        self.worker.sandbox.start()
        log.info("serving %s", ", ".join(self.record.queues))
        self._warm.set()
