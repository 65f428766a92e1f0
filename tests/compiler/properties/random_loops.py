"""Seeded random nests of loops and branches, over scalars, views and updates of a few arrays."""

import random

import numpy as np

from fusery.graph import Graph, Spec, control, ops
from fusery.graph import primitives as p

I64 = np.dtype("int64")
DTYPES = "float64", "float64", "int64", "float32", "int32", "uint8"


def graph_and_inputs(seed, deepest=3):
    maker = Maker(random.Random(seed), deepest)
    n, dtype, data = maker.n, maker.dtype, np.random.default_rng(seed)
    shapes = {"a": (n, n), "b": (n, n), "u": (n,), "v": (n,), "w": (3,), "s": (), "t": ()}
    given = {name: data.integers(0, 7, shape).astype(dtype) for name, shape in shapes.items()}
    given |= {"k": np.array(data.integers(n)), "p": data.integers(-n, n, n)}
    inputs = {name: p.Input(name, Spec(x.shape, x.dtype))() for name, x in given.items()}
    found = [maker.loop, maker.by_rows, maker.loop, maker.by_rows, maker.sweep][seed % 5](
        dict(inputs), [], 0
    )
    outputs = [found[name] for name in inputs if found[name] is not inputs[name]]
    return Graph(outputs, inputs.values()), list(given.values())


