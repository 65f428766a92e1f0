"""A row for each workload: a bar for Fusery and a mark for each peer, by the fastest peer."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.contest import Row, geometric_mean, is_peer
from benchmarks.engines import ENGINES

PEER_MARKS = dict(zip(filter(is_peer, ENGINES), "os^PDv*", strict=True))
COLOURS = ["#555", "#d55e00", "#e69f00", "#0072b2", "#cc79a7", "#009e73", "#73a"]
PEER_COLOURS = dict(zip(PEER_MARKS, COLOURS, strict=True))
BAR = "#a9cdee"


def draw(rows: list[Row], path: Path) -> None:
    rows = [row for row in rows if row.speedup]
    figure = Figure(figsize=(8, 1.7 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    speedups = [row.speedup for row in rows]
    widest = 1.12 * max(1.2, min(max(speedups), 4))  # one outlier must not squash the rest
    bars = axes.barh(
        [row.workload for row in rows],
        [min(speedup, widest / 1.12) for speedup in speedups],
        color=BAR,
        label="Fusery",
    )
    for bar, speedup in zip(bars, speedups):
        place = max(bar.get_width(), 1), bar.get_center()[1]
        axes.annotate(f"{speedup:.2f}×", place, (7, 0), textcoords="offset points", va="center")
    for engine, mark in PEER_MARKS.items():
        points = [
            (row.seconds[row.fastest_peer] / row.seconds[engine], index)
            for index, row in enumerate(rows)
            if engine in row.seconds
        ]
        if points:
            style = {"marker": mark, "color": PEER_COLOURS[engine], "s": 24, "zorder": 3}
            axes.scatter(*zip(*points), label=ENGINES[engine].title, **style)
    axes.axvline(1, color="#333", linewidth=0.8)
    axes.set(xlim=(0, widest), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("speed over the fastest peer (longer is faster)")
    axes.set_title(f"Geometric mean {geometric_mean(rows):.2f}×", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, columnspacing=1, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusery"}):
        figure.savefig(path, metadata={"Date": None})
