"""How compile time grows with the length of a chain of nodes: python -m benchmarks.compile_time

Each chain is compiled from nothing, in this process, and its result checked against NumPy.
A repeating chain needs few distinct kernels; in a random one no two are equal, which is the worst
case. Times are CPU seconds, the linker's included.
"""

import argparse
import itertools
import os
import random

import numpy as np

from fusery import runtime, targets
from fusery.graph import Graph, Spec, ops
from fusery.graph.interpreter import interpret
from fusery.graph.primitives import Input
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.driver import link

SPEC = Spec(1000, "float32")
STEPS = [
    lambda value, x: value + x,
    lambda value, x: value * x,
    lambda value, x: x - value,
    lambda value, x: ops.unary("tanh", value),
]


def cpu_seconds():
    return sum(os.times()[:4])


def chain(length, kind):
    choices = random.Random(length)
    value = x = Input("x", SPEC)()
    for index in range(length):
        step = choices.choice(STEPS) if kind == "random" else STEPS[index % len(STEPS)]
        value = step(value, x)
    return Graph([value])


def measure(graph):
    """The number of distinct kernels, and the seconds to plan, to compile them and to link."""
    target, options = targets.host(), Options()
    start = cpu_seconds()
    plan = driver.plan_graph(graph, target, options)
    planned = cpu_seconds()
    kernels = {key: driver.compile_kernel(s, target, options) for key, s in plan.kernels.items()}
    compiled = cpu_seconds()
    artifact = link(plan, kernels, target)
    linked = cpu_seconds()

    x = np.linspace(-0.9, 0.9, SPEC.size, dtype=np.float32)
    result = runtime.load(artifact, graph.binding)(x)
    np.testing.assert_allclose(result, interpret(graph, x)[0], atol=1e-4)
    return len(kernels), [planned - start, compiled - planned, linked - compiled]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lengths", type=int, nargs="*", default=[5_000, 50_000])
    lengths = parser.parse_args().lengths
    measure(chain(10, "random"))  # loads the toolchain
    print("| Chain | Nodes | Kernels | Plan, s | Kernels, s | Link, s | Total, s | Per node, ms |")
    print("|---|---|---|---|---|---|---|---|")
    for kind, length in itertools.product(["repeating", "random"], lengths):
        count, seconds = measure(chain(length, kind))
        figures = [f"{x:.2f}" for x in (*seconds, sum(seconds), 1000 * sum(seconds) / length)]
        print(f"| {kind} | {length:,} | {count} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
