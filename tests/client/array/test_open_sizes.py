"""Every function in the table with open axes: at each size it agrees with NumPy, or refuses."""

import collections
import dataclasses

import numpy as np
import pytest

import fusery as fy
from fusery import trees
from fusery.graph.interpreter import interpret
from tests.client.array.differential.subjects import SUBJECTS
from tests.client.array.differential.verdicts import AGREED, INVALID, REFUSED, judge
from tests.client.array.test_differential import EXAMPLES, _same_calls_in_any_run, verdicts  # noqa: F401

# These take every open size as it comes.
NEVER_REFUSED = """sum var cumsum sort argsort concatenate stack tile roll tril diff transpose
    flip nonzero flatnonzero argwhere union1d add tanh ravel append outer"""
NEED_ORDER = ("searchsorted", "interp")  # which resizing an array does not keep
# With no elements, NumPy's counts of weights are integers, and it refuses an extra axis of 0.
ODD_WHEN_EMPTY = ("bincount", "copyto")


def opened(inputs):
    """Equal sizes share a dim. Those of 1 stay fixed, since they may broadcast."""

    def spec(x):
        return fy.Spec([n if n == 1 else fy.Dim(f"n{n}", 40, 0) for n in x.shape], x.dtype)

    return [spec(x) if isinstance(x, np.ndarray) else x for x in inputs]


def resized(inputs, change):
    def resize(x):
        return np.resize(x, [n if n == 1 else change(n) for n in x.shape])

    return [resize(x) if isinstance(x, np.ndarray) else x for x in inputs]


def judge_at_several_sizes(call, compile_graph):
    """The verdict at the sizes that were drawn. At the others it only must not be wrong."""
    graphs = []

    def run(program, *inputs):
        if not graphs:
            graph = fy.trace(program, *opened(call.inputs))
            graphs.extend([graph, compile_graph(graph)])
        graph, function = graphs
        return graph.results.unflatten(function(*inputs))

    def judged(call):
        is_odd = call.subject.name.endswith(ODD_WHEN_EMPTY) and not all(map(np.size, call.inputs))
        return INVALID if is_odd else judge(call, run)

    verdict = judged(call)
    # Such a call was given no out=, so at sizes that fit it would leave garbage.
    has_gaps = verdict == INVALID and "where" in call.given
    if graphs and not has_gaps and not call.subject.name.endswith(NEED_ORDER):
        for change in (lambda n: 0, lambda n: 1, lambda n: n + 2):
            judged(dataclasses.replace(call, inputs=resized(call.inputs, change)))
    return verdict


def interpreting(graph):
    return lambda *inputs: interpret(graph, *inputs)


def compiling(graph):
    program = fy.Client().compile(graph).load()
    return lambda *inputs: trees.flatten(program(*inputs))[0]


def walk(names, examples, compile_graph=interpreting):
    def judged(call, _):
        return judge_at_several_sizes(call, compile_graph)

    return {name: verdicts(name, EXAMPLES or examples, judge=judged) for name in names}


@pytest.mark.parametrize("examples", [3, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("part", range(8))
def test_the_table(part, examples):
    total = sum(walk(list(SUBJECTS)[part::8], examples).values(), collections.Counter())
    assert total[AGREED] >= 0.8 * total.total(), total


def test_what_is_natural_is_not_refused():
    counts = walk([f"np.{name}" for name in NEVER_REFUSED.split()], 6)
    assert not [name for name, count in counts.items() if count[REFUSED]]


@pytest.mark.slow
@pytest.mark.parametrize("name", list(SUBJECTS)[::5])
def test_the_table_compiled(name):
    assert walk([name], 2, compiling)[name].total() == 2
