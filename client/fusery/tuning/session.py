"""Follows a search's events: answers its questions, and makes a result of the rest."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

from fusery import targets
from fusery.documents import Data
from fusery.errors import ArgumentError, CancelledError, FuseryError
from fusery.formats.artifact import Artifact
from fusery.graph import Graph, Node
from fusery.graph.control import ENDLESS, Loop
from fusery.graph.primitives import Constant
from fusery.graph.spec import INT64
from fusery.options import Options
from fusery.schedule import Schedule
from fusery.schedule.choices import OTHERS
from fusery.schedule.script import as_schedule
from fusery.schedule.source import EMPTY, TUNED
from fusery.service.calls import AddEvent, CancelJob, GetJob
from fusery.service.connection import Connected, Connection
from fusery.service.protocol import ENDED
from fusery.sizes.solving import check_range
from fusery.sizes.text import renamed
from fusery.tuning import keys
from fusery.tuning.measuring import Evaluator, Measurer
from fusery.tuning.model_bench import ModelBench
from fusery.tuning.processors import processor_for
from fusery.tuning.results import KernelResult, Trial, TuneResult
from fusery.tuning.settings import MOST_SECONDS, Settings

# Is given one kernel's trials that worked, and picks one. None keeps the default.
Selector: TypeAlias = Callable[[Sequence[Trial]], Trial | None]

_GLANCE_S = 0.1
_LOOK_EVERY = 5  # glances
MODEL_BUDGET_S = 10  # with less, a search of a whole model can confirm hardly a change


class Compiling(Connected, Protocol):
    def compile(self, graph: Graph, *, targets: Sequence[str], options: Any) -> Any: ...


def tune(
    client: Compiling,
    graph: Graph,
    budget_s: float,
    *,
    scope: str | None = None,
    inputs: Any = None,
    target: str = "host",
    schedule: Any = None,
    options: Any = None,
    evaluator: Evaluator | None = None,
    selector: Selector | None = None,
    on_event: Callable[[Data], None] | None = None,
    cancel: threading.Event | None = None,
    **how: Any,
) -> TuneResult:
    if not isinstance(graph, Graph):
        raise ArgumentError(
            f"tune takes one Graph, not {type(graph).__name__}", hint="tune each shape in turn"
        )
    if unknown := how.keys() - {"on", "concurrency", "timeout_s", "trace", "sizes"}:
        raise ArgumentError(f"tune takes no argument '{min(unknown)}'")
    target = targets.resolve(target, graph.multiplies_bytes)
    here = processor_for(target)
    settings = Settings(
        budget_s, processor=here, evaluated=evaluator is not None, scope=scope or "model", **how
    )
    script = None if schedule in (None, TUNED) else Schedule(as_schedule(schedule), client=client)
    sizes = _numbered(settings.sizes or {}, graph)
    obstacle = _obstacle(settings, target, script is not None, bool(evaluator or selector))
    insists, model = scope == "model" or inputs is not None, None
    if obstacle and insists:
        raise ArgumentError(
            f"with {obstacle}, kernels are tuned one by one, and not the whole model",
            hint="leave that out, or else leave out scope and inputs",
        )
    if not obstacle and (insists or (settings.on is None and budget_s >= MODEL_BUDGET_S)):
        [default] = client.compile(graph, targets=[target], options=options).variants
        model = _model_bench(graph, default.artifact(target), inputs, settings.sizes or {}, insists)
    settings = replace(settings, scope="model" if model else "kernels", sizes=sizes)
    if model and model.patience_s > settings.timeout_s:
        settings = replace(settings, timeout_s=min(model.patience_s, MOST_SECONDS))
    payload = vars(settings) | {
        "options": Options.of(options).to_data(),
        "schedule": script and script.source.to_data(),
        "calls": model.digest if model else "",
    }
    session = _Session(client.connection, graph, target, payload, on_event or (lambda event: None))
    session.follow(evaluator, model, cancel or threading.Event())
    selector = selector or (_lowest if evaluator else None)
    kernels = [session.outcome(kernel, selector) for kernel in session.kernels.values()]
    chosen = {each.kernel: each.choices for each in kernels if each.choices != each.default}
    if session.is_whole:
        choices = kernels[0].choices
        tuned = Schedule(EMPTY, client=client).for_kernels(
            keys.knobs_in(choices), target, keys.decisions_in(choices)
        )
    elif script is None:
        tuned = Schedule(EMPTY, client=client).for_kernels(chosen, target)
    else:
        others = {OTHERS: kernels[0].default} if kernels else {}  # none, if it was cancelled
        tuned = script.for_kernels(others | chosen)
    trials = [Trial.from_data(data) for _, data in sorted(session.trials.items())]
    return TuneResult(
        tuned,
        kernels,
        trials,
        session.cancelled,
        session.task.id,
        not evaluator,
        "model" if session.is_whole else "kernels",
    )


def _obstacle(settings: Settings, target: str, has_script: bool, has_judge: bool) -> str | None:
    """What rules out a search of the whole model, if anything does."""
    obstacles = {
        'scope="kernels"': settings.scope == "kernels",
        "a GPU target": targets.backend(target) != "cpu",
        "a target that does not run here": settings.processor is None,
        'on="worker"': settings.on == "worker",
        "a script": has_script,
        "an evaluator or a selector": has_judge,
        "trace": settings.trace,
    }
    return next((name for name, holds in obstacles.items() if holds), None)


def _model_bench(
    graph: Graph, default: Artifact, inputs: Any, sizes: Mapping[str, int], insists: bool
) -> ModelBench | None:
    """None if the model does not run on made-up inputs, though its kernels still can."""
    if inputs is not None and sizes:
        raise ArgumentError("the inputs have their own sizes", hint="give inputs or sizes")
    try:
        if not insists and any(map(_may_not_end, graph.every_node)):
            raise ArgumentError("a loop might never end")
        return ModelBench(graph, default, inputs, sizes)
    except FuseryError as error:
        if inputs is None:
            error.hint = "it was given made-up inputs, so pass real ones"
        if insists:
            raise
        message = f"tuning kernels one by one, since on made-up inputs {error.message}; pass inputs"
        warnings.warn(message, stacklevel=4)
        return None


def _may_not_end(node: Node) -> bool:
    return isinstance(node.op, Loop) and node.operands[0].op == Constant.of(ENDLESS, INT64)


def _numbered(sizes: Mapping[str, int], graph: Graph) -> dict[str, int]:
    """The sizes to time at, under the names that a service knows."""
    dims = {dim.name: dim for dim in graph.dims}
    for name, value in sizes.items():
        if name not in dims:
            hint = f"its dims are {', '.join(dims)}" if dims else "leave out sizes"
            raise ArgumentError(f"the graph has no open size {name!r:.60}", hint=hint)
        check_range(dims[name], value, "the sizes to tune at")
    return {graph.numbered_dims[dims[name]].name: value for name, value in sizes.items()}


def _selected(selector: Selector, trials: Sequence[Data]) -> Data | None:
    worked = {trial["digest"]: trial for trial in trials if trial["status"] == "ok"}
    picked = selector([Trial.from_data(trial) for trial in worked.values()])
    if picked is not None and getattr(picked, "digest", None) not in worked:
        raise ArgumentError("a selector returns one of the trials that it is given, or None")
    return worked[picked.digest] if picked else None


def _lowest(trials: Sequence[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.score or 0)


class _Session:
    def __init__(
        self,
        connection: Connection,
        graph: Graph,
        target: str,
        payload: Data,
        tell: Callable[[Data], None],
    ) -> None:
        self.task = connection.start("tune", payload, graph, target)
        self.service, self.tell = connection, tell
        self._names = {new: own for own, new in graph.numbered_dims.items()}
        self.kernels: dict[str, Data] = {}
        self.trials: dict[int, Data] = {}
        self.cancelled = self.is_whole = False
        self._stopped, self._over = threading.Event(), threading.Event()

    def follow(
        self, evaluator: Evaluator | None, model: ModelBench | None, cancel: threading.Event
    ) -> None:
        watcher = threading.Thread(target=self._watch, args=(cancel,), daemon=True)
        watcher.start()
        measurer = Measurer(self.service, evaluator, model, self._stopped)
        try:
            if cancel.is_set():
                self._cancel()
            for event in self.task.events():
                if event.get("type") != "question":
                    self._note(event)
                elif not self._stopped.is_set():
                    answer = {"type": "answer", "answers": event["id"], **measurer.answer(event)}
                    self.service.ask(AddEvent(self.task.id, answer))
                if cancel.is_set() and not self._stopped.is_set():
                    self._cancel()
            self.task.wait()
        except CancelledError:
            self._close_books()
        except BaseException:
            self._cancel()
            raise
        finally:
            self._over.set()

    def outcome(self, kernel: Data, selector: Selector | None) -> KernelResult:
        name, best = kernel["kernel"], kernel["best"]
        fresh = [t for t in self.trials.values() if t["kernel"] == name and t["status"] == "ok"]
        if selector and fresh:
            earlier = [trial | {"kernel": name, "index": None} for trial in kernel["earlier"]]
            best = _selected(selector, [*earlier, *fresh])
        choices, before, after = kernel["default"], None, None
        if winner := best or next(iter(fresh), None):
            choices, after = winner["choices"], winner["value"]
            # The default's time in the winner's own race, where there was one.
            before = winner["metadata"].get("default_seconds", (fresh or [winner])[0]["value"])
        if choices == kernel["default"]:  # whatever came of its race with itself
            after = before
        described = name, kernel["label"], kernel["launches"], kernel["default"]
        return KernelResult(*described, choices, before, after, kernel.get("exhausted", False))

    def _note(self, event: Data) -> None:
        match event.get("type"):
            case "answer":
                return
            case "search_start":
                self.is_whole = event.get("scope") == "model"
                for kernel in event["kernels"]:
                    kernel["label"] = renamed(kernel["label"], self._names)
                self.kernels = {kernel["kernel"]: dict(kernel) for kernel in event["kernels"]}
            case "kernel_stop":
                self.kernels[event["kernel"]] |= event
            case "candidate_start" | "candidate_stop":
                self.trials[event["index"]] = event
        self.tell(event)

    def _close_books(self) -> None:
        """A cancelled job says no more, so the events that end what it began come from us."""
        self.cancelled = True
        running = [trial for trial in self.trials.values() if trial["status"] == "running"]
        events = [trial | {"type": "candidate_stop", "status": "cancelled"} for trial in running]
        events.append(
            {"type": "search_stop", "status": "cancelled", "candidates": len(self.trials)}
        )
        for event in events:
            self.service.ask(AddEvent(self.task.id, event))
            self._note(event)

    def _cancel(self) -> None:
        self._stopped.set()
        with suppress(FuseryError):
            self.service.ask(CancelJob(self.task.id))

    def _watch(self, cancel: threading.Event) -> None:
        """Pass on a cancellation, the caller's or anyone's, while the other thread is busy."""
        glances, look = 0, GetJob(self.task.id)
        while not self._over.wait(_GLANCE_S):
            if cancel.is_set():
                self._cancel()
                return
            glances += 1
            with suppress(FuseryError):
                if glances % _LOOK_EVERY == 0 and self.service.ask(look)["state"] in ENDED:
                    self._stopped.set()
                    return
