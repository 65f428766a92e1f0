"""What the suites' command lines share."""

import argparse
import fnmatch
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from benchmarks import report
from benchmarks.contest import Row, Settings
from benchmarks.engines import FUSERY, Engines
from benchmarks.stopwatch import realtime_is_permitted

# These would tie OpenBLAS to another processor's kernels, or one engine to fewer cores.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "FUSERY_THREADS")
UNSET += ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

Rows = Callable[[Sequence[str], Engines, Settings], Iterator[Row]]


class Parser(argparse.ArgumentParser):
    """Takes the options of the timing, and if there are `names`, patterns that choose some."""

    def __init__(self, module: str, description: str | None, names: Iterable[str] = ()) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(f"python -m {module}", description=description, formatter_class=formatter)
        self.names = list(names)
        if self.names:
            listed = f"or patterns: {', '.join(self.names)}"
            self.add_argument("names", nargs="*", default=["*"], metavar="NAME", help=listed)
        self.add_argument("--rounds", type=positive, help="turns that each engine takes")
        self.add_argument("--round-seconds", type=float)
        self.add_argument("--realtime", action="store_true", help="time at real-time priority")

    def read(self, words: list[str] | None = None) -> argparse.Namespace:
        """Parse, and clear the environment of what would make a race unfair."""
        options = self.parse_args(words)
        if options.realtime and not realtime_is_permitted():
            self.error("--realtime needs Linux, and root or `ulimit -r 10`")
        if self.names:
            options.names = self.matching(options.names, self.names)
        for name in UNSET:
            os.environ.pop(name, None)
        return options

    def matching(self, patterns: Sequence[str], names: Sequence[str]) -> list[str]:
        for pattern in patterns:
            if not fnmatch.filter(names, pattern):
                self.error(f"nothing matches {pattern}: choose from {', '.join(names)}")
        return [name for name in names if any(fnmatch.fnmatch(name, x) for x in patterns)]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def settings_of(options: argparse.Namespace, usual: Settings) -> Settings:
    given = {name: getattr(options, name, None) for name in vars(usual)}
    return replace(usual, **{name: value for name, value in given.items() if value is not None})


def collect(rows: Iterator[Row]) -> list[Row]:
    """With a line for each as it comes. A suite that breaks off keeps the rows that it has."""
    found = []
    try:
        for row in rows:
            print(report.one_line(row), file=sys.stderr, flush=True)
            found.append(row)
    except (Exception, SystemExit) as error:
        traceback.print_exception(error)
        found.append(Row("the rest", problems={FUSERY: f"the suite broke off: {error}"}))
    return found


def run(rows: Rows, options: argparse.Namespace, usual: Settings) -> int:
    """Race the chosen names, and print their table. Gives the exit status."""
    with Engines() as engines:
        found = collect(rows(options.names, engines, settings_of(options, usual)))
    print(report.heading(), report.table(found), *report.summary(found), sep="\n\n")
    return status(found)


def status(rows: Iterable[Row]) -> int:
    return int(any(FUSERY in row.problems for row in rows))
