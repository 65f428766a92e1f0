"""Time Fusery beside its peers: python -m benchmarks [headline | general | WORKLOAD ...]

Each engine has a process of its own, on the same cores (choose them with `taskset`). The exit
status is 1 if Fusery fails on a workload or disagrees with its peers.
"""

import argparse
import fnmatch
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report
from benchmarks.engines import ENGINES, FUSERY
from benchmarks.processes import Process
from benchmarks.race import Settings, race
from benchmarks.stopwatch import realtime_is_permitted
from benchmarks.workloads import SUITES, WORKLOADS, Workload

# These would tie OpenBLAS to another processor's kernels, or one engine to fewer cores.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "FUSERY_THREADS")
UNSET += ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"Workloads: {', '.join(WORKLOADS)}."
    )
    add = parser.add_argument
    add("workloads", nargs="*", default=list(SUITES), help="suites, names or patterns: 'matmul*'")
    add("--engines", default=",".join(ENGINES), help="some of: %(default)s")
    add("--rounds", type=int, default=Settings.rounds, help="turns that each engine takes")
    add("--round-seconds", type=float, default=Settings.round_seconds)
    add("--compile-seconds", type=float, default=Settings.compile_seconds, help="then it fails")
    add("--realtime", action="store_true", help="time at real-time priority (Linux, as root)")
    add(
        "--saved-peers",
        action="store_true",
        help="time only Fusery where the peers have been timed before: quick, but not to publish",
    )
    add("--output", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    arguments = parser.parse_args(words)

    arguments.engines = arguments.engines.split(",")
    if unknown := set(arguments.engines) - set(ENGINES):
        parser.error(f"no engine {', '.join(unknown)}: choose from {', '.join(ENGINES)}")
    if arguments.saved_peers and FUSERY not in arguments.engines:
        parser.error("--saved-peers needs fusery among the engines")
    if arguments.realtime and not realtime_is_permitted():
        parser.error("--realtime needs Linux, and root or `ulimit -r 10`")
    for pattern in arguments.workloads:
        if not select([pattern]):
            parser.error(f"no workload matches {pattern}: see --help")
    return arguments


def select(patterns: list[str]) -> dict[str, list[Workload]]:
    chosen: dict[str, list[Workload]] = {}
    for suite, workloads in SUITES.items():
        for workload in workloads:
            if suite in patterns or any(fnmatch.fnmatch(workload.name, p) for p in patterns):
                chosen.setdefault(suite, []).append(workload)
    return chosen


def main(words: list[str] | None = None) -> int:
    arguments = parse(words)
    settings = Settings(**{name: getattr(arguments, name) for name in vars(Settings())})
    for name in UNSET:
        os.environ.pop(name, None)

    suites = {}
    with ExitStack() as stack:
        engines = {n: stack.enter_context(Process()) for n in ENGINES if n in arguments.engines}
        for suite, workloads in select(arguments.workloads).items():
            for workload in workloads:
                row = race(workload, engines, settings)
                print(report.one_line(row), file=sys.stderr)
                suites.setdefault(suite, []).append(row)
    machine = report.Machine.measure(settings.realtime)
    print(report.write(arguments.output, suites, machine, settings))
    print(f"The table, the data and the charts are in {arguments.output}", file=sys.stderr)
    return int(any(FUSERY in row.problems for rows in suites.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
