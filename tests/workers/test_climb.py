"""What a climb tries and keeps, on a made-up model whose launches each have one node."""

from dataclasses import replace

import pytest

from fusery_workers.kinds.tuning.climb import Climb
from fusery_workers.kinds.tuning.credit import Variant, parts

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
    assert parts(BASE, SWAPPED, [FIRST, LAST]) == {
        FIRST: {"base": [0, 1], "own": [0, 1, 2]},
        LAST: {"base": [4], "own": [5]},
    }
    turned = replace(BASE, choices={f"rows: {C}": 6})
    assert parts(BASE, turned, [f"rows: {C}", "rows: gone"]) == {
        f"rows: {C}": {"base": [2, 3, 4], "own": [2, 3, 4]}
    }


def verdict(score, wins=1, elsewhere=0):
    return {"score": score, "value": score, "metadata": {"wins": wins, "elsewhere": elsewhere}}


@pytest.mark.parametrize(
    ("second", "kept"),
    [
        (verdict(0.9), {FIRST: True}),
        (verdict(1), {}),
        (verdict(0.9, wins=0.6), {}),
        (verdict(0.9, elsewhere=1.2), {}),
    ],
)
def test_a_gain_is_kept_only_if_it_comes_twice_and_costs_little_elsewhere(second, kept):
    found = climb()
    found.learn(found.next_trial(BASE), BASE, {FIRST: verdict(0.8), LAST: verdict(1.5)})
    again = found.next_trial(BASE)
    assert (again, found.choices) == ({"changes": {FIRST: True}, "again": True}, {})
    found.learn(again, BASE, {FIRST: second})
    assert found.choices == kept


def test_a_trial_that_fails_is_halved():
    found = climb()
    found.note_failure(found.next_trial(BASE)["changes"])
    assert [found.next_trial(BASE)["changes"] for _ in "12"] == [{LAST: True}, {FIRST: True}]
