"""What is known of integers at one point of a procedure. A claim says that a sum is at least 0.

Claims are about sums as mathematics has them, so only one that `fits` an int64 may be claimed.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

import numpy as np

from fusery.graph.spec import BOOL, INT64, DType
from fusery_compiler.ir.linear import Linear, Register, Scalar, registers_in, value_of

Range: TypeAlias = tuple[int, int]
_Terms: TypeAlias = tuple[tuple[Register, int], ...]

_MOST_CLAIMS = 200  # in a proof, beyond which it is given up


@cache
def limits(dtype: DType) -> Range:
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


LOWEST, HIGHEST = limits(INT64)


@dataclass(frozen=True)
class Facts:
    ranges: Mapping[Register, Range] = field(default_factory=dict)
    claims: Mapping[Register, tuple[Linear, ...]] = field(default_factory=dict)  # by the latest

    def bounds(self, x: Scalar) -> Range:
        if isinstance(x, Register):
            return self.ranges.get(x) or limits(x.dtype)
        if not isinstance(x, Linear):
            return int(value_of(x)), int(value_of(x))
        low = high = x.constant
        for register, factor in x.terms:
            a, b = self.bounds(register)[:: 1 if factor > 0 else -1]
            low, high = low + a * factor, high + b * factor
        return low, high

    def fits(self, *sums: Linear) -> bool:
        return all(low >= LOWEST and high <= HIGHEST for low, high in map(self.bounds, sums))

    def proves(self, claim: Linear) -> bool:
        low, high = self.bounds(claim)
        if low >= 0 or high < 0 or not any(x in self.claims for x, _ in claim.terms):
            return low >= 0
        return contradict([claim * -1 - 1, *self.about([claim])])

    def proves_within(self, index: Iterable[Linear], shape: Iterable[Linear]) -> bool:
        return all(self.proves(i) and self.proves(size - i - 1) for i, size in zip(index, shape))

    def within(self, register: Register, low: int, high: int) -> "Facts":
        old = self.bounds(register)
        new = max(low, old[0]), min(high, old[1])
        return self if new == old else Facts({**self.ranges, register: new}, self.claims)

    def claiming(self, claim: Linear) -> "Facts":
        facts, (low, high) = self, self.bounds(claim)
        if low >= 0:
            return self
        for register, factor in claim.terms:
            least, most = self.bounds(register)
            room = high // abs(factor)
            ends = (most - room, most) if factor > 0 else (least, least + room)
            facts = facts.within(register, *ends)
        if len(claim.terms) < 2 or claim in (old := self.claims.get(claim.terms[-1][0], ())):
            return facts
        return Facts(facts.ranges, {**self.claims, claim.terms[-1][0]: (*old, claim)})

    def about(self, sums: Iterable[Linear]) -> list[Linear]:
        """The claims on their registers, and on the earlier ones that those claims name."""
        pending, found = registers_in(sums), list[Linear]()
        seen: set[Register] = set()
        while pending:
            if (register := pending.pop()) not in seen:
                seen.add(register)
                x, (low, high) = Linear.of(register), self.bounds(register)
                found += [x - low] * (low > LOWEST) + [x * -1 + high] * (high < HIGHEST)
                found += self.claims.get(register, ())
                pending += registers_in(self.claims.get(register, ()))
        return found


def contradict(claims: Iterable[Linear]) -> bool:
    """Whether Fourier-Motzkin elimination shows that no integers meet them all."""
    rows: dict[_Terms, int] = {}
    while True:
        for claim in claims:
            if not claim.terms:
                if claim.constant < 0:
                    return True
                continue
            unit = math.gcd(*(factor for _, factor in claim.terms))
            terms = claim.terms if unit == 1 else tuple((x, n // unit) for x, n in claim.terms)
            rows[terms] = min(rows.get(terms, claim.constant // unit), claim.constant // unit)
        if not rows or len(rows) > _MOST_CLAIMS:
            return False
        signs = Counter((x, factor > 0) for terms in rows for x, factor in terms)
        register, _ = min(signs, key=lambda key: signs[key[0], True] * signs[key[0], False])
        held = [(terms, n) for terms in rows for x, n in terms if x is register]
        ends = [(Linear(terms, rows.pop(terms)), factor) for terms, factor in held]
        claims = [
            Linear.total([(lower, -b), (upper, a)])
            for lower, a in ends
            for upper, b in ends
            if a > 0 > b
        ]
