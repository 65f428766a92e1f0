"""Time gradients of programs with loops against their own forward runs and against JAX's, and
per-example gradients and Hessians against JAX's: python -m benchmarks.derivatives

A program's loss is the sum of the squares of its result. Its gradient comes with that value, and is
by all of its float arrays. JAX takes the rewrite in `science/on_jax.py`, if there is one without a
`while`, which it cannot differentiate. The exit status is 1 if the two disagree.
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fusery as fy
from benchmarks import command
from benchmarks.contest import Settings
from benchmarks.report import heading, milliseconds
from benchmarks.science import on_jax
from benchmarks.science.session import PROGRAMS
from benchmarks.stopwatch import Way, time_way, wait_until_quiet

Call = Callable[[], Any]

LOOPS = (
    *("cholesky", "pivoted_lu", "forward_substitution", "gram_schmidt", "tridiagonal"),
    *("sparse_product", "sparse_rows", "heat", "wave", "maxwell", "gauss_seidel"),
    *("bodies_by_pairs", "bodies_by_arrays", "oscillator", "smoothing"),
    *("conjugate_gradients", "kepler"),
)
WITH_WHILE = ("conjugate_gradients", "kepler")
SETTINGS = Settings(rounds=5, round_seconds=0.1)


def calls_of(name: str, with_jax: bool) -> list[Call]:
    """The loss, its gradient, and JAX's gradient."""
    arguments = PROGRAMS[name].arguments(np.random.default_rng(0))
    floats = [i for i, x in enumerate(arguments) if isinstance(x, np.ndarray) and x.dtype == float]
    function = PROGRAMS[name].function

    def loss(*given: Any) -> Any:
        own = [x.copy() if i in floats else x for i, x in enumerate(given)]
        return np.sum(function(*own) ** 2)

    functions = [fy.jit(loss), fy.value_and_grad(loss, floats)]
    calls: list[Call] = [partial(each, *arguments) for each in functions]
    if with_jax and hasattr(on_jax, name) and name not in WITH_WHILE:
        theirs = jax.value_and_grad(lambda *x: jnp.sum(getattr(on_jax, name)(*x) ** 2), floats)
        calls.append(on_device(theirs, arguments))
    return calls


def on_device(function: Callable[..., Any], arguments: Sequence[Any]) -> Call:
    numbers = [i for i, x in enumerate(arguments) if isinstance(x, int | float)]
    given = [x if i in numbers else jax.device_put(x) for i, x in enumerate(arguments)]
    compiled = jax.jit(function, static_argnums=numbers)
    return lambda: jax.block_until_ready(compiled(*given))


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def classifier(xp: Any) -> Callable[..., Any]:
    def loss(layers: Any, x: Any, label: Any) -> Any:
        for w, b in layers[:-1]:
            x = xp.tanh(x @ w + b)
        scores = x @ layers[-1][0] + layers[-1][1]
        return xp.log(xp.sum(xp.exp(scores))) - scores[label]

    return loss


def per_example(sizes: Sequence[int], count: int, library: Any, xp: Any) -> tuple[Any, ...]:
    layers = [(normal(m, n) / math.sqrt(m), normal(n)) for m, n in itertools.pairwise(sizes)]
    labels = np.arange(count) % sizes[-1]
    gradients = library.vmap(library.grad(classifier(xp)), (None, 0, 0))
    return gradients, layers, normal(count, sizes[0]), labels


def logistic_hessian(library: Any, xp: Any) -> tuple[Any, ...]:
    def loss(w: Any, x: Any, signs: Any) -> Any:
        return xp.sum(xp.log1p(xp.exp(-signs * (x @ w))))

    return library.hessian(loss), normal(256) / 16, normal(2000, 256), np.sign(normal(2000))


def network_hessian(library: Any, xp: Any) -> tuple[Any, ...]:
    def loss(weights: Any, x: Any, y: Any) -> Any:
        first, second = weights[:512].reshape(16, 32), weights[512:].reshape(32, 4)
        return xp.mean((xp.tanh(x @ first) @ second - y) ** 2)

    return library.hessian(loss), normal(640) / 4, normal(128, 16), normal(128, 4)


def rosenbrock_hessian(library: Any, xp: Any) -> tuple[Any, ...]:
    def loss(x: Any) -> Any:
        return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return library.hessian(loss), normal(1000)


# From a library and its NumPy, a function and then its arguments.
BATCHED = {
    "per_example_small": partial(per_example, (32, 64, 64, 10), 256),
    "per_example_large": partial(per_example, (784, 128, 10), 64),
    "hessian_logistic": logistic_hessian,
    "hessian_network": network_hessian,
    "hessian_rosenbrock": rosenbrock_hessian,
}


def agree(ours: Any, theirs: Any, tolerance: float) -> bool:
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    return all(np.abs(a - b).max() <= tolerance * np.abs(b).max() for a, b in pairs)


def race(calls: Sequence[Call], options: argparse.Namespace) -> list[float]:
    """Each one's median seconds. They take turns."""
    settings, ways = command.settings_of(options, SETTINGS), [Way(call, call) for call in calls]
    timing = settings.round_seconds, settings.realtime
    wait_until_quiet()
    rounds = [[time_way(way, *timing) for way in ways] for _ in range(settings.rounds)]
    return list(map(statistics.median, zip(*rounds)))


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def time_loops(names: Sequence[str], options: argparse.Namespace) -> list[str]:
    """Gives the names of those that disagree with JAX."""
    show("Program", "Over forward", "Speed-up", "Forward", "Gradient", "JAX", "First call, s")
    show("---", *["---:"] * 6)
    costs, speedups, wrong = [], [], []
    for name in names:
        forward, gradient, *peer = calls = calls_of(name, not options.alone)
        forward()
        start, ours = time.perf_counter(), gradient()
        first = time.perf_counter() - start
        wrong += [name for theirs in peer if not agree(ours, theirs(), 1e-6)]
        plain, own, *others = times = race(calls, options)
        costs.append(own / plain)
        speedups += [other / own for other in others]
        ratios = f"{costs[-1]:.1f}×", f"{speedups[-1]:.1f}×" if peer else ""
        show(name, *ratios, *map(milliseconds, times), *[""] * (not peer), f"{first:.1f}")
    means = (f"{statistics.geometric_mean(x):.1f}×" if x else "" for x in (costs, speedups))
    show("Geometric mean", *means, *[""] * 4)
    print()
    return wrong


def time_batched(names: Sequence[str], options: argparse.Namespace) -> list[str]:
    show("Derivative", "Speed-up", "Fusery", "JAX")
    show("---", *["---:"] * 3)
    wrong = []
    for name in names:
        (function, *arguments), peer = BATCHED[name](fy, np), BATCHED[name](jax, jnp)[0]
        ours, theirs = partial(function, *arguments), on_device(peer, arguments)
        wrong += [] if agree(ours(), theirs(), 1e-4) else [name]
        own, other = race([ours, theirs], options)
        show(name, f"{other / own:.1f}×", milliseconds(own), milliseconds(other))
    return wrong


def main() -> int:
    parser = command.Parser("benchmarks.derivatives", __doc__, [*LOOPS, *BATCHED])
    parser.add_argument("--alone", action="store_true", help="time the loops without JAX")
    options = parser.read()
    print(heading(), end="\n\n")
    wrong = []
    for names, run in (LOOPS, time_loops), (BATCHED, time_batched):
        if chosen := [name for name in names if name in options.names]:
            wrong += run(chosen, options)
    if wrong:
        print(f"\nFusery and JAX disagree on {', '.join(wrong)}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
