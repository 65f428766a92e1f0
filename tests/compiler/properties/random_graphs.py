"""Seeded random graphs of every primitive, with odd shapes, views, broadcasts and shared nodes."""

import math
import random
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fusery.errors import OpenSizeError, ShapeError
from fusery.graph import Graph, Spec, ops, origin
from fusery.graph import primitives as p
from fusery.graph.spec import BOOL, FLOAT32, FLOAT64, REAL_DTYPES, kind_of
from fusery.sizes import always, is_open, largest

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 13, 16, 17, 33, 64, 67]
LAYER_SIZES = [1, 2, 3, 6, 10, 16, 24, 32, 48, 96, 128, 200, 384, 513]
LONG_SIZES = [129, 300, 1031, 4099, 40_001]
MOST_ELEMENTS = 150_000
ODD_FLOATS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 1e-40, 1e30]
LITERALS = [0, 1, 1, 2, 3, 4, -1, -2, 0.5, -0.0, 0.1]


@dataclass
class Case:
    graph: Graph
    values: dict  # an array for each input node

    @property
    def arguments(self):
        return [self.values[x].copy() for x in self.graph.inputs if not x.op.weight]


def case_of(outputs, values, donated=None):
    inputs = Graph(outputs, donated=donated).inputs
    weights = {x.op.name: values[x] for x in inputs if x.op.weight}
    return Case(Graph(outputs, inputs, weights=weights, donated=donated), values)


def random_case(seed, smooth=False):
    """With `smooth`, floats are float64 and finite, and functions stay inside their domains."""
    with origin(""):
        return Generator(seed, smooth).case()


class Generator:
    steps: ClassVar = {}  # in place of those of STEPS

    def __init__(self, seed, smooth):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.smooth = smooth
        self.odd_share = 0 if smooth else self.random.choice([0, 0, 0.02, 0.2])
        self.sizes = SIZES[:9] if smooth else self.random.choice([SIZES, SIZES, LAYER_SIZES])
        self.values, self.nodes = {}, []

    def case(self):
        self.nodes.append(self.input(self.shape(), self.dtype()))
        # Each graph leaves some steps out, so that runs of the others become likely.
        steps = [step for step in STEPS if step is binary or self.chance(0.6)]
        weights = [STEPS[step] for step in steps]
        wanted = self.random.randint(2, self.random.choice([8, 14, 30]))
        while len(self.nodes) < wanted:
            (step,) = self.random.choices(steps, weights)
            try:
                node = self.steps.get(step, step)(self, self.earlier())
            except (ShapeError, OpenSizeError):  # such as a window that does not fit
                continue
            if node is not None and largest(node.spec.size) <= MOST_ELEMENTS:
                self.nodes.append(node)
        read = {x for node in Graph(self.nodes).nodes for x in node.operands}
        outputs = [x for x in self.nodes if x not in read or self.chance(0.1)]
        donated = {}
        for index, output in enumerate(outputs):
            for x in self.values:
                free = not x.op.weight and x not in donated.values()
                if free and x.spec == output.spec and self.chance(0.3):
                    donated[index] = x
        return case_of(outputs, self.values, donated)

    def chance(self, probability):
        return self.random.random() < probability

    def earlier(self):
        return self.nodes[-1] if self.chance(0.6) else self.random.choice(self.nodes)

    def size(self):
        return 0 if self.chance(0.01) else self.random.choice(self.sizes)

    def shape(self):
        shape = [self.size() for _ in range(self.random.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]))]
        if shape and not self.smooth and self.chance(0.15):
            shape[self.random.randrange(len(shape))] = self.random.choice(LONG_SIZES)
        return tuple(shape) if largest(math.prod(shape)) <= MOST_ELEMENTS else self.shape()

    def dtype(self):
        if self.smooth:
            return FLOAT64
        return FLOAT32 if self.chance(0.5) else self.random.choice(REAL_DTYPES)

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def some(self, count, *options):
        return tuple(self.random.choices(options, k=count))

    def array(self, shape, dtype):
        if dtype == BOOL:
            return np.asarray(self.numbers.random(shape) < 0.5)
        if kind_of(dtype) == "f":
            usual = self.numbers.normal(size=shape)
            if not self.smooth and self.chance(0.3):
                usual = np.round(usual * 2)  # with ties and zeros
            odd = self.numbers.choice(ODD_FLOATS, shape)
        else:
            limits = np.iinfo(dtype)
            usual = self.numbers.integers(max(limits.min, -9), 10, shape, dtype)
            odd = self.numbers.choice(np.array([limits.min, limits.max], dtype), shape)
        with np.errstate(over="ignore"):
            return np.where(self.numbers.random(shape) < self.odd_share, odd, usual).astype(dtype)

    def input(self, shape, dtype):
        if math.prod(shape) > 4 * MOST_ELEMENTS:
            raise ShapeError("too large for a quick test")
        node = p.Input(f"x{len(self.values)}", Spec(shape, dtype), self.chance(0.25))()
        self.values[node] = self.array(shape, dtype)
        return node

    def operand(self, shape, dtype):
        """Something of exactly this type: an earlier node, a literal or a new input."""
        size = math.prod(shape)
        fitting = [x for x in self.nodes if x.spec.size == size or _broadcasts(x.shape, shape)]
        if fitting and self.chance(0.55):
            x = ops.cast(self.random.choice(fitting), dtype)
            if x.shape == shape[::-1] and self.chance(0.5):
                return ops.transpose(x, range(x.ndim)[::-1])
            return ops.reshape(x, shape) if x.spec.size == size else ops.broadcast_to(x, shape)
        if self.chance(0.25):
            return ops.full(shape, np.asarray(self.random.choice(LITERALS)).astype(dtype), dtype)
        stored = [1 if self.chance(0.25) else n for n in shape]
        if not is_open(size) and size < 5000 and self.chance(0.15):
            return ops.broadcast_to(ops.constant(self.array(stored, dtype)), shape)
        return ops.broadcast_to(self.input(stored, dtype), shape)

    def pair(self, x):
        return self.random.sample([x, self.operand(x.shape, x.dtype)], 2)

    def function(self, table, x, usual):
        names = [name for name, function in table.items() if x.spec.kind in function.kinds]
        common = [name for name in usual if name in names]
        return self.random.choice(common if common and self.chance(0.6) else names)

    def combiner(self, x, *more):
        names = ["max", "min", *more] if x.dtype == BOOL else ["add", "add", "max", "min", *more]
        return self.random.choice([n for n in names if x.dtype != BOOL or n != "mul"])

    def region(self, x):
        parts = []
        for size in x.shape:
            start, stop = sorted(self.random.randint(0, size) for _ in range(2))
            part = slice(start, stop + 1, self.random.choice([1, 1, 1, 2, 3]))
            turned = slice(stop, start - 1 if start else None, -part.step)
            parts.append(self.random.choice([slice(None), slice(None), part, part, turned]))
        return ops.sliced(x, parts)

    def indices(self, x):
        shape = self.some(self.random.randint(0, 2), 1, 2, 3, 5, 17)
        found = []
        for size in x.shape[: self.random.choice([1, 1, 2, 3])]:
            if shape and always(size - math.prod(shape)) and self.chance(0.2):
                found.append(ops.reshape(p.Iota(math.prod(shape))(), shape))
            else:
                index = self.operand(shape, np.dtype("int64"))
                found.append(ops.binary("mod", index, 2 * size) - size)
        return found


