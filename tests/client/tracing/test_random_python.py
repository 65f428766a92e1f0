"""Random programs agree with CPython and NumPy, or are refused."""

import copy
import os

import numpy as np
import pytest

import fusery as fy
from fusery.errors import RaisedError, TraceError
from fusery.graph.interpreter import interpret
from tests import python_programs

FIRST = int(os.environ.get("FUSERY_TEST_SEED", 0))


def interpreted(function, args):
    """The results, and then the arrays `a` and `m` as the function leaves them."""
    graph = fy.trace(lambda *given: (*function(*given), *given[:2]), *args, donate_argnums=(0, 1))
    return lambda *given: interpret(graph, *given)[:11]


def compiled(function, args):
    run = fy.jit(function)
    run.graph(*args)
    return lambda *given: (*run(*given), *given[:2])


def is_run(seed, folder, prepare):
    """False if it is refused. One build serves two calls."""
    function = python_programs.load(seed, folder)
    calls = [python_programs.arguments(2 * seed + i) for i in range(2)]
    try:
        run = prepare(function, calls[0])
    except TraceError as error:
        assert error.hint and error.where, seed
        return False
    except UnboundLocalError:  # on every path
        with pytest.raises(UnboundLocalError):
            function(*calls[0])
        return True
    for args in calls:
        plain = copy.deepcopy(args)
        try:
            expected = (*function(*plain), *plain[:2])
        except UnboundLocalError:
            with pytest.raises((UnboundLocalError, RaisedError)):
                run(*args)
            continue
        for place, (ours, wanted) in enumerate(zip(run(*args), expected, strict=True)):
            np.testing.assert_array_equal(ours, wanted, f"seed {seed}, result {place}")
    return True


def check(seeds, folder, prepare):
    refused = [seed for seed in seeds if not is_run(FIRST + seed, folder, prepare)]
    assert len(refused) <= len(seeds) // 2, refused


def test_a_few(tmp_path):
    check(range(8), tmp_path, interpreted)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(8, 133, 25))
def test_many(tmp_path, start):
    check(range(start, start + 25), tmp_path, interpreted)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(300, 324, 6))
def test_compiled(tmp_path, start):
    check(range(start, start + 6), tmp_path, compiled)
