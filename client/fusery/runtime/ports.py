"""The tables of a `callee` in python.c, as one block of 64-bit words.

A decoder has new shapes on every token, so all that does not depend on them is laid out once.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fusery.graph import Spec
from fusery.graph.spec import INT64, Array
from fusery.runtime import memory
from fusery.sizes import Dim, is_open, largest, substitute

_PORT_WORDS, _WORD_BYTES = 5, INT64.itemsize  # a port is a dtype, shape, ndim, bytes and link


class PortTable:
    """The ports, each a type and a link; then their shapes, the `given` dims and the inputs."""

    def __init__(
        self,
        arguments: Sequence[tuple[Spec, int]],
        results: Sequence[tuple[Spec, int]],
        inputs: Sequence[int],
        given: Sequence[Dim],
    ) -> None:
        self._ports = ports = [*arguments, *results]  # which keeps their dtypes alive
        self._counts = len(arguments), len(results), len(inputs) + 1
        words: list[int] = []
        shapes: list[int] = []
        for spec, link in ports:
            shape_at = (len(ports) * _PORT_WORDS + len(shapes)) * _WORD_BYTES
            words += [id(spec.dtype), shape_at, spec.ndim, spec.size, link]
            shapes += spec.shape
        self._inputs_at = (len(words) + len(shapes) + len(given)) * _WORD_BYTES
        words += [*shapes, *given, *inputs, self._inputs_at - len(given) * _WORD_BYTES]

        end = len(ports) * _PORT_WORDS
        self._pointers = np.array([*range(1, end, _PORT_WORDS), len(words) - 1])
        self._scales = np.ones(len(words), INT64)
        self._scales[3:end:_PORT_WORDS] = [spec.dtype.itemsize for spec, _ in ports]
        places = [place for place, word in enumerate(words) if is_open(word)]
        self._sizes = list(dict.fromkeys(words[place] for place in places))
        self._places = np.array(places, INT64)
        self._which = np.array([self._sizes.index(words[place]) for place in places], INT64)
        self._words = np.array([0 if is_open(word) else word for word in words], INT64)

    def at(self, values: Mapping[Dim, int]) -> tuple[Array, dict[str, int]]:
        """The words, and the fields of a callee that point into them."""
        # A size below 0 breaks a condition, which the call will report.
        sizes = [max(largest(substitute(size, values)), 0) for size in self._sizes]
        words = self._words.copy()
        words[self._places] = np.array(sizes, INT64)[self._which]
        words *= self._scales
        start = memory.address(words)
        words[self._pointers] += start
        arguments, results, slots = self._counts
        return words, {
            "arguments": start,
            "results": start + arguments * _PORT_WORDS * _WORD_BYTES,
            "fixed_inputs": start + self._inputs_at,
            "argument_count": arguments,
            "result_count": results,
            "slot_count": slots,
        }
