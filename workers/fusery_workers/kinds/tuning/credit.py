"""Which change in a trial made which part of the model faster or slower."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusery.documents import Data
from fusery.tuning.keys import Choices, is_knob, knobs_in, subject_of

Owners: TypeAlias = list[str | None]


@dataclass(frozen=True)
class Variant:
    """One way to build the model, as JSON values."""

    choices: Choices  # those that are not the defaults
    launches: list[Data]  # the `kernel` and `nodes` of each, in the order of a call
    decisions: Data  # by key: the `default`, `options` and `nodes`
    plan: str = ""  # a blob
    code: str = ""  # the blob of its manifest

    def reach(self, key: str) -> set[int]:
        """The launches that a choice bears on."""
        launches = enumerate(self.launches)
        if is_knob(key):
            return {i for i, launch in launches if launch["kernel"] == subject_of(key)}
        nodes = set(self.decisions[key]["nodes"] if key in self.decisions else ())
        return {i for i, launch in launches if not nodes.isdisjoint(launch["nodes"])}

    @property
    def identities(self) -> list[str]:
        """For each launch, a text that is the same in every variant that leaves it alone."""
        knobs = knobs_in(self.choices)
        return [repr((x, sorted(knobs.get(x["kernel"], {}).items()))) for x in self.launches]


def owners(base: Variant, trial: Variant, keys: Sequence[str]) -> list[Owners]:
    """For each launch of the base, and then of the trial, the changed choice that answers for it.

    The launch after a changed one counts too, since it finds its operands in other caches.
    """
    sides = base.identities, trial.identities
    changed = set(sides[0]) ^ set(sides[1])
    owner: dict[str, str | None] = {}
    for variant, identities in zip((base, trial), sides):
        for launch, identity, following in zip(variant.launches, identities, [*identities[1:], ""]):
            if identity in changed:
                owner[identity] = _nearest(launch, base, keys)
                owner.setdefault(following, owner[identity])
    return [[owner.get(identity) for identity in identities] for identities in sides]


def times_of(key: str, race: Data, theirs: Owners, ours: Owners) -> tuple[float, float]:
    """The seconds of a change's launches, before and after.

    What nothing has changed shows how much luckier one build was, as with its pages of memory.
    """

    def totals(wanted: str | None) -> list[float]:
        sides = zip(race["base"], theirs, strict=True), zip(race["own"], ours, strict=True)
        return [sum(seconds for seconds, owner in side if owner == wanted) for side in sides]

    (before, after), (usual, now) = totals(key), totals(None)
    return before, after * (usual / now if usual > sum(race["base"]) / 4 else 1)


def _nearest(launch: Data, base: Variant, keys: Sequence[str]) -> str | None:
    """A decision's effects may spread beyond its own nodes, as those of a layout do."""
    distances = {key: 0 for key in keys if subject_of(key) == launch["kernel"]}
    for key in base.decisions.keys() & keys:
        apart = [abs(a - b) for a in base.decisions[key]["nodes"] for b in launch["nodes"]]
        distances |= {key: min(apart)} if apart else {}
    return min(sorted(distances), key=distances.__getitem__, default=None)
