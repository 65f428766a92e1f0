import itertools

from fusery_compiler.search import outward
from fusery_compiler.transform import Script, mlir_context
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
