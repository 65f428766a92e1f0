"""Functions with effects are refused at the line that has the effect, and nothing happens."""

import collections
import heapq
import inspect
import itertools
import logging
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.random import rand
from numpy.testing import assert_array_equal

import fusery as fy

X = np.array([1, 2, 3], "f4")
BUFFER = np.zeros(3, "f4")
LOG, TABLE, SEEN, RECENT = [], {}, set(), collections.deque()
COUNT = 0
RNG, TICKETS, LOGGER = np.random.default_rng(0), itertools.count(), logging.getLogger("test")
APPEND, NAMES = LOG.append, np.array(["a", "b"])


class Counter:
    made = 0

    def __init__(self):
        self.count = 0

    def __call__(self, x):
        self.count += 1  # here


STATE, TOTALS = Counter(), collections.defaultdict(float)


def add_to_argument(x):
    x += 1  # here


def write_through_a_view(x):
    view = x.reshape(-1)[1:]
    view[0] = 0  # here


def write_captured(x):
    BUFFER[:] = x  # here


def write_global(x):
    global COUNT
    COUNT += 1  # here


def write_class(x):
    Counter.made += 1  # here


def write_function(x):
    write_function.called = True  # here


def write_dict(x):
    TABLE["last"] = x  # here


def write_default(x, memo=[]):  # noqa: B006
    memo.append(x)  # here


def make_nonlocal_writer():
    total = 0

    def write_nonlocal(x):
        nonlocal total
        total = total + x  # here

    return write_nonlocal


def swallow(x):
    try:
        print(x)  # here
    except Exception:
        return x


def import_inside(x):
    import random

    return x * random.random()  # here


def write_file(x):
    with open(os.devnull, "w") as file:  # here
        file.write("x")


MUTATIONS = [
    *(add_to_argument, write_through_a_view, write_captured, write_global, write_class),
    *(write_function, write_dict, write_default, make_nonlocal_writer(), Counter(), import_inside),
    lambda x: np.exp(x, out=x),  # here
    lambda x: np.add.at(BUFFER, [0], x[0]),  # here
    lambda x: x.sort(),  # here
    lambda x: LOG.append(1),  # here
    lambda x: heapq.heappush(LOG, 1),  # here
    lambda x: delattr(Counter, "made"),  # here
    lambda x: APPEND(1),  # here
    lambda x: vars(STATE).update(count=1),  # here
    lambda x: setattr(STATE, "other", x),  # here
    lambda x: TOTALS["new"],  # here
    lambda x: SEEN.add(1),  # here
    lambda x: RECENT.appendleft(1),  # here
    lambda x: x + next(TICKETS),  # here
    lambda x: x + np.random.normal(size=3),  # here
    lambda x: x + np.random.default_rng().random(),  # here
    lambda x: x + rand(3),  # here
    lambda x: x + RNG.random(3),  # here
    lambda x: x + random.random(),  # here
]
IO = [
    *(swallow, write_file),
    lambda x: print(f"{x.sum():.3f}"),  # here
    lambda x: sys.stdout.write("x"),  # here
    lambda x: x * time.time(),  # here
    lambda x: LOGGER.warning("x"),  # here
    lambda x: np.save(os.devnull, x),  # here
    lambda x: Path(os.devnull).read_text(),  # here
    lambda x: x * len(os.environ["PATH"]),  # here
]


def marked_line(function):
    lines, first = inspect.getsourcelines(function if hasattr(function, "__code__") else Counter)
    return first + next(i for i, line in enumerate(lines) if "# here" in line)


@pytest.mark.parametrize("function", MUTATIONS + IO)
@pytest.mark.parametrize("transform", [fy.jit, lambda f: lambda x: fy.trace(lambda y: f(y), x)])
def test_refused_at_the_line(transform, function, capsys):
    x, state = X.copy(), RNG.bit_generator.state
    with pytest.raises(fy.FuseryError, match="assume_pure") as caught:
        transform(function)(x)
    assert caught.value.where == f"test_purity.py:{marked_line(function)}"
    assert_array_equal(x, X)
    assert not (BUFFER.any() or LOG or TABLE or SEEN or RECENT or COUNT or Counter.made)
    assert RNG.bit_generator.state == state and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("LOG", lambda x: list.append(LOG, 1)),
        ("TABLE", lambda x: dict.update(TABLE, a=1)),
        ("STATE", lambda x: object.__setattr__(STATE, "count", 1)),
        ("NAMES", lambda x: NAMES.fill("c")),
    ],
)
def test_a_write_that_goes_past_the_stand_in_is_found_afterwards(name, function):
    with pytest.raises(fy.FuseryError, match=f"writes to '{name}'"):
        fy.jit(function)(X)
    assert not (LOG or TABLE or STATE.count or "c" in NAMES)


def test_text_made_of_a_traced_value_is_not_returned():
    with pytest.raises(fy.FuseryError, match="format it outside"):
        fy.jit(lambda x: (x, f"loss {x.sum():.3f}"))(X)


def test_classification(capsys):
    def local(x):
        y, parts = x.copy(), []
        y[0] = 0
        parts.append(y)
        return parts

    def both(x):
        LOG.append(x)
        print(x)

    assert fy.purity(lambda x: np.bincount(x.argsort(), minlength=3), X) is fy.Purity.PURE
    assert fy.purity(local, X) is fy.Purity.LOCAL_MUTATION
    assert {fy.purity(f, X) for f in MUTATIONS} == {fy.Purity.OUTSIDE_MUTATION}
    assert {fy.purity(f, X) for f in [*IO, both]} == {fy.Purity.IO}
    assert fy.Purity.PURE < fy.Purity.LOCAL_MUTATION < fy.Purity.OUTSIDE_MUTATION < fy.Purity.IO
    assert not LOG and not capsys.readouterr().out


def test_gradients_check_too():
    def loss(x):
        x *= 2
        return x.sum()

    for function in (loss, lambda x: (x * RNG.random()).sum()):
        with pytest.raises(fy.FuseryError, match="impure"):
            fy.grad(function)(X)


def test_containers_that_are_arguments_cannot_be_changed():
    def update(params):
        params["w"] = params["w"] * 2

    with pytest.raises(fy.FuseryError, match=r"argument 'params\.w'"):
        fy.jit(update)({"w": X})


def test_local_state_and_effects_that_do_not_run_are_fine():
    def f(params, verbose=False):
        total, params = 0, params.copy()
        params["w"] = params["w"] * 2

        def add(value):
            nonlocal total
            total = total + value

        add(params["w"])
        if verbose:
            print(total)
        return total

    assert_array_equal(fy.jit(f)({"w": X}), X * 2)
    with pytest.raises(fy.FuseryError, match="I/O"):
        fy.jit(f)({"w": X}, verbose=True)


def test_assume_pure_runs_io_once_and_keeps_writes_inside(capsys):
    @fy.jit(assume_pure=True)
    def f(x):
        global COUNT
        COUNT += 1
        print("tracing")
        LOG.append(x)
        x += np.random.default_rng().random(3).astype("f4")
        return x

    x = X.copy()
    assert_array_equal(f(x), f(x))
    assert_array_equal(x, X)
    assert capsys.readouterr().out == "tracing\n" and not LOG and not COUNT
    fy.trace(lambda x: f(x + 0), X)  # the override travels with the function
