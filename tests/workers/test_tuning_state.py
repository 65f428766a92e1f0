"""What a search concludes from its measurements, and what the registry keeps of them."""

from dataclasses import replace

from fusery_registry.builds.tuning import BUILT_IN, Tuning, TuningKey
from fusery_registry.stores import MemoryStore
from fusery_workers.kinds.tuning.state import KernelSearch, State


def trial(name, score, wins=1.0, status="ok"):
    outcome = {"status": status, "score": score, "value": score, "metadata": {"wins": wins}}
    return {"digest": name, "choices": {"k": name}, **outcome}


def search(*trials, work=1, launches=1, **fields):
    subject = {"work": work, "launches": launches}
    return KernelSearch(subject, trials=list(trials), default=next(iter(trials), None), **fields)


def test_the_finalists_are_the_clear_leaders_and_the_holder():
    trials = trial("default", 1), trial("close", 0.99), trial("fast", 0.8)
    found = search(*trials, earlier=[trial("old", 0.9)], best=trial("holder", 1.2)).finalists
    assert [each["digest"] for each in found] == ["fast", "old", "holder"]


def test_a_winner_must_be_clearly_and_steadily_faster():
    fresh = search(trial("default", 1))
    lucky, narrow, real = trial("lucky", 0.7, wins=0.6), trial("narrow", 0.99), trial("real", 0.9)
    assert fresh.winner([lucky, narrow, trial("wrong", 0.1, status="failed")]) is None
    assert fresh.winner([lucky, narrow, real]) == real
    held = search(trial("default", 1), best=narrow)
    assert held.winner([narrow]) == narrow
    assert held.winner([trial("narrow", 1.05)]) is None


def test_a_winner_must_not_be_much_slower_at_other_sizes():
    narrow, broad = trial("narrow", 0.5), trial("broad", 0.9)
    narrow["metadata"]["elsewhere"], broad["metadata"]["elsewhere"] = 1.4, 1.02
    assert search(trial("default", 1)).winner([narrow, broad]) == broad


def test_trials_go_to_the_kernels_that_take_the_most_time():
    once, often = search(trial("a", 1), work=9), search(trial("b", 1), launches=6)
    state = State([once, often], started=0, on="worker", processor="any")
    assert state.most_promising(timed=True) == 1
    assert state.most_promising(timed=False) == 0
    often.trials *= 30
    assert state.most_promising(timed=True) == 0
    once.exhausted = often.exhausted = True
    assert state.most_promising(timed=True) is None


def test_records_prefer_the_same_processor_and_trials_last_one_toolchain():
    tuning = Tuning(MemoryStore())
    zen = TuningKey("k" * 64, "x86-64-v3", BUILT_IN, {}, "Zen 3")
    lake, unseen = replace(zen, processor="Ice Lake"), replace(zen, processor="Haswell")
    tuning.add_trials(zen, "old", [trial("a", 0.9)])
    assert tuning.best(zen) is None  # nothing is confirmed yet
    before = tuning.generation()
    tuning.set_best(zen, "old", trial("a", 0.9))
    tuning.set_best(lake, "old", trial("b", 0.9))
    assert tuning.generation() != before
    assert [tuning.best(key)["digest"] for key in (zen, lake, unseen)] == ["a", "b", "b"]
    assert tuning.best(replace(zen, script="a user's")) is None
    assert len(tuning.read(zen, "old")["trials"]) == 1
    assert (tuning.read(zen, "new")["trials"], tuning.read(zen, "new")["best"]["digest"]) == (
        [],
        "a",
    )
