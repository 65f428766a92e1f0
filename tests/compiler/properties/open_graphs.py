"""Random graphs with open sizes, each compiled once and run at several, between guard pages."""

import math
from contextlib import nullcontext
from functools import partial
from typing import ClassVar

import numpy as np

from fusery.errors import ShapeError, SizeError
from fusery.graph import Graph, Spec, ops, origin
from fusery.graph import primitives as p
from fusery.graph.interpreter import evaluate
from fusery.graph.spec import INT64
from fusery.runtime import abi
from fusery.sizes import Dim, is_open, largest, substitute
from tests.compiler.properties import random_graphs
from tests.compiler.properties.checks import disagreement, training_case
from tests.compiler.properties.random_graphs import MOST_ELEMENTS, Case, Generator
from tests.compiling import program_of
from tests.guarded_calls import guarded_call

BOUNDS = [2, 3, 5, 8, 8, 17, 17, 40, 70, 150, 600, 9000]
PRIMES = [2, 3, 5, 7, 13, 31, 37, 67, 131, 521, 4099]


def region(g, x):
    """A slice with any of the bounds that Python allows, open ones among them."""

    def bound(size):
        return g.random.choice([None, None, None, 1, 2, -1, -3, size // 2, size - 1, *g.dims])

    def part(size):
        return slice(bound(size), bound(size), g.random.choice([1, 1, 1, 1, 2, 3, -1, -2]))

    return ops.sliced(x, [part(size) if g.chance(0.5) else slice(None) for size in x.shape])


def reshape(g, x):
    """Merge two axes, split one, or split off part of a size that must then divide."""
    shape, axis = list(x.shape), g.random.randint(0, x.ndim)
    if g.chance(0.5) or axis == x.ndim:
        shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
    else:
        factors = [n for n in (2, 3, 4, 8, *g.dims) if g.chance(0.03) or shape[axis] % n == 0]
        factor = g.random.choice(factors or [1])
        shape[axis : axis + 1] = g.random.sample([shape[axis] // factor, factor], 2)
    return p.Reshape(tuple(shape))(x)


def select_rows(g, x):
    """As many rows as the data say, or else an operation with a size."""
    if not x.ndim or g.smooth or g.chance(0.5):
        return (
            ops.select(ops.compare("lt", ops.iota(x.shape, g.axis(x)), g.size()), *g.pair(x))
            if x.ndim
            else None
        )
    marks = ops.cast(g.operand(x.shape[:1], np.dtype(bool)), INT64)
    count = ops.define_size(ops.reduce("add", marks), largest(x.shape[0]))
    return p.Slice((0,) * x.ndim, (count, *x.shape[1:]), (1,) * x.ndim)(x)


class OpenGenerator(Generator):
    """Its `values` hold no arrays, since those depend on the sizes."""

    steps: ClassVar = {
        Generator.region: region,
        random_graphs.reshape: reshape,
        random_graphs.select: select_rows,
    }
    region = region

    def __init__(self, seed, smooth):
        super().__init__(seed, smooth)
        bounds = self.random.choices(BOUNDS, k=self.random.choice([1, 2, 2, 3]))
        self.dims = [
            Dim(name, most, self.random.choice([0, 1, 1, 2])) for name, most in zip("abc", bounds)
        ]

    def size(self):
        if self.chance(0.5):
            return super().size()
        a, b = self.random.choices(self.dims, k=2)
        return self.random.choice([a, a, a, a, a + b, a + 3, 4 * a, a * b])

    def input(self, shape, dtype):
        spec = Spec(shape, dtype)
        defined = any(dim.source for size in filter(is_open, shape) for dim in size.dims)
        if largest(spec.size) > 4 * MOST_ELEMENTS or defined:
            raise ShapeError("too large for a quick test, or unknown to a caller")
        node = p.Input(f"x{len(self.values)}", spec, not spec.is_open and self.chance(0.4))()
        self.values[node] = None if spec.is_open else self.array(shape, dtype)
        return node

    def samples(self, count):
        """Values for the dims: both ends, and then 1, primes and anything."""
        yield {dim: dim.max for dim in self.dims}
        yield {dim: dim.min for dim in self.dims}
        for _ in range(count - 2):
            options = {
                dim: [1, dim.min, dim.max, *PRIMES, self.random.randint(0, dim.max)]
                for dim in self.dims
            }
            yield {
                d: self.random.choice([n for n in ns if d.min <= n <= d.max])
                for d, ns in options.items()
            }


def loaded_here(graph, **how):
    return nullcontext(partial(guarded_call, program_of(graph, **how)))


def problem_of(seed, training=False, samples=8, load=loaded_here, **how):
    """What is wrong with a random graph's build at some size, or None."""
    with origin(""):
        generator = OpenGenerator(seed, smooth=False)
        case = generator.case()
        conditions = case.graph.conditions
        case = training_case(case) if training else case
    told = [p.Input(dim.name, Spec(dim))() for dim in generator.dims]  # a caller needs these
    with load(case.graph.replace(inputs=[*case.graph.inputs, *told]), **how) as call:
        found = (
            _problem_at(dims, generator, case, conditions, call)
            for dims in generator.samples(samples)
        )
        return next(filter(None, found), None)


def _problem_at(dims, generator, case, conditions, call):
    graph = case.graph
    values = {
        x: generator.array(x.spec.at(dims).shape, x.dtype) if value is None else value
        for x, value in case.values.items()
        if all(substitute(size, dims) >= 0 for size in x.shape)
    }
    if len(values) < len(case.values):
        return None
    passed = [values[x].copy() for x in graph.inputs if not x.op.weight]
    try:
        dims |= _defined_dims(graph, values, dims)
        fits = not any(each.at(dims).never_holds for each in graph.conditions)
    except SizeError:
        fits = False
    sizes = [dims.get(dim, dim.max) for dim in (*graph.given_dims, *graph.defined_dims)]
    if not fits:
        if call(sizes, passed)[0] != abi.Status.BAD_SIZE:
            return f"sizes that do not fit were taken: {dims}\n{graph}"
    elif not any(each.at(dims).never_holds for each in conditions):
        run = partial(_results, partial(call, sizes, passed))
        if problem := disagreement(_fixed(graph, values, dims), run):
            return f"at {dims}: {problem}\n{graph}\ndonated: {graph.donated}"
    return None


def _defined_dims(graph, values, dims):
    return dict(zip(graph.defined_dims, map(int, evaluate(graph.definitions, values, dims))))


def _fixed(graph, values, dims):
    """The same case with numbers for sizes."""
    new = {}
    for node in graph.nodes:
        operands = [new[x] for x in node.operands]
        new[node] = (
            operands[0] if isinstance(node.op, p.DefineSize) else node.op.at(dims)(*operands)
        )
    fixed = Graph([new[node] for node in graph.outputs])
    return Case(fixed, {new[x]: value for x, value in values.items() if x in new})


def _results(call, *_):
    status, outputs = call()
    if status:
        raise SizeError(f"status {abi.Status(status).name}")
    return outputs
