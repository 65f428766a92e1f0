"""The results, as Markdown, as JSON and as a chart."""

import json
import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks import limits
from benchmarks.contest import Row, Settings, geometric_mean
from benchmarks.engines import ENGINES, FUSERY, cores, title
from benchmarks.engines.exports import versions
from benchmarks.workloads import SUITES

WORKING_SETS_MIB = (0.5, 8, 16, 48, 256)


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    flops: float
    bandwidths: dict[float, float]  # bytes a second, by MiB of working set
    versions: dict[str, str]

    @classmethod
    def measure(cls, realtime: bool) -> "Machine":
        bandwidths = {n: limits.bandwidth(int(n * 2**20), realtime) for n in WORKING_SETS_MIB}
        return cls(processor(), cores(), limits.peak_flops(realtime), bandwidths, versions())


def processor() -> str:
    description = Path("/proc/cpuinfo")
    name = re.search(
        r"model name\s*: (.*)", description.read_text() if description.exists() else ""
    )
    return name[1] if name else platform.machine()


def heading() -> str:
    return f"{cores()} cores of {processor()}. Milliseconds a call, a request or a token."


def write(
    folder: Path,
    suites: dict[str, list[Row]],
    machine: Machine,
    settings: dict[str, Settings],
    ending: str = "",
) -> str:
    """Writes results.md, results.json and SUITE.svg, and gives the Markdown."""
    from benchmarks.chart import draw

    folder.mkdir(parents=True, exist_ok=True)
    data = {
        "version": 2,
        "machine": asdict(machine),
        "settings": {name: asdict(each) for name, each in settings.items()},
        "suites": {
            name: [asdict(row) | {"speedup": row.speedup} for row in rows]
            for name, rows in suites.items()
        },
    }
    (folder / "results.json").write_text(json.dumps(data, indent=2) + "\n")
    parts = [_describe(machine)]
    if any(each.saved_peers for each in settings.values()):
        parts.append("**Not for publication: the peers' times are from an earlier run.**")
    for name, rows in suites.items():
        parts += [f"## {name.capitalize()}", table(rows), *summary(rows)]
    name, rows = list(suites.items())[-1]  # the others were drawn when they were the last
    if name in SUITES and any(row.speedup for row in rows):
        draw(rows, folder / f"{name}.svg")
    text = "\n\n".join(filter(None, [*parts, ending])) + "\n"
    (folder / "results.md").write_text(text)
    return text


def table(rows: list[Row]) -> str:
    """Milliseconds, with the share of the machine's limit that each reaches if that is known."""
    present = dict.fromkeys(engine for row in rows for engine in [*row.seconds, *row.problems])
    engines = [name for name in dict.fromkeys([FUSERY, *ENGINES, *present]) if name in present]
    notes = [row.notes | _limit(row) for row in rows]
    columns = list(dict.fromkeys(column for each in notes for column in each))
    lines = [
        [
            row.workload,
            f"{row.speedup:.2f}×" if row.speedup else "",
            *(_cell(row, engine) for engine in engines),
            *(own.get(column, "") for column in columns),
        ]
        for row, own in zip(rows, notes)
    ]
    return markdown(["Workload", "Speed-up", *map(title, engines), *columns], lines)


def markdown(titles: list[str], lines: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(titles) - 1)
    return "\n".join(f"| {' | '.join(line)} |" for line in (titles, rule, *lines))


def one_line(row: Row) -> str:
    times = sorted(row.seconds.items(), key=lambda item: item[1])
    parts = [f"{name} {milliseconds(seconds)}" for name, seconds in times]
    parts += [f"{name} FAILED" for name in row.problems]
    speedup = f"{row.speedup:.2f}×" if row.speedup else ""
    return f"{row.workload:20} {speedup:>6}  {', '.join(parts)}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def _cell(row: Row, engine: str) -> str:
    if engine not in row.seconds:
        return "failed" if engine in row.problems else ""
    seconds = row.seconds[engine]
    time = milliseconds(seconds)
    if seconds == min(row.seconds.values()):
        time = f"**{time}**"
    return f"{time} ({row.limit_seconds / seconds:.0%})" if row.limited_by else time


def _limit(row: Row) -> dict[str, str]:
    text = f"{milliseconds(row.limit_seconds)}, {row.limited_by}"
    return {"Limit": text} if row.limited_by else {}


def _describe(machine: Machine) -> str:
    rates = [f"{rate / 1e9:.0f} GB/s over {size} MiB" for size, rate in machine.bandwidths.items()]
    engines = [f"{ENGINES[name].title} {version}" for name, version in machine.versions.items()]
    return (
        f"{machine.cores} cores of {machine.processor}: {machine.flops / 1e9:.0f} GFLOP/s in "
        f"float32; {', '.join(rates)}.\n{', '.join(engines)}.\n\n"
        "Median milliseconds a call, a request or a token. Brackets give the share of the\n"
        "machine's limit, which Winograd convolution and masked attention can pass.\n"
        "The speed-up is Fusery's over the fastest peer of the row."
    )


def summary(rows: list[Row]) -> list[str]:
    parts = []
    if compared := [row for row in rows if row.speedup]:
        worst = min(compared, key=lambda row: row.speedup)
        parts.append(
            f"Geometric mean **{geometric_mean(compared):.2f}×** over {len(compared)} of "
            f"{len(rows)} rows; minimum **{worst.speedup:.2f}×** ({worst.workload})."
        )
    problems = [
        f"- {title(engine)} on {row.workload}: {problem}"
        for row in rows
        for engine, problem in row.problems.items()
    ]
    return [*parts, "\n".join(problems)] if problems else parts
