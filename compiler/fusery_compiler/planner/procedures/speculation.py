"""A second version of an innermost loop, for when a test before it shows that it suits vectors.

In `best[w] = max(best[w], best[w - weight] + value)`, that takes indices that do not count from
the end, and a weight that is not negative.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from fusery.graph.primitives import Binary, Compare
from fusery_compiler.ir.linear import TRUE, ZERO, Linear, Scalar, registers_in
from fusery_compiler.ir.procedures import Loop, Wrap
from fusery_compiler.planner.procedures import control, dependence
from fusery_compiler.planner.procedures.code import Access, Code
from fusery_compiler.planner.procedures.scalars import apply, assume_that

_MODEST = 2**48  # an integer within this cannot make a sum wrap around
_MOST_CLAIMS = 24


def loop(
    code: Code,
    count: Linear,
    step: Callable[..., Sequence[Scalar]],
    initial: Sequence[Scalar],
) -> list[Scalar]:
    write = partial(control.loop, code, count, step, initial)
    claims: list[Linear] = []
    written, accesses = _tried(code, write, claims)
    for propose in (_in_range, _forward):
        if written and written.combiners is None:
            new = [
                x
                for x in propose(written, accesses)
                if not any(map(code.is_inner, registers_in([x])))
            ]
            if 0 < len(new) <= _MOST_CLAIMS:
                written, accesses = _tried(code, write, claims := claims + new)
    if not written or written.combiners is None:
        return write()
    return control.branch(code, _test(code, claims), write, write)


def _tried(
    code: Code, write: Callable[[], object], claims: Sequence[Linear]
) -> tuple[Loop | None, list[Access]]:
    with code.trial() as accesses:
        assume_that(code, _test(code, claims), True)
        write()
        loops = [each for each in code.scopes[-1].statements if isinstance(each, Loop)]
    return next(iter(loops), None), accesses


def _test(code: Code, claims: Sequence[Linear]) -> Scalar:
    """Whether they all hold. Bounds come first, since the claims mean nothing without them."""
    wide = [x for claim in claims if not code.facts.fits(claim) for x in registers_in([claim])]
    bounds = [Linear.of(x) for x in dict.fromkeys(wide)]
    pairs = [pair for x in bounds for pair in ((ZERO - _MODEST, x), (x, ZERO + _MODEST))]
    pairs += [(ZERO, claim) for claim in dict.fromkeys(claims)]
    tests = (apply(code, Compare("le"), *pair) for pair in pairs)
    return reduce(partial(apply, code, Binary("and")), tests, TRUE)


def _in_range(written: Loop, accesses: Sequence[Access]) -> list[Linear]:
    wraps = [each for each in written.body.statements if isinstance(each, Wrap)]
    ends = [{written.index: end} for end in (ZERO, written.count - 1)]
    return [
        x for w in wraps for end in ends for x in (w.value.at(end), w.limit - 1 - w.value.at(end))
    ]


def _forward(written: Loop, accesses: Sequence[Access]) -> list[Linear]:
    """That of two accesses which move alike, the first is the one to reach an element first."""
    claims = []
    for first, second in dependence.pairs_of(accesses):
        for a, b in zip(first.subscripts, second.subscripts):
            if (a - b).terms and (step := a.factor(written.index)) == b.factor(written.index) != 0:
                claims.append((a - b) * (1 if step > 0 else -1))
    return claims
