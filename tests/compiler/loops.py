"""Graphs with loops and branches, each with the shapes of its float inputs."""

import numpy as np

from fusery.graph import Graph, Spec, control, ops
from fusery.graph import primitives as p

INNER = slice(1, -1)
WIDE = 70  # a square of floats this wide counts as large


def written(x, slices, patch):
    every = [*slices, *[slice(None)] * (x.ndim - len(slices))]
    starts, shape, steps = zip(*map(ops.region, x.shape, every))
    return p.SetSlice(starts, steps)(x, ops.broadcast_to(patch, shape))


def neighbours(u):
    parts = (INNER, slice(2, None)), (INNER, slice(-2)), (slice(2, None), INNER), (slice(-2), INNER)
    east, west, south, north = (ops.sliced(u, part) for part in parts)
    return (east + west + south + north) / 4


def diffusion(n, u):
    def step(_, u):
        u = written(u, [INNER, INNER], neighbours(u))
        return True, written(u, [slice(1)], ops.slice_axis(u, 0, 1, 2))

    return control.loop(step, [u], n)


def swapping(n, u, spare):
    def step(_, u, spare):
        return True, written(spare, [INNER, INNER], neighbours(u)), u

    return control.loop(step, [u, spare], n)


def wave(n, before, now):
    def step(_, before, now):
        return True, now, ops.pad(neighbours(now), (1, 1), (1, 1)) - before / 2

    return control.loop(step, [before, now], n)


def recurrence(n, xs, w, h):
    def step(t, h, hs):
        mixed = ops.matmul(h, ops.transpose(w, (1, 0))) / 5  # or each step would amplify roundings
        h = ops.unary("tanh", mixed + ops.gather(xs, t))
        return True, h, ops.scatter("set", hs, h, t)

    return control.loop(step, [h, ops.full_like(xs, 0)], n)


def elimination(n, a):
    def step(k, a):
        at = ops.define_size(k, a.shape[0] - 2)
        rest, one = slice(at + 1, None), slice(at, at + 1)
        column, row = ops.sliced(a, [rest, one]), ops.sliced(a, [one, rest])
        return True, written(a, [rest, rest], ops.sliced(a, [rest, rest]) - column * row / 9)

    return control.loop(step, [a], n)


def converging(n, x):
    """A loop with a condition, around a branch around a loop."""

    def step(i, x, steps):
        def halved():
            return control.loop(
                lambda j, y: (True, ops.scatter("mul", y, ops.constant(0.5, "f4"), j)), [x], n
            )

        [x] = control.cond(ops.compare("eq", i & 1, 0), halved, lambda: [x * 0.75])
        return ops.compare("gt", ops.reduce("max", ops.unary("abs", x)), 0.1), x, steps + 1

    return control.loop(step, [x, ops.constant(0)])


CASES = {
    "diffusion": (diffusion, (WIDE, WIDE)),
    "swapping": (swapping, (WIDE, WIDE), (WIDE, WIDE)),
    "wave": (wave, (WIDE, WIDE), (WIDE, WIDE)),
    "recurrence": (recurrence, (7, 8, 48), (48, 48), (8, 48)),
    "elimination": (elimination, (9, 9)),
    "converging": (converging, (7,)),
}


def build(function, *shapes, weights=(), donated=None):
    """The graph, which first takes a count, and values for its other arguments."""
    rng = np.random.default_rng(0)
    values = [rng.uniform(-1, 1, shape).astype("float32") for shape in shapes]
    count = p.Input("n", control.COUNT)()
    inputs = [p.Input(f"x{i}", Spec(shape), i in weights)() for i, shape in enumerate(shapes)]
    graph = Graph(
        function(count, *inputs),
        [count, *inputs],
        weights={f"x{i}": values[i] for i in weights},
        donated={output: inputs[i] for output, i in (donated or {}).items()},
    )
    return graph, [value for i, value in enumerate(values) if i not in weights]
