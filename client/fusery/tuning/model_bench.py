"""Checks and times builds of a whole model, with its weights, launch by launch."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from fusery import runtime
from fusery.documents import Data, canonical_json, digest
from fusery.errors import ArgumentError, FuseryError, WrongResultError
from fusery.formats.artifact import Artifact
from fusery.graph import Graph
from fusery.graph.spec import Array, kind_of
from fusery.runtime.profile import made_up
from fusery.runtime.signature import Signature
from fusery.tuning.bench import in_turns, verdict
from fusery.tuning.sample import distance

Calls: TypeAlias = list[list[Any]]  # each with a value for every port

_TURN_S = 0.01
_TICK_S = 1e-9  # of the runtime's clock, and the least that anything is said to take
_ROUNDS, _THOROUGH_ROUNDS = 5, 12  # at the least
_MOST_PASSES = 40  # over the calls: a trial has the time for so many, whatever its timeout
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2  # of an output's largest value
_OTHER_SCALES = (1 / 6, 3)


class ModelBench:
    """`inputs` are the calls to time, as `tune` takes them, or None for made-up ones."""

    def __init__(
        self, graph: Graph, default: Artifact, inputs: Any, sizes: Mapping[str, int]
    ) -> None:
        self._binding = graph.binding
        lacking = [x for x in graph.binding.inputs if x.weight and x.name not in graph.weights]
        self._weights = {port.name: made_up(port.spec) for port in lacking} | graph.weights
        self._default = self._base = program = runtime.load(default, self._binding, self._weights)
        if inputs is None:
            self._calls, *self._elsewhere = _made_up_calls(program, sizes)
        else:
            signature = Signature(self._binding, self._weights.keys())
            self._calls, self._elsewhere = _given_calls(signature, inputs), []
        started = time.perf_counter()
        self._expected = self._results(program)
        self.patience_s = _MOST_PASSES * (time.perf_counter() - started)  # for one trial

    @property
    def digest(self) -> str:
        """Of the shapes that it times."""
        return digest(canonical_json([[np.shape(x) for x in values] for values in self._calls]))

    def judge(
        self, code: Artifact, base: Artifact, parts: Data, seconds: float, thorough: bool
    ) -> Data:
        """The verdict on a build against another, and on each of its `parts`.

        A part is some launches of each. A thorough race is longer, and run at other sizes too.
        """
        try:
            rival = self._loaded(base)
            self._base = self._base if rival is self._default else rival
            program = self._loaded(code)
            for results in zip(self._results(program), self._expected, strict=True):
                _compare(*results)
            race = partial(_race, program, rival, parts)
            main = race(self._calls, seconds, _THOROUGH_ROUNDS if thorough else _ROUNDS)
            others = [race(calls, seconds / 4, _ROUNDS) for calls in self._elsewhere if thorough]
        except FuseryError as error:
            return {"status": "failed", "error": error.to_problem()}
        for own, *elsewhere in zip(
            *([x, *x["metadata"]["parts"].values()] for x in (main, *others))
        ):
            own["metadata"]["elsewhere"] = max((each["score"] for each in elsewhere), default=0)
        return main

    def _loaded(self, artifact: Artifact) -> runtime.Program:
        """Builds that share their prepared weights also find them in the same caches."""
        prepared = None
        for known in (self._default, self._base):
            if known.manifest.blobs == artifact.manifest.blobs:
                return known
            if known.manifest.prepare_digest == artifact.manifest.prepare_digest:
                prepared = known.prepared
        return runtime.load(artifact, self._binding, self._weights, prepared)

    def _results(self, program: runtime.Program) -> list[Array]:
        results = [program.timed(values)()[0] for values in self._calls]
        return [x for each in results for x in (each if isinstance(each, tuple) else [each])]


def _given_calls(signature: Signature, inputs: Any) -> Calls:
    calls = inputs if isinstance(inputs, list) else [inputs]
    if not calls or not all(isinstance(call, Mapping | tuple) for call in calls):
        raise ArgumentError(
            "inputs are a dict by name or a tuple of arguments, or a list of several such calls",
            hint="write inputs=(x,) for one array",
        )
    return [signature.bind(x, {}) if isinstance(x, tuple) else signature.bind((), x) for x in calls]


def _made_up_calls(program: runtime.Program, sizes: Mapping[str, int]) -> Iterator[Calls]:
    """At the given or usual sizes, and then at smaller and larger ones, if it runs at those."""
    values = list(program.made_up_inputs(sizes).values())
    yield [values]
    dims = program.dims_for([x.shape for x in values]) or {}
    for scale in _OTHER_SCALES if dims else ():
        scaled = {d.name: min(max(int(n * scale) + 1, d.min), d.max) for d, n in dims.items()}
        with suppress(FuseryError):
            values = list(program.made_up_inputs(scaled).values())
            program.timed(values)()
            yield [values]


def _compare(result: Array, expected: Array) -> None:
    if result.shape != expected.shape:
        raise WrongResultError(f"an output has the shape {result.shape}, not {expected.shape}")
    if expected.dtype.kind == "c":
        result, expected = (np.stack([x.real, x.imag]) for x in (result, expected))
    slack = 0.0
    if kind_of(expected.dtype) == "f":
        magnitudes = np.abs(expected.astype(np.float64))
        share = _TOLERANCE if expected.itemsize > 2 else _HALF_TOLERANCE
        slack = share * magnitudes.max(initial=0, where=np.isfinite(magnitudes))
    if not np.array_equal(result, expected) and (worst := distance(result, expected).max()) > slack:
        raise WrongResultError(f"an output differs from the default build's by {worst:.3g}")


def _race(
    own: runtime.Program,
    base: runtime.Program,
    parts: Data,
    calls: Calls,
    seconds: float,
    rounds: int,
) -> Data:
    turns = in_turns([_turn_of(own, calls), _turn_of(base, calls)], seconds, rounds)
    ours, theirs = map(np.array, turns)  # [rounds, launches]
    times = {k: (ours[:, x["own"]].sum(1), theirs[:, x["base"]].sum(1)) for k, x in parts.items()}
    # What nothing has changed shows how much luckier one build was, as with its pages of memory.
    now, usual = (
        x.sum(1) - sum(each[i] for each in times.values()) for i, x in enumerate((ours, theirs))
    )
    luck = usual / now if usual.sum() > theirs.sum() / 4 else np.ones(1)
    luck /= min(np.median(luck), 1)  # or a change would gain by slowing the others down
    outcome = verdict(*(x.sum(1).clip(_TICK_S).tolist() for x in (ours, theirs)))
    outcome["metadata"] |= {
        "parts": {key: verdict((a * luck).tolist(), b.tolist()) for key, (a, b) in times.items()},
        "launches": np.median(ours, axis=0).tolist(),
    }
    return outcome


def _turn_of(program: runtime.Program, calls: Calls) -> Callable[[], Array]:
    """A function that gives the seconds of each launch, on average over the calls."""
    timed = [program.timed(values) for values in calls]
    launches = [i for i, step in enumerate(program.manifest.run) if step.kernel]

    def turn() -> Array:
        deadline, passes = time.perf_counter() + _TURN_S, list[Array]()
        while not passes or time.perf_counter() < deadline:
            passes.append(np.mean([call()[1][launches] for call in timed], axis=0))
        seconds: Array = np.median(passes[1:] or passes, axis=0).clip(1) * _TICK_S
        return seconds

    return turn
