"""How compile time grows with the length of a chain of nodes: python -m benchmarks.compile_time

Each chain is compiled from nothing, in this process, and its result checked against NumPy.
The operations are drawn at random, so that no two kernels are equal and the cache cannot help.
"""

import argparse
import random
import time

import numpy as np

from fusery import runtime, targets
from fusery.graph import Graph, Spec, ops
from fusery.graph.interpreter import interpret
from fusery.graph.primitives import Input
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.link import link

SPEC = Spec(1000, "float32")
STEPS = [
    lambda value, x: value + x,
    lambda value, x: value * x,
    lambda value, x: x - value,
    lambda value, x: ops.unary("tanh", value),
]


def chain(length):
    choices = random.Random(length)
    value = x = Input("x", SPEC)()
    for _ in range(length):
        value = choices.choice(STEPS)(value, x)
    return Graph([value])


def measure(graph):
    """The number of distinct kernels, and the seconds to plan, to compile them and to link."""
    target, options = targets.host(), Options()
    start = time.perf_counter()
    plan = driver.plan_graph(graph, target, options)
    planned = time.perf_counter()
    kernels = {key: driver.compile_kernel(s, target, options) for key, s in plan.kernels.items()}
    compiled = time.perf_counter()
    artifact = link(plan, kernels, target)
    linked = time.perf_counter()

    x = np.linspace(-0.9, 0.9, SPEC.size, dtype=np.float32)
    result = runtime.load(artifact, graph.binding)(x)
    np.testing.assert_allclose(result, interpret(graph, x)[0], atol=1e-4)
    return len(kernels), [planned - start, compiled - planned, linked - compiled]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lengths", type=int, nargs="*", default=[5_000, 15_000, 50_000])
    lengths = parser.parse_args().lengths
    measure(chain(10))  # loads the toolchain
    print("| Nodes | Kernels | Plan, s | Kernels, s | Link, s | Total, s | Per node, ms |")
    print("|---|---|---|---|---|---|---|")
    for length in lengths:
        count, seconds = measure(chain(length))
        figures = [f"{x:.2f}" for x in (*seconds, sum(seconds), 1000 * sum(seconds) / length)]
        print(f"| {length:,} | {count} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
