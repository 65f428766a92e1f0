"""Which values differ between the lanes, when a loop's iterations run side by side in vectors."""

from collections.abc import Sequence

from fusery.graph.primitives import Binary, Cast, Select
from fusery_compiler.ir.linear import Linear, Register, Scalar, registers_in
from fusery_compiler.ir.procedures import Branch, Let, Loop, Read, Statement, Wrap

_MOSTLY_KEEP = (*map(Binary, ("min", "max", "mod", "fmod", "and")), Select())


class Lanes:
    """The index of a loop within is the same in all lanes, though some may leave it early."""

    def __init__(self, loop: Loop) -> None:
        self.index, self.private = loop.index, set(loop.private)
        self.varying = {loop.index, *loop.carried}
        self._steps = {loop.index: 1}  # from lane to lane, at least away from an array's edges
        self._follow(loop.body.statements)

    def varies(self, *scalars: Scalar) -> bool:
        return not self.varying.isdisjoint(registers_in(scalars))

    def diverges(self, loop: Loop) -> bool:
        return self.varies(loop.count, loop.go, loop.body.yields[0])

    def stride(self, x: Linear) -> int | None:
        """What it grows by from lane to lane, if that is sure."""
        others = [each for each, _ in x.terms if each is not self.index]
        return None if self.varies(*others) else x.factor(self.index)

    def usual_stride(self, x: Scalar) -> int | None:
        """The same for an index that is wrapped or clamped, which a vector must test."""
        terms = x.terms if isinstance(x, Linear) else [(each, 1) for each in registers_in([x])]
        if any(each in self.varying and each not in self._steps for each, _ in terms):
            return None
        return sum(self._steps.get(each, 0) * factor for each, factor in terms)

    def _follow(self, statements: Sequence[Statement]) -> None:
        for each in statements:
            match each:
                case Let(result, op, operands) if self.varies(*operands):
                    keeps = op in _MOSTLY_KEEP or op == Cast(result.dtype)
                    self._add(result, operands[isinstance(op, Select) :] if keeps else ())
                case Wrap(result, value, limit) if self.varies(value, limit):
                    self._add(result, [value])
                case Read(result, memory, address) if (
                    self.varies(address) or memory in self.private
                ):
                    self._add(result)
                case Branch(results, condition, yes, no):
                    self._follow([*yes.statements, *no.statements])
                    for result, *options in zip(results, yes.yields, no.yields):
                        if self.varies(condition, *options):
                            self._add(result)
                case Loop():
                    self._follow_loop(each)

    def _follow_loop(self, loop: Loop) -> None:
        values: Sequence[Scalar] = loop.initial
        new = True
        while new:
            self.varying.update(x for x, value in zip(loop.carried, values) if self.varies(value))
            self._follow(loop.body.statements)
            values = loop.body.yields[1:]
            new = any(self.varies(y) and not self.varies(x) for x, y in zip(loop.carried, values))
        for result, carried in zip(loop.results, loop.carried):
            if self.varies(carried) or self.diverges(loop):
                self._add(result)

    def _add(self, result: Register, like: Sequence[Scalar] = ()) -> None:
        self.varying.add(result)
        self._steps.pop(result, None)
        steps = {self.usual_stride(x) for x in like if self.varies(x)}
        if len(steps) == 1 and (step := steps.pop()):
            self._steps[result] = step
