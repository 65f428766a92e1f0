"""A climb through a whole model's choices. It says what to try, and learns from the times.

A trial makes many changes, each to other launches, and each is judged by the time of its own. One
that gains is tried once more, and is kept if it gains again.
"""

import json
import statistics
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusery.documents import Data
from fusery.schedule.choices import Selection
from fusery.tuning.keys import Choices, is_knob, name_of, subject_of
from fusery_workers.kinds.tuning.credit import Variant
from fusery_workers.kinds.tuning.state import stands

_MARGIN = 0.985  # of the time of a change's own launches, which it must stay under
_HOPEFUL_WINS = 0.65  # the share of the turns in which it must be faster, to be tried again
_LEAST_SHARE = 0.002  # of a call, for launches to be worth any change
_MOST_CHANGES = 16  # in one trial
_SPREAD = 12  # a trial leaves for later what promises this much less than its first change
# The gain to expect of a kind of change, until a few have been tried. Decisions go before knobs,
# since they replace kernels.
_HOPE_FOR_KNOB, _HOPE_FOR_DECISION, _FAINT_HOPE = 0.05, 0.1, 0.02
_SELDOM_BETTER = ("fuse down", "swap", "copy_a up", "unroll", "line_width")


class _Change(NamedTuple):
    promise: float
    key: str
    value: Selection


@dataclass
class Climb:
    """All that it knows, as JSON values."""

    choices: Choices = field(default_factory=dict)  # the best so far, less the defaults
    knobs: Data = field(default_factory=dict)  # by key: the `default` and `options`
    seconds: Data = field(default_factory=dict)  # of one launch of each kernel
    tries: Data = field(default_factory=dict)  # how often each change was made
    spent: Data = field(default_factory=dict)  # by subject: the changes since it last got better
    gains: Data = field(default_factory=dict)  # for each kind of change, those that it brought
    hopefuls: list[Data] = field(default_factory=list)  # a `key`, `value` and the seconds `saved`
    suspects: list[Choices] = field(default_factory=list)  # halves of the trials that failed

    def note_times(self, variant: Variant, seconds: Sequence[float]) -> None:
        times: dict[str, list[float]] = {}
        for launch, each in zip(variant.launches, seconds, strict=True):
            times.setdefault(launch["kernel"], []).append(each)
        self.seconds |= {kernel: sum(each) / len(each) for kernel, each in times.items()}

    def worth_turning(self, base: Variant) -> set[str]:
        """The kernels that take enough of a call for their knobs to matter."""
        totals: Counter[str] = Counter()
        for launch in base.launches:
            totals[launch["kernel"]] += self.seconds.get(launch["kernel"], 0)
        least = _LEAST_SHARE * totals.total()
        return {kernel for kernel, seconds in totals.items() if seconds > least}

    def next_trial(self, base: Variant, explore: bool = True) -> Data | None:
        """Its `changes`, and whether they are tried `again`. None if nothing is left."""
        hopefuls = [_Change(x["saved"], x["key"], x["value"]) for x in self.hopefuls]
        if changes := _apart(base, hopefuls):
            self.hopefuls = [x for x in self.hopefuls if changes.get(x["key"]) != x["value"]]
            return {"changes": changes, "again": True}
        if not explore:
            return None
        if self.suspects:
            return {"changes": self.suspects.pop(), "again": False}
        untried = list(self._untried(base))
        most = max((change.promise for change in untried), default=0)
        changes = _apart(base, [x for x in untried if x.promise * _SPREAD >= most])
        self._note_tried(changes)
        return {"changes": changes, "again": False} if changes else None

    def _note_tried(self, changes: Choices) -> None:
        for key, value in changes.items():
            change = json.dumps([key, value])
            self.tries[change] = self.tries.get(change, 0) + 1
            self.spent.setdefault(subject_of(key), []).append(change)

    def note_failure(self, changes: Choices) -> None:
        """One bad change should not take the others with it."""
        items = list(changes.items())
        self.suspects += [dict(items[0::2]), dict(items[1::2])] if len(items) > 1 else []

    def learn(self, trial: Data, base: Variant, verdicts: Data) -> None:
        """From the verdict on each change's part of the model."""
        for key, value in trial["changes"].items():
            if key not in verdicts or key not in self._offers(base):
                continue
            score, metadata = verdicts[key]["score"], verdicts[key]["metadata"]
            if trial["again"]:
                if stands(verdicts[key], _MARGIN):
                    self._keep(base, key, value)
                continue
            self.gains.setdefault(self._kind(base, key, value), []).append(max(1 - score, 0))
            if score < _MARGIN and metadata.get("wins", 0) > _HOPEFUL_WINS:
                saved = verdicts[key]["value"] * (1 - score)
                self.hopefuls.append({"key": key, "value": value, "saved": saved})

    def _keep(self, base: Variant, key: str, value: Selection) -> None:
        self.choices[key] = value
        if value == self._offers(base)[key]["default"]:
            del self.choices[key]
        self.spent.pop(subject_of(key), None)
        self.hopefuls = [x for x in self.hopefuls if (x["key"], x["value"]) != (key, value)]

    def _offers(self, base: Variant) -> Data:
        return base.decisions | self.knobs

    def _steps(self, offer: Data, key: str, value: Selection) -> int:
        """Through the options, from the present one to `value`."""
        options: list[Any] = offer["options"]
        present: Any = self.choices.get(key, offer["default"])
        return bisect(options, value) - bisect(options, present)

    def _kind(self, base: Variant, key: str, value: Selection) -> str:
        offer = base.decisions.get(key) or self.knobs[key]
        return f"{name_of(key)} {'up' if self._steps(offer, key, value) > 0 else 'down'}"

    def _untried(self, base: Variant) -> Iterator[_Change]:
        """A change promises its launches' time, times what those of its kind have gained so far."""
        times = [self.seconds.get(launch["kernel"], 0) for launch in base.launches]
        for key, offer in self._offers(base).items():
            seconds = sum(times[i] for i in base.reach(key))
            for value in offer["options"] if seconds > _LEAST_SHARE * sum(times) else ():
                change, steps = json.dumps([key, value]), abs(self._steps(offer, key, value))
                if steps and change not in self.spent.get(subject_of(key), ()):
                    doubt = steps * (1 + 3 * self.tries.get(change, 0))
                    yield _Change(seconds * self._likely_gain(base, key, value) / doubt, key, value)

    def _likely_gain(self, base: Variant, key: str, value: Selection) -> float:
        kind = self._kind(base, key, value)
        hope = _HOPE_FOR_KNOB if is_knob(key) else _HOPE_FOR_DECISION
        hopes = [_FAINT_HOPE if kind.startswith(_SELDOM_BETTER) else hope] * 3
        return statistics.fmean([*hopes, *self.gains.get(kind, ())])


def _apart(base: Variant, wanted: Sequence[_Change]) -> Choices:
    """The most promising changes that share no launch: all of them knobs, or all decisions."""
    ranked = sorted(wanted, key=lambda change: -change.promise)
    changes: Choices = {}
    taken: set[int] = set()
    for _, key, value in ranked:
        if len(changes) == _MOST_CHANGES or (changes and is_knob(key) != is_knob(min(changes))):
            continue
        if (reach := base.reach(key)) and taken.isdisjoint(reach):
            changes[key] = value
            taken |= reach if is_knob(key) else {i + step for i in reach for step in (-1, 0, 1)}
    return changes
