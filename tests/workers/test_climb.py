"""What a climb tries and keeps, on a made-up model whose launches each have one node."""

from dataclasses import replace

import pytest

from fusery_workers.kinds.tuning.climb import Climb
from fusery_workers.kinds.tuning.credit import Variant, owners

A, B, C, D = (letter * 64 for letter in "abcd")
FIRST, SECOND, LAST = "swap: first", "swap: second", "swap: last"


def variant(kernels, choices=None):
    launches = [{"kernel": kernel, "nodes": [node]} for node, kernel in kernels]
    asked = {FIRST: 0, SECOND: 1, LAST: 4}
    decisions = {
        k: {"default": False, "options": [False, True], "nodes": [asked[k]]} for k in asked
    }
    return Variant(choices or {}, launches, decisions)


BASE = variant(enumerate([A, B, C, C, D]))
SWAPPED = variant([(0, "x"), (0, "y"), (1, B), (2, C), (3, C), (4, "z")], {FIRST: True, LAST: True})


def climb(**fields):
    return Climb(seconds={A: 3, B: 2, C: 1, D: 2}, **fields)


def test_a_trial_has_changes_that_share_no_launch():
    found = climb()
    assert found.next_trial(BASE) == {"changes": {FIRST: True, LAST: True}, "again": False}
    assert found.next_trial(BASE)["changes"] == {SECOND: True}
    assert found.next_trial(BASE) is None


def test_a_change_answers_for_its_launches_and_the_next():
    theirs, ours = owners(BASE, SWAPPED, [FIRST, LAST])
    assert theirs == [FIRST, FIRST, None, None, LAST]
    assert ours == [FIRST, FIRST, FIRST, None, None, LAST]


def test_a_gain_is_kept_only_if_it_comes_twice_and_costs_little_elsewhere():
    race = {"base": [3, 2, 1, 1, 2], "own": [1, 1, 2, 1, 1, 3]}
    worse = race | {"own": [3, 1, 2, 1, 1, 2]}
    for races, kept in ([race], {FIRST: True}), ([worse], {}), ([race, worse], {}):
        found = climb()
        ratios = found.learn(found.next_trial(BASE), BASE, SWAPPED, [race])
        assert ratios == pytest.approx({FIRST: 0.8, LAST: 1.5})
        assert not found.choices
        again = found.next_trial(BASE)
        assert again == {"changes": {FIRST: True}, "again": True}
        alone = replace(SWAPPED, launches=[*SWAPPED.launches[:-1], BASE.launches[-1]])
        fair = [each | {"own": [*each["own"][:-1], 2]} for each in races]
        found.learn(again, BASE, alone, fair)
        assert found.choices == kept


def test_a_build_that_is_faster_throughout_was_only_lucky():
    found = climb(knobs={f"rows: {A}": {"default": 4, "options": [4, 6]}})
    trial = {"changes": {f"rows: {A}": 6}, "again": False}
    race = {"base": [3, 2, 1, 1, 2], "own": [2.7, 1.8, 0.9, 0.9, 1.8]}
    built = replace(BASE, choices=trial["changes"])
    assert found.learn(trial, BASE, built, [race]) == pytest.approx({f"rows: {A}": 1})


def test_a_trial_that_fails_is_halved():
    found = climb()
    found.note_failure(found.next_trial(BASE)["changes"])
    assert [found.next_trial(BASE)["changes"] for _ in "12"] == [{LAST: True}, {FIRST: True}]
