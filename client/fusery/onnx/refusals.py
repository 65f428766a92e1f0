"""Everything in a model that cannot be imported, gathered into one error."""

from dataclasses import dataclass, field

from fusery.errors import FuseryError, UnsupportedError


@dataclass
class _Refusal:
    example: str
    reason: str
    places: set[str] = field(default_factory=set)  # so that an unrolled node counts once


class Refusals:
    def __init__(self) -> None:
        self._by_operator: dict[str, _Refusal] = {}
        self.certain = False

    def add(self, operator: str, place: str, example: str, reason: str) -> None:
        self.certain = True
        self.suspect(operator, place, example, reason)

    def suspect(self, operator: str, place: str, example: str, reason: str) -> None:
        """Note what we could not try, and would most likely refuse. It is listed with the rest."""
        self._by_operator.setdefault(operator, _Refusal(example, reason)).places.add(place)

    def error(self, also: FuseryError | None = None) -> UnsupportedError:
        lines, listed = ["the model uses what Fusery cannot import:"], []
        for operator, refusal in sorted(self._by_operator.items()):
            count, example, reason = len(refusal.places), refusal.example, refusal.reason
            uses = f"1 use, {example}" if count == 1 else f"{count} uses, such as {example}"
            lines.append(f"  {operator} ({uses}): {reason}")
            listed.append(
                {"operator": operator, "count": count, "example": example, "reason": reason}
            )
        if also:
            lines.append(f"  and {also.message}")
        return UnsupportedError(
            "\n".join(lines),
            hint="export the model without these parts; docs/operators.md lists what is supported",
            details={"operators": listed},
        )
