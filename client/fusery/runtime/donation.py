"""Updating arguments in place, when they are not all dense, writeable and apart."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fusery.errors import ArgumentError
from fusery.graph import Port
from fusery.graph.spec import Array
from fusery.runtime import arrays


def call(
    builtin: Callable[..., Any],
    ports: Sequence[Port],
    donors: Mapping[int, int],
    given: Sequence[Array],
    dense: list[Array],
) -> Any:
    """Call with `dense`, each of which is its `given` or a copy. `donors` maps outputs to them."""
    positions = set(donors.values())
    in_place = all(dense[position] is given[position] for position in positions)
    result = builtin(*dense) if in_place else NotImplemented
    if result is not NotImplemented:
        return result
    _check(ports, positions, given)
    for other in set(range(len(ports))) - positions:
        if any(np.may_share_memory(dense[other], dense[donor]) for donor in positions):
            dense[other] = arrays.dense_copy(given[other], ports[other])
    result = builtin(*dense)
    outputs = list(result) if type(result) is tuple else [result]
    for output, donor in donors.items():
        if dense[donor] is not given[donor]:
            given[donor][...] = dense[donor]
            outputs[output] = given[donor]
    return tuple(outputs) if type(result) is tuple else outputs[0]


def _check(ports: Sequence[Port], positions: Collection[int], given: Sequence[Array]) -> None:
    for donor in sorted(positions):
        where = f"input '{ports[donor].name}'"
        if not given[donor].flags.writeable:
            message = "it is donated, to be updated in place, but it is read-only"
            raise ArgumentError(message, where=where, hint="pass a copy")
        for other in positions:
            if other < donor and np.shares_memory(given[donor], given[other]):
                message = f"it shares memory with '{ports[other].name}', and both are donated"
                raise ArgumentError(message, where=where, hint="pass a copy of one")
