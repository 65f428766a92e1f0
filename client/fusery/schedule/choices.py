"""What an analysis finds in a script, as plain data that crosses HTTP."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

MAIN = "__transform_main"
OTHERS = "*"  # among selections by kernel, stands for every kernel that is not listed

# A number, a truth value, a string, a list of those, or another attribute in MLIR's syntax.
Selection: TypeAlias = Any
Guards: TypeAlias = tuple[tuple[str, int], ...]  # (alternatives, region) pairs, outermost first


@dataclass(frozen=True)
class Choice:
    """A `transform.tune.knob`, or a `transform.tune.alternatives`, which chooses a region."""

    name: str
    kind: Literal["knob", "alternatives"]
    options: tuple[Selection, ...] | None  # None where the script does not list them
    selected: Selection | None = None  # where the script has made the choice itself
    guards: Guards = ()
    location: str | None = None

    def to_data(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Choice":
        options = None if data["options"] is None else tuple(data["options"])
        return Choice(**{**data, "options": options, "guards": _guards(data)})


@dataclass(frozen=True)
class Constraint:
    """A `transform.smt.constrain_params`."""

    mlir: str  # in generic form
    operands: int
    results: int
    knobs: tuple[str | None, ...]  # for each operand, the knob that it is, if it is one
    guards: Guards = ()
    location: str | None = None

    def to_data(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Constraint":
        return Constraint(**{**data, "knobs": tuple(data["knobs"]), "guards": _guards(data)})


def _guards(data: Mapping[str, Any]) -> Guards:
    return tuple((name, region) for name, region in data["guards"])
