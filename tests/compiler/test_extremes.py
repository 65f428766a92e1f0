import numpy as np
import pytest

import fusery as fy
from fusery_compiler.ir.estimates import volume
from tests.compiling import program_of, stages_of

LENGTH = 40_001


def passes(graph):
    return sum(volume(stage.sizes) for stage in stages_of(graph)) / graph.inputs[0].spec.size


@pytest.mark.parametrize("search", [np.argmax, np.argmin])
@pytest.mark.parametrize(
    ("dtype", "length"), [("f4", LENGTH), ("f4", 2**15), ("f2", LENGTH), ("i2", LENGTH)]
)
def test_a_long_row_is_searched_in_one_pass(search, dtype, length):
    places = [0, 1023, 1024, length - 1025, length - 1024, length - 1]
    pairs = [(first, second) for first in places for second in places]
    x = np.random.default_rng(0).integers(-9, 10, (2, len(pairs), length)).astype(dtype)
    for row, (first, second) in enumerate(pairs):
        x[:, row, [first, second]] = 10 if search is np.argmax else -10
        x[1, row, second] = np.nan if x.dtype.kind == "f" else 0
    graph = fy.trace(lambda x: search(x, -1), x)
    assert passes(graph) < 1.3
    np.testing.assert_equal(program_of(graph)(x), search(x, -1))


def test_a_whole_array_is_searched_as_one_row():
    x = np.full((300, 200), -np.inf)
    graph = fy.trace(np.argmax, x)
    assert passes(graph) < 1.3
    run = program_of(graph)
    assert run(x) == 0
    x[299, 198] = 0
    assert run(x) == x.size - 2


def test_a_loop_may_search_long_rows():
    def follow(table, at):
        for _ in range(30):
            at = table[at % 4].argmax()
        return at

    table = np.random.default_rng(0).standard_normal((4, LENGTH))
    start = np.int64(1)
    assert program_of(fy.trace(follow, table, start))(table, start) == follow(table, start)


def test_a_search_for_something_else_is_left_alone():
    def last_peak(x):
        backwards = np.arange(LENGTH, dtype=np.int32)[::-1]
        return np.where(x == x.max(), backwards, LENGTH).min()

    x = np.zeros(LENGTH, np.int32)
    x[[5, 30_000]] = 1
    assert program_of(fy.trace(last_peak, x))(x) == last_peak(x)


def test_a_search_of_an_open_row_is_left_alone():
    def first_positive(x):
        return np.where(x > 0, np.arange(x.shape[0], dtype=np.int32), 1000).min()

    run = program_of(fy.trace(first_positive, fy.Spec((fy.Dim("n", 100),), "i4")))
    assert run(np.array([0, -1, 5, 7], np.int32)) == 2
