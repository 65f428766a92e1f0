"""Seeded graphs of nested loops and branches over small matrices of integers, so exact."""

import random

import numpy as np

from fusery.graph import Graph, Spec, control, ops
from fusery.graph import primitives as p
from tests.compiler.loops import written

SIDE = 6
MATRIX = Spec((SIDE, SIDE), "int32")


class _Scope:
    def __init__(self, rng, matrices, numbers, depth):
        self.rng, self.matrices, self.numbers, self.depth = rng, [*matrices], [*numbers], depth

    def matrix(self):
        return self.rng.choice(self.matrices[-3:] if self.rng.random() < 0.7 else self.matrices)

    def index(self):
        return ops.binary("mod", self.rng.choice(self.numbers[-3:]), SIDE)

    def box(self, shape):
        starts = [self.rng.randint(0, SIDE - size) for size in shape]
        return [slice(start, start + size) for start, size in zip(starts, shape)]

    def changed(self, x):
        rng, other = self.rng, self.matrix()
        shape = rng.choice([(1, SIDE), (SIDE, 1), (4, 5), (5, 5), (2, 2)])
        box = self.box(shape)
        match rng.randrange(13 if self.depth else 9):
            case 0:
                return x + rng.choice([other, ops.transpose(other, (1, 0)), ops.flip(x, [0]), 1])
            case 1:
                return ops.matmul(*rng.sample([x, other], 2)) & 15
            case 2:
                parts = (ops.sliced(rng.choice([x, other]), self.box(shape)) for _ in range(2))
                return written(x, box, next(parts) + next(parts))
            case 3:
                row = ops.sliced(rng.choice([x, other]), self.box((1, shape[1])))
                return written(x, box, ops.sliced(x, box) - row)
            case 4:
                row = ops.gather(rng.choice([x, other]), self.index())
                return ops.scatter(rng.choice(["set", "add"]), x, row, self.index())
            case 5:
                self.numbers.append(ops.cast(ops.gather(x, self.index(), self.index()), "int64"))
                return ops.scatter("set", x, ops.reduce("max", other), self.index(), self.index())
            case 6:
                head = [slice(None), slice(ops.define_size(self.index(), SIDE - 1))]
                return written(x, head, ops.sliced(x, head) ^ ops.sliced(other, head))
            case 7:
                return ops.concat(
                    [ops.slice_axis(x, 0, 1, None), ops.slice_axis(other, 0, 0, 1)], 0
                )
            case 8:
                return other if rng.random() < 0.5 else x
            case 9 | 10:
                return self.loop(x)
        return self.cond(x)

    def advance(self, state):
        """Each may be changed a few times, and they may then trade places."""
        state = list(state)
        self.matrices += state
        for _ in range(self.rng.randint(1, 4)):
            at = self.rng.randrange(len(state))
            state[at] = self.changed(state[at])
            self.matrices.append(state[at])
        if self.rng.random() < 0.3:
            self.rng.shuffle(state)
        return state

    def inner(self, *numbers):
        return _Scope(self.rng, self.matrices, [*self.numbers, *numbers], self.depth - 1)

    def state(self, x):
        return [x, *(self.matrix() for _ in range(self.rng.randrange(3)))]

    def loop(self, x):
        def step(index, number, *state):
            new = self.inner(number, index).advance(state)
            corner = ops.cast(ops.gather(new[0], ops.constant(0), ops.constant(1)), "int64")
            go = self.rng.random() < 0.7 or ops.compare("ne", corner & 3, 0)
            return go, self.rng.choice([index, number + corner]), *new

        number, first, *others = control.loop(step, [self.index(), *self.state(x)], self.index())
        self.numbers.append(number)
        self.matrices += others
        return first

    def cond(self, x):
        state = self.state(x)
        branches = [lambda: self.inner().advance(state), self.rng.choice([lambda: state, None])]
        holds = ops.compare("lt", self.index(), 3)
        first, *others = control.cond(holds, *(each or branches[0] for each in branches))
        self.matrices += others
        return first


def random_jumps(seed):
    """A graph and its arguments, the first of which may be donated."""
    rng, values = random.Random(seed), np.random.default_rng(seed)
    a, b, w = (p.Input(name, MATRIX, name == "w")() for name in "abw")
    n = p.Input("n", control.COUNT)()
    scope = _Scope(rng, [w, b, a], [n], rng.randint(1, 3))
    outputs = scope.advance([scope.loop(a), scope.matrix()])
    *arrays, weight = values.integers(-9, 9, (3, SIDE, SIDE), "int32")
    donated = {0: a} if rng.random() < 0.4 else {}
    graph = Graph(outputs, [a, b, n, w], weights={"w": weight}, donated=donated)
    return graph, [*arrays, np.array(rng.randint(0, 5))]