class Maker:
    """Floats stay small whole numbers, so that sums are exact in any order."""

    def __init__(self, rng, deepest):
        self.rng, self.deepest = rng, deepest
        self.n = rng.choice([4, 7, 11, 19, 35])
        self.dtype = np.dtype(rng.choice(DTYPES))
        self.is_reckless = rng.random() < 0.15  # whether an index may be out of range

    def number(self, value):
        return ops.constant(value, self.dtype)

    def tame(self, x):
        return ops.binary("mod", x, 13)

    def index(self, env, counters):
        """Mostly one that lies in [-n, n)."""
        rng, n = self.rng, self.n
        i = rng.choice(counters[-2:]) if counters else env["k"]
        return rng.choice(
            [lambda: i] * 8
            + [
                lambda: i - 1,
                lambda: n - 1 - i,
                lambda: ops.binary("mod", i + rng.choice([1, -1, 5]), n),
                lambda: ops.binary("floordiv", i, rng.choice([2, 3])),
                lambda: ops.binary("min", i + 1, n - 1),
                lambda: ops.constant(rng.randrange(-n, n), I64),
                lambda: ops.gather(env["p"], i),
                lambda: env["k"],
                lambda: i + 2 if self.is_reckless else i,
            ]
        )()

    def scalar(self, env, counters, depth=0):
        rng = self.rng
        index, inner = (
            lambda: self.index(env, counters),
            lambda: self.scalar(env, counters, depth + 1),
        )
        leaves = [
            lambda: ops.gather(env[rng.choice("ab")], index(), index()),
            lambda: ops.gather(ops.gather(env[rng.choice("ab")], index()), index()),
            lambda: ops.gather(env[rng.choice("uv")], index()),
            lambda: ops.gather(env["w"], ops.binary("mod", index(), 3)),
            lambda: self.tame(ops.cast(ops.unary("abs", index()), self.dtype)),
            lambda: self.number(rng.randrange(5)),
        ]
        branches = [
            lambda: self.tame(ops.binary(rng.choice(["add", "mul", "max"]), inner(), inner())),
            lambda: ops.select(self.condition(env, counters, depth + 1), inner(), inner()),
            lambda: self.tame(
                ops.reduce("add", self.line(env, counters, self.part(env, counters)))
            ),
            lambda: self.dot(env, counters),
            lambda: self.tame(env[rng.choice("st")]),
        ]
        return rng.choice(leaves + branches * (depth < 2))()

    def condition(self, env, counters, depth=1):
        make = self.rng.choice([self.index, lambda *given: self.scalar(*given, depth + 1)])
        return ops.compare(
            self.rng.choice(["lt", "le", "ne"]), make(env, counters), make(env, counters)
        )

    def part(self, env, counters):
        """Two slices of one length."""
        rng, n = self.rng, self.n
        if rng.random() < 0.5:
            return rng.choice(
                [
                    [slice(None)] * 2,
                    [slice(1, None), slice(-1)],
                    [slice(None, None, -1), slice(None)],
                ]
            )
        at = ops.define_size(rng.choice([*counters, env["k"]]), n)
        return rng.choice(
            [[slice(at)] * 2, [slice(at + 1, None)] * 2, [slice(at), slice(n - at, n)]]
        )

    def line(self, env, counters, parts, depth=0):
        rng, part = self.rng, self.rng.choice(parts)
        index, inner = lambda: self.index(env, counters), lambda: self.line(env, counters, parts, 1)

        def whole():
            return rng.choice([x := env[rng.choice("ab")], ops.transpose(x, [1, 0])])

        leaves = [
            lambda: ops.sliced(env[rng.choice("uv")], [part]),
            lambda: ops.gather(ops.sliced(whole(), [slice(None), part]), index()),
            lambda: ops.gather(env[rng.choice("uv")], ops.sliced(env["p"], [part])),
        ]
        branches = [
            lambda: self.tame(inner() + inner()),
            lambda: self.tame(inner() * self.scalar(env, counters, 2)),
            lambda: self.tame(p.Scan("add", 0)(inner())),
            lambda: ops.reduce("max", ops.sliced(whole(), [part]), [1]),
        ]
        return rng.choice(leaves + branches * (not depth))()

    def dot(self, env, counters):
        parts = self.part(env, counters)
        return self.tame(ops.matmul(*(self.line(env, counters, parts, 1) for _ in "ab")))

    def statement(self, env, counters, depth):
        rng, n = self.rng, self.n
        index, value = lambda: self.index(env, counters), lambda: self.scalar(env, counters)
        matrix, vector, total = rng.choice("ab"), rng.choice("uv"), rng.choice("st")
        a, u = env[matrix], env[vector]

        def written(x, slices, patch):
            starts, shape, steps = zip(*map(ops.region, x.shape, slices))
            return p.SetSlice(starts, steps)(x, ops.broadcast_to(patch, shape))

        def through_a_row():
            i = index()
            row = ops.gather(a, i)
            new = a
            for _ in range(rng.choice([1, 2])):
                row = ops.scatter("set", row, value(), index())
                new = ops.scatter("set", new, row, i)
            return {matrix: new}

        def part_of_a_line():
            parts, perm = self.part(env, counters), rng.choice([[0, 1], [1, 0]])
            slices, x = [slice(None), parts[0]], ops.transpose(a, perm)
            part = ops.scatter(
                "set", ops.sliced(x, slices), self.line(env, counters, parts), index()
            )
            return {matrix: ops.transpose(written(x, slices, part), perm)}

        def part_of_a_vector():
            parts = self.part(env, counters)
            return {vector: written(u, parts[:1], self.line(env, counters, parts))}

        def outer_product():
            parts = self.part(env, counters)
            x, y = (self.line(env, counters, parts, 1) for _ in "xy")
            block = ops.sliced(a, parts) + ops.reshape(x, [x.shape[0], 1]) * y
            return {matrix: written(a, parts[:1] * 2, self.tame(block))}

        def through_a_reshape():
            at = ops.binary("mod", index(), n) * n + ops.binary("mod", index(), n)
            flat = ops.scatter("set", ops.reshape(a, [n * n]), value(), at)
            return {matrix: ops.reshape(flat, [n, n])}

        def extreme():
            new = value()
            return {total: ops.select(ops.compare("gt", new, env[total]), new, env[total])}

        def small():
            parts = [ops.reshape(value(), [1]), ops.slice_axis(env["w"], 0, 0, 2)]
            return {"w": ops.concat(parts, 0)}

        simple = [
            *[lambda: {matrix: ops.scatter("set", a, value(), index(), index())}] * 3,
            *[lambda: {vector: ops.scatter("set", u, value(), index())}] * 3,
            lambda: {
                vector: ops.scatter("set", u, self.tame(ops.gather(u, i := index()) + value()), i)
            },
            lambda: {vector: self.tame(ops.scatter("add", u, env["v"], env["p"]))},
            lambda: {matrix: ops.scatter("max", a, env["u"], index())},
            lambda: {vector: ops.scatter(rng.choice(["max", "min"]), u, value(), index())},
            lambda: {total: env[total] + ops.binary("min", value(), 2)},
            lambda: {total: value()},
            lambda: {"k": ops.binary("mod", env["k"] + index(), n)},
            lambda: rng.choice([{"a": env["b"], "b": env["a"]}, {"u": env["v"], "v": env["u"]}]),
            lambda: rng.choice([{"a": env["b"]}, {"b": ops.transpose(env["b"], [1, 0])}]),
            lambda: {vector: self.line(env, counters, [slice(None), slice(None, None, -1)])},
            *(through_a_row, part_of_a_line, part_of_a_vector, outer_product, through_a_reshape),
            *(extreme, small),
        ]
        nested = [lambda: self.loop(env, counters, depth)] * 7
        nested += [lambda: self.by_rows(env, counters, depth)] * (depth < 2)
        nested += [lambda: self.branch(env, counters, depth)] * 4
        return rng.choice(simple + nested * (depth < self.deepest))()

    def block(self, env, counters, depth):
        """Now and then a statement reads the arrays as they were at the start."""
        new = dict(env)
        for _ in range(self.rng.choice([1, 1, 1, 2, 2, 4])):
            seen = new if self.rng.random() < 0.9 else new | {x: env[x] for x in "bv"}
            changes = self.statement(seen, counters, depth + 1)
            new |= {name: x for name, x in changes.items() if x is not seen[name]}
        return new

    def loop(self, env, counters, depth):
        rng, n = self.rng, self.n
        first = rng.choice([0, 0, 1, *(i + 1 for i in counters[-1:])])
        ends = [ops.constant(n, I64)] * 3 + [env["k"], *counters[-1:]]
        if depth >= 2 and n > 7:
            ends = [ops.binary("min", end, first + 3) for end in ends]
        last, step, breaks = rng.choice(ends), rng.choice([1, 1, 1, 2, -1]), rng.random() < 0.2
        count = ops.binary("floordiv", last - first + (abs(step) - 1), abs(step))

        def body(index, *state):
            inner = [*counters, index * step + (first if step > 0 else last - 1)]
            new = self.block(dict(zip(env, state)), inner, depth)
            return [self.condition(new, inner) if breaks else True, *new.values()]

        return dict(zip(env, control.loop(body, list(env.values()), count)))

    def by_rows(self, env, counters, depth):
        """Independent iterations: each makes a row of a and an element of u, and adds to t."""
        combine = self.rng.choice(["add", "max", "min"])

        def body(i, a, u, t):
            own = {"a": env["b"], "u": ops.gather(a, i), "s": ops.gather(u, i), "k": i}
            new = self.block(env | own, [i], depth)
            if self.rng.random() < 0.5:
                new = self.loop(new, [i], depth + 1)
            a, u = ops.scatter("set", a, new["u"], i), ops.scatter("set", u, new["s"], i)
            return True, a, u, ops.binary(combine, t, self.scalar(new, [i]))

        count = self.rng.choice([self.n, self.n, env["k"]])
        return env | dict(zip("aut", control.loop(body, [env[x] for x in "aut"], count)))

    def sweep(self, env, counters, depth):
        """A recurrence over a table, whose steps and rows read and write their neighbours."""
        rng, size = self.rng, self.n - 2

        def near(i):
            return i + rng.choice([0, 1, 1, 2])

        def edge(i, a):
            spot = [near(i), ops.constant(rng.choice([0, 0, 1, self.n - 1]), I64)]
            return rng.choice([a, ops.scatter("set", a, ops.gather(env["v"], i), *spot)])

        def row(i, a, u, t):
            def point(j, a, u, t, s):
                terms = [ops.gather(a, near(i), near(j)) for _ in range(rng.choice([1, 2, 3]))]
                s = self.tame(sum(terms, rng.choice([s, s, ops.gather(u, near(j))])))
                u = rng.choice([u, u, ops.scatter("set", u, s, near(j))])
                return (
                    True,
                    ops.scatter("set", a, s, near(i), near(j)),
                    u,
                    ops.binary("max", t, s),
                    s,
                )

            a, u, t, s = control.loop(point, [edge(i, a), u, t, ops.gather(env["v"], i)], size)
            return True, edge(i, a), rng.choice([u, u, ops.scatter("set", u, s, i)]), t

        return env | dict(zip("aut", control.loop(row, [env[x] for x in "aut"], size)))

    def branch(self, env, counters, depth):
        def taken():
            return list(self.block(env, counters, depth).values())

        otherwise = self.rng.choice([taken, lambda: list(env.values())])
        return dict(zip(env, control.cond(self.condition(env, counters), taken, otherwise)))