def _broadcasts(shape, to):
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1]))


def _inside(g, fn, x):
    """For smooth graphs, x squeezed into the part of fn's domain where fn is tame."""
    tame = ("neg", "abs", "sin", "cos", "tanh", "atan", "erf", "add", "sub", "mul", "max", "min")
    if not g.smooth or x.spec.kind != "f" or fn in (*tame, "copysign"):
        return x
    return ops.unary("sin", x) * 0.3 + (1.5 if fn == "acosh" else 0.6)


def unary(g, x):
    fn = g.function(p.UNARY, x, ["neg", "abs", "exp", "tanh"])
    return ops.unary(fn, _inside(g, fn, x))


def binary(g, x):
    fn = g.function(p.BINARY, x, ["add", "sub", "mul", "max", "div"])
    return ops.binary(fn, *[_inside(g, fn, y) for y in g.pair(x)])


def select(g, x):
    condition = ops.compare(g.random.choice(list(p.COMPARE)), *g.pair(x))
    return condition if not g.smooth and g.chance(0.2) else ops.select(condition, *g.pair(x))


def cast(g, x):
    dtype = g.dtype()
    if dtype.itemsize == x.dtype.itemsize and BOOL not in (dtype, x.dtype) and g.chance(0.3):
        return p.Bitcast(dtype)(x)
    return p.Cast(dtype)(x)


def reshape(g, x):
    shape, left = [], x.spec.size
    for _ in range(g.random.randint(0, 3)):
        shape.append(g.random.choice([n for n in range(1, 70) if left % n == 0]))
        left //= shape[-1]
    return p.Reshape((*shape, left))(x)


def transpose(g, x):
    return p.Transpose(tuple(g.random.sample(range(x.ndim), x.ndim)))(x)


def broadcast(g, x):
    shape = list(x.shape)
    if x.ndim < 5:
        shape.insert(g.random.randint(0, x.ndim), 1)
    return ops.broadcast_to(ops.reshape(x, shape), [g.size() if n == 1 else n for n in shape])


def set_slice(g, x):
    region = g.region(x)
    if region is x:
        widths = [g.some(x.ndim, 0, 0, 1, 2, -1) for _ in range(2)]
        return ops.pad(x, *widths, g.operand((), x.dtype), g.some(x.ndim, 1, 1, 1, 2))
    patch = binary(g, region) if g.chance(0.3) else g.operand(region.shape, x.dtype)
    return p.SetSlice(region.op.starts, region.op.steps)(x, patch)


