"""Everything in a model that cannot be imported, gathered into one error."""

from dataclasses import dataclass, field

from fusery.errors import UnsupportedError
from fusery.onnx.dims import fixing


@dataclass
class _Refusal:
    example: str
    reason: str
    places: set[str] = field(default_factory=set)  # so that an unrolled node counts once


class Refusals:
    def __init__(self) -> None:
        self._by_operator: dict[str, _Refusal] = {}
        self.open_axes: list[str] = []  # that a refused node needs as numbers

    def add(self, operator: str, place: str, example: str, reason: str) -> None:
        self._by_operator.setdefault(operator, _Refusal(example, reason)).places.add(place)

    def error(self) -> UnsupportedError:
        lines, listed = ["the model uses what Fusery cannot import:"], []
        for operator, refusal in sorted(self._by_operator.items()):
            count, example, reason = len(refusal.places), refusal.example, refusal.reason
            uses = f"1 use, {example}" if count == 1 else f"{count} uses, such as {example}"
            lines.append(f"  {operator} ({uses}): {reason}")
            listed.append(
                {"operator": operator, "count": count, "example": example, "reason": reason}
            )
        hint = "export the model without these parts; docs/operators.md lists what is supported"
        return UnsupportedError(
            "\n".join(lines),
            hint=fixing(list(dict.fromkeys(self.open_axes))) if self.open_axes else hint,
            details={"operators": listed},
        )
