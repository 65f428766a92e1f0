"""The workloads of the headline and the general suite, each on every engine."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from benchmarks import limits
from benchmarks.contest import Contest, Row, Settings, disagreement
from benchmarks.engines import ENGINES, FUSERY, RELEASE, Engines
from benchmarks.engines.exports import cache_path
from benchmarks.processes import Process
from benchmarks.workloads import WORKLOADS, Model, Workload


def rows(
    names: Iterable[str],
    engines: Engines,
    settings: Settings,
    chosen: Collection[str] = ENGINES,
    on_models: Collection[str] = ENGINES,
) -> Iterator[Row]:
    for workload in map(WORKLOADS.get, names):
        allowed = on_models if isinstance(workload, Model) else ENGINES
        yield race(
            workload, engines.of(x for x in ENGINES if x in chosen and x in allowed), settings
        )


def race(workload: Workload, engines: Mapping[str, Process], settings: Settings) -> Row:
    saved = cache_path(workload, "npz")
    expected, earlier = None, {}
    if settings.saved_peers and saved.exists():
        with np.load(saved) as stored:
            expected, earlier = stored["result"], json.loads(str(stored["seconds"]))
        engines = {FUSERY: engines[FUSERY]}

    contest = Contest(workload.name, engines, settings)
    contest.prepare("benchmarks.engines.ways:prepare", workload)
    expected = contest.check(disagreement, expected)
    row = contest.run()
    if row.fastest_peer:
        others = {name: time for name, time in row.seconds.items() if name != FUSERY}
        np.savez(saved, result=expected, seconds=json.dumps(others))
    row.seconds |= earlier
    if gain := row.over(RELEASE):
        row.notes[f"Over {RELEASE}"] = f"{gain:.2f}×"
    if expected is not None:
        row.limited_by, row.limit_seconds = limits.of(workload, expected.nbytes, settings.realtime)
    return row
