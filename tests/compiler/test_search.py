import itertools

import numpy as np

import fusery as fy
from fusery.options import Options
from fusery_compiler import driver
from fusery_compiler.search import outward
from fusery_compiler.transform import Script, mlir_context
from tests.compiling import plan_of
from tests.scheduling import alternatives, at_most, knob, script


def test_the_search_moves_outward_until_it_has_been_everywhere():
    with mlir_context():
        parsed = Script(script(knob("a", [1, 2, 3, 4]), knob("b", [5, 6, 7]), at_most("a", 3)))
        found = list(outward(parsed, {"a": 2, "b": 6}))
        assert sorted(map(repr, found)) == sorted(map(repr, parsed.enumerate()))
    pairs = [(each["a"], each["b"]) for each in found]
    assert pairs[0] == (2, 6)
    assert set(pairs[1:5]) == {(1, 6), (3, 6), (2, 5), (2, 7)}


def test_choices_in_unselected_regions_add_no_candidates():
    with mlir_context():
        parsed = Script(script(alternatives("way", "", knob("a", [1, 2]))))
        found = list(outward(parsed, {"way": 0}))
    assert found == [{"way": 0}, {"way": 1, "a": 1}, {"way": 1, "a": 2}]


def test_a_huge_space_is_not_listed_first():
    with mlir_context():
        parsed = Script(script(*(knob(f"k{i}", list(range(9))) for i in range(20))))
        centre = {f"k{i}": 4 for i in range(20)}
        for near in itertools.islice(outward(parsed, centre), 1, 41):
            assert sum(abs(near[name] - 4) for name in centre) == 1


def test_the_built_in_space_drops_tiles_that_overflow_the_registers():
    graph = fy.trace(np.matmul, fy.Spec((96, 32), "float32"), fy.Spec((32, 16), "float32"))
    [source] = plan_of(graph, target="x86-64-v3").kernels.values()
    text, default = driver.kernel_space(source, "x86-64-v3", Options())
    with mlir_context():
        parsed = Script(text)
        [rows] = [choice for choice in parsed.choices() if choice.name == "tile_rows_0"]
        allowed = [n for n in rows.options if parsed.active(default | {rows.name: n})]
    assert (max(rows.options), max(allowed)) == (12, 6)  # 6 x 2 sums and 2 of b, in 15 registers


def test_a_gpus_space_drops_the_tiles_that_float64_makes_too_large():
    graph = fy.trace(np.matmul, fy.Spec((96, 32), "float64"), fy.Spec((32, 96), "float64"))
    [source] = plan_of(graph, target="opencl").kernels.values()
    text, default = driver.kernel_space(source, "opencl", Options())
    with mlir_context():
        assert {each["tile_rows"] for each in outward(Script(text), default)} == {16, 32, 64}