def concat(g, x):
    if not x.ndim:
        return None
    axis, parts = g.axis(x), [x]
    for _ in range(g.random.randint(1, 3)):
        size = x.shape[axis] if g.chance(0.5) else g.size()
        parts.append(g.operand((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype))
    return ops.concat(g.random.sample(parts, len(parts)), axis)


def reduce(g, x):
    axes = [-1] if x.ndim and g.chance(0.4) else [a for a in range(x.ndim) if g.chance(0.5)]
    return ops.reduce(g.combiner(x, "mul"), x, axes, keepdims=g.chance(0.5))


def normalize(g, x):
    """A reduction put back beside its operand, as in a softmax or a layer norm."""
    if not x.ndim:
        return None
    total = ops.reduce(g.combiner(x), x, [g.random.choice([-1, g.axis(x)])], keepdims=True)
    return x ^ total if x.dtype == BOOL else x - total


def scan(g, x):
    return p.Scan(g.combiner(x, "mul"), g.axis(x))(x) if x.ndim else None


def order(g, x):
    if not x.ndim or not x.spec.size:
        return None
    axis = g.axis(x)
    if g.chance(0.5):
        index = ops.arg_reduce(g.random.choice(["max", "min"]), x, axis, keepdims=True)
    else:
        index = p.ArgSort(axis)(x)
    return ops.gather(x, *ops.indices_along(index, axis)) if g.smooth or g.chance(0.5) else index


def matmul(g, x):
    if not x.ndim or x.dtype == BOOL:
        return None
    batch = x.shape[:-2] if g.chance(0.5) else ()
    if x.ndim > 1 and g.chance(0.3):
        return ops.matmul(g.operand((*batch, g.size(), x.shape[-2]), x.dtype), x)
    if g.chance(0.3):
        return ops.matmul(
            x, ops.move_axis(g.operand((*batch, g.size(), x.shape[-1]), x.dtype), -1, -2)
        )
    return ops.matmul(x, g.operand((*batch, x.shape[-1], g.size()), x.dtype))


def gather(g, x):
    if not x.ndim or not x.spec.size:
        return None
    return ops.gather(x, *g.indices(x))


def scatter(g, x):
    if not x.ndim or not x.spec.size:
        return None
    indices = g.indices(x)
    if g.chance(0.2):  # one write to each line of a background
        axis = g.axis(x)
        lines = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        index = ops.binary("mod", g.operand(lines, np.dtype("int64")), -x.shape[axis])
        x, indices = g.operand(x.shape, x.dtype), ops.indices_along(index, axis)
    updates = g.operand(indices[0].shape + x.shape[len(indices) :], x.dtype)
    return ops.scatter(g.combiner(x, "set", "set", "mul"), x, updates, *indices)


def windows(g, x):
    if not x.ndim:
        return None
    rank = g.random.randint(1, min(x.ndim, 2))
    steps = g.some(rank, 1, 2, 2, 3), g.some(rank, 1, 1, 2, 3), g.some(rank, 1, 1, 1, 2)
    if x.ndim < 4 and g.chance(0.3):
        return p.Windows(*steps)(x)
    return p.Pool(g.combiner(x), *steps, g.some(rank, 0, 0, 1), g.some(rank, 0, 0, 1))(x)


def conv(g, x):
    if x.ndim < 2 or x.dtype == BOOL or not 0 < largest(x.spec.size) < 20_000:
        return None
    x = ops.reshape(x, (1, *x.shape)) if x.ndim == 2 or (x.ndim == 3 and g.chance(0.5)) else x
    rank, channels = x.ndim - 2, x.shape[1]
    groups = g.random.choice([1, 1, channels, math.gcd(channels, 2)])
    filters = groups * g.random.choice([1, 2, 3] if groups > 2 or g.smooth else [1, 3, 8, 16, 19])
    w = g.operand((filters, channels // groups, *g.some(rank, 1, 2, 3, 3)), x.dtype)
    steps = g.some(rank, 1, 1, 2, 3), g.some(rank, 1, 1, 1, 2)
    pads = [g.some(rank, 0, 0, 1, 1, 2, -1) for _ in range(2)]
    return p.Conv(*steps, *pads, g.some(rank, 1, 1, 1, 1, 2), groups)(x, w)


STEPS = {
    unary: 8,
    binary: 16,
    select: 4,
    cast: 4,
    reshape: 4,
    transpose: 5,
    broadcast: 3,
    Generator.region: 5,
    set_slice: 4,
    concat: 3,
    reduce: 6,
    normalize: 4,
    scan: 2,
    order: 2,
    matmul: 6,
    gather: 3,
    scatter: 3,
    windows: 3,
    conv: 4,
}
