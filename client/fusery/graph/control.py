"""Loops and branches. Each has several results, which only `Result` nodes may read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fusery.errors import GraphError, ShapeError
from fusery.graph import ops
from fusery.graph.bodies import Body, Region
from fusery.graph.interpreter import evaluate
from fusery.graph.node import Node, Operand, Primitive, primitive
from fusery.graph.primitives import Constant, Result
from fusery.graph.spec import BOOL, INT64, Array, Spec
from fusery.sizes import Dim, dims_in

FLAG, COUNT = Spec((), BOOL), Spec((), INT64)
ENDLESS = np.iinfo(INT64).max


class Control(Primitive):
    """The node's own type is a placeholder."""

    bodies: tuple[Body, ...]

    body_type = Body
    version = 4

    def open_sizes(self) -> list[int]:
        return [dim for body in self.bodies for dim in body.given_dims]

    def at(self, values: Mapping[Dim, int]) -> Self:
        return self.with_bodies(lambda body: body.at(values))

    def with_bodies(self, change: Callable[[Body], Body]) -> Self:
        return replace(self, bodies=tuple(map(change, self.bodies)))  # type: ignore[type-var]

    def every_result(self, *operands: Node) -> list[Node]:
        node = self(*operands)
        return [Result(index, spec)(node) for index, spec in enumerate(self.results)]

    def _check_bodies(self, count: int) -> None:
        if len(self.bodies) != count:
            raise GraphError(f"a {self.tag} has {count} bodies, not {len(self.bodies)}")
        for body in self.bodies:
            ends = (size for x in (*body.inputs, *body.outputs) for size in x.shape)
            if not body.defined_dims.keys().isdisjoint(dims_in(ends)):
                raise ShapeError(
                    f"a size that is worked out inside a {self.tag} cannot shape its results",
                    hint="write them into an array of a fixed size",
                )


@primitive
class Loop(Control):
    """Steps a state, at most `count` times and while `go` holds. Its results are the last state.

    The operands are `count, go, *state, *fixed`. The body takes `index, *state, *fixed`, with an
    index that counts from 0, and gives `go, *state`.
    """

    bodies: tuple[Body, ...]

    @property
    def results(self) -> tuple[Spec, ...]:
        return tuple(x.spec for x in self.bodies[0].outputs[1:])

    @property
    def is_counted(self) -> bool:
        """Whether it is plain that no step stops it."""
        return self.bodies[0].outputs[0].op == Constant.of(True)

    def infer(self, count: Spec, go: Spec, *rest: Spec) -> Spec:
        self._check_bodies(1)
        _expect("a loop's count and condition", (COUNT, FLAG), (count, go))
        _expect("a loop's operands", _specs(self.bodies[0].inputs), (COUNT, *rest))
        state = rest[: len(self.results)]
        _expect("what a loop's step gives", (FLAG, *state), _specs(self.bodies[0].outputs))
        return FLAG

    def evaluate(self, count: Array, go: Array, *rest: Array) -> Any:
        state, fixed = list(rest[: len(self.results)]), rest[len(self.results) :]
        for index in range(int(count)):
            if not go:
                break
            go, *state = _run(self.bodies[0], [np.array(index, INT64), *state, *fixed])
        return state


@primitive
class Cond(Control):
    """Runs its first body if its first operand holds, and else its second. Both take the rest."""

    bodies: tuple[Body, ...]

    @property
    def results(self) -> tuple[Spec, ...]:
        return _specs(self.bodies[0].outputs)

    def infer(self, condition: Spec, *rest: Spec) -> Spec:
        self._check_bodies(2)
        _expect("a branch's condition", (FLAG,), (condition,))
        for body in self.bodies:
            _expect("a branch's operands", _specs(body.inputs), rest)
        _expect("what the other branch gives", self.results, _specs(self.bodies[1].outputs))
        return FLAG

    def evaluate(self, condition: Array, *rest: Array) -> Any:
        return _run(self.bodies[0 if condition else 1], rest)


@primitive
class Map(Control):
    """Runs its body for each example of a batch, and stacks the results.

    The first operand has an element for each example. Of an operand that has one axis more than
    its input, the body is given the example's row, and of any other, all.
    """

    bodies: tuple[Body, ...]

    @property
    def size(self) -> int:
        return self.bodies[0].inputs[0].spec.size

    @property
    def results(self) -> tuple[Spec, ...]:
        return tuple(self._stacked(x.spec) for x in self.bodies[0].outputs)

    def _stacked(self, spec: Spec) -> Spec:
        return Spec((self.size, *spec.shape), spec.dtype)

    def infer(self, examples: Spec, *rest: Spec) -> Spec:
        self._check_bodies(1)
        inputs = _specs(self.bodies[0].inputs)
        _expect("a map's examples", [Spec(examples.size, INT64)] * 2, [examples, *inputs[:1]])
        rows = [own if x == self._stacked(own) else x for x, own in zip(rest, inputs[1:])]
        _expect("a map's operands", inputs[1:], [*rows, *rest[len(rows) :]])
        return FLAG

    def evaluate(self, *operands: Array) -> Any:
        (body,) = self.bodies
        results = [np.zeros(spec.shape, spec.dtype) for spec in self.results]
        for index in range(self.size):
            rows = [
                x[index, ...] if x.ndim > own.ndim else x for x, own in zip(operands, body.inputs)
            ]
            for result, value in zip(results, _run(body, rows)):
                result[index] = value
        return results


def loop(
    step: Callable[..., Sequence[Operand]],
    state: Sequence[Node],
    count: Operand = ENDLESS,
    go: Operand = True,
) -> list[Node]:
    """`step(index, *state)` gives whether to go on and the new state, and may read any node."""

    def body(*parameters: Node) -> list[Node]:
        again, *new = step(*parameters)
        return [
            _as_node(again, FLAG),
            *(x if isinstance(x, Node) else ops.constant(x) for x in new),
        ]

    return loop_over(Region([COUNT, *_specs(state)], body), state, count, go)


def loop_over(region: Region, state: Sequence[Node], count: Operand, go: Operand) -> list[Node]:
    op = Loop((region.closed(region.captured),))
    return op.every_result(_as_node(count, COUNT), _as_node(go, FLAG), *state, *region.captured)


def cond(
    condition: Node, yes: Callable[[], Sequence[Node]], no: Callable[[], Sequence[Node]]
) -> list[Node]:
    """The nodes that a function makes run only if its branch is taken. It may read any node."""
    return cond_over(condition, Region([], yes), Region([], no))


def cond_over(condition: Node, *regions: Region) -> list[Node]:
    captured = list(dict.fromkeys(x for region in regions for x in region.captured))
    return Cond(tuple(each.closed(captured) for each in regions)).every_result(condition, *captured)


def _as_node(value: Operand, spec: Spec) -> Node:
    return value if isinstance(value, Node) else ops.constant(value, spec.dtype)


def _specs(nodes: Sequence[Node]) -> tuple[Spec, ...]:
    return tuple(node.spec for node in nodes)


def _expect(what: str, wanted: Sequence[Spec], found: Sequence[Spec]) -> None:
    if tuple(wanted) != tuple(found):
        raise ShapeError(f"{what} must be {list(wanted)}, not {list(found)}")


def _run(body: Body, arguments: Sequence[Array]) -> list[Array]:
    return evaluate(body.roots, dict(zip(body.inputs, arguments)))[len(body.definitions) :]
