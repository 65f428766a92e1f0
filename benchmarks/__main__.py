"""Time Fusery beside its peers.

quick     every figure of the README beside its goal, some from a fixed sample (the default)
full      the same from every row of every suite
headline, general, or the names of their workloads, with patterns such as 'matmul*'

Each engine has a process of its own, on the same cores (choose them with `taskset`). The exit
status is 1 if Fusery fails on a workload or disagrees with its peers.
"""

import argparse
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import command, figures, report
from benchmarks.contest import Row, Settings
from benchmarks.engines import ENGINES, FUSERY, Engines
from benchmarks.figures import PARTS, Part
from benchmarks.workloads import SUITES, WORKLOADS

WHOLE = ("quick", "full")


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = command.Parser("benchmarks", __doc__)
    add = parser.add_argument

    def add_list(option: str, choices: list[str], what: str) -> None:
        def chosen(text: str) -> list[str]:
            return parser.matching(text.split(","), choices)

        add(option, type=chosen, help=f"{what}: some of {','.join(choices)}")

    add("workloads", nargs="*", default=["quick"], metavar="NAME")
    add_list("--parts", list(PARTS), "of quick or full")
    add_list("--engines", list(ENGINES), "of headline and general")
    add_list("--model-engines", list(ENGINES), "of those, the ones that race on models too")
    add("--compile-seconds", type=float, help="after which an engine fails")
    add(
        "--saved-peers",
        action="store_true",
        help="time only Fusery where the peers have been timed before: quick, but not to publish",
    )
    add("--output", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    options = parser.read(words)

    whole = len(options.workloads) == 1 and options.workloads[0] in WHOLE
    options.suite = options.workloads[0] if whole else None
    if not whole:
        options.workloads = parser.matching(options.workloads, [*SUITES, *WORKLOADS])
    if options.parts and not whole:
        parser.error("--parts chooses from quick or full")
    chosen = options.engines or ENGINES, options.model_engines or ENGINES
    if options.saved_peers and not all(FUSERY in each for each in chosen):
        parser.error("--saved-peers needs fusery among the engines")
    return options


def select(options: argparse.Namespace) -> dict[str, Part]:
    parts = {name: PARTS[name] for name in options.parts or PARTS}
    if options.suite == "quick":
        parts = {name: part.sampled() for name, part in parts.items()}
    elif not options.suite:
        named = set(options.workloads)
        chosen = {x: [n for n in PARTS[x].names if named & {x, n}] for x in SUITES}
        parts = {x: replace(PARTS[x], names=names) for x, names in chosen.items() if names}
    given = {"chosen": options.engines, "on_models": options.model_engines}
    given = {keyword: engines for keyword, engines in given.items() if engines}
    for name in parts.keys() & SUITES:
        parts[name] = replace(parts[name], rows=partial(parts[name].rows, **given))
    return parts


def main(words: list[str] | None = None) -> int:
    options, start = parse(words), time.monotonic()
    machine = report.Machine.measure(options.realtime)
    results: dict[str, list[Row]] = {}
    timings: dict[str, Settings] = {}
    with Engines() as engines:
        for name, part in select(options).items():
            if name not in SUITES:  # which use the same engines in the same way
                engines.close()
            print(f"{name}, after {time.monotonic() - start:.0f} s", file=sys.stderr)
            timings[name] = command.settings_of(options, part.settings)
            results[name] = command.collect(part.rows(part.names, engines, timings[name]))
            ending = figures.text(results, options.suite == "quick") if options.suite else ""
            text = report.write(options.output, results, machine, timings, ending)
    print(text)
    seconds = time.monotonic() - start
    print(f"{seconds:.0f} s. The tables, data and charts are in {options.output}", file=sys.stderr)
    return command.status(row for rows in results.values() for row in rows)


if __name__ == "__main__":
    sys.exit(main())
