"""Which change in a trial made which part of the model faster or slower."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusery.documents import Data
from fusery.tuning.keys import Choices, is_knob, knobs_in, subject_of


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


def parts(base: Variant, trial: Variant, keys: Sequence[str]) -> Data:
    """For each changed choice, the launches that it answers for: the `base`'s, and its `own`.

    The launch after a changed one counts too, since it finds its operands in other caches.
    """
    sides = {"base": base.identities, "own": trial.identities}
    changed = set(sides["base"]) ^ set(sides["own"])
    owner: dict[str, str | None] = {}
    for variant, identities in zip((base, trial), sides.values()):
        for launch, identity, following in zip(variant.launches, identities, [*identities[1:], ""]):
            if identity in changed:
                owner[identity] = _nearest(launch, base, keys)
                owner.setdefault(following, owner[identity])
    found = {
        key: {
            side: [i for i, identity in enumerate(identities) if owner.get(identity) == key]
            for side, identities in sides.items()
        }
        for key in keys
    }
    return {key: part for key, part in found.items() if all(part.values())}


def _nearest(launch: Data, base: Variant, keys: Sequence[str]) -> str | None:
    """A decision's effects may spread beyond its own nodes, as those of a layout do."""
    distances = {key: 0 for key in keys if subject_of(key) == launch["kernel"]}
    for key in base.decisions.keys() & keys:
        apart = [abs(a - b) for a in base.decisions[key]["nodes"] for b in launch["nodes"]]
        distances |= {key: min(apart)} if apart else {}
    return min(sorted(distances), key=distances.__getitem__, default=None)
