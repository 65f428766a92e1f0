"""What a program needs of its sizes, where their bounds do not settle it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from fusery.documents import expect
from fusery.sizes.expressions import Dim, always, dims_in, is_open, largest, substitute
from fusery.sizes.text import from_data, to_data


class Condition(NamedTuple):
    left: int
    relation: Literal["==", "<="]
    right: int

    @property
    def margin(self) -> int:
        return self.right - self.left

    @property
    def always_holds(self) -> bool:
        return always(self.margin) and (self.relation == "<=" or always(-self.margin))

    @property
    def never_holds(self) -> bool:
        return always(-self.margin - 1) or (self.relation == "==" and always(self.margin - 1))

    def at(self, values: Mapping[Dim, int]) -> "Condition":
        left, right = (substitute(size, values) for size in (self.left, self.right))
        return Condition(left, self.relation, right)

    def to_data(self) -> list[Any]:
        return [to_data(self.left), self.relation, to_data(self.right)]

    @staticmethod
    def from_data(data: Any) -> "Condition":
        left, relation, right = data
        return Condition(from_data(left), expect(relation, str), from_data(right))

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def common(sizes: Iterable[int]) -> int | None:
    """The plainest of some sizes that must be equal at run time, or None if they cannot be."""

    def intricacy(size: int) -> tuple[object, ...]:
        from_data = any(dim.source for dim in dims_in([size]))
        return is_open(size), from_data, largest(size), len(str(size)), str(size)

    first, *others = sorted(sizes, key=intricacy)
    return None if any(Condition(first, "==", x).never_holds for x in others) else first
