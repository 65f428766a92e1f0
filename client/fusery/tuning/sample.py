"""Operands for one kernel, and what the reference makes of them."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusery.documents import check_version, parse_json, reading
from fusery.graph import Spec
from fusery.graph.spec import Array, kind_of

FORMAT, VERSION = "fusery.sample", 1


@dataclass(frozen=True)
class Sample:
    """Every array is flat. What a kernel does not write keeps the value that it starts with."""

    operands: Sequence[Array]
    expected: dict[int, Array]  # the operands that are written, by position
    slack: dict[int, Array]  # how far each element may be off, or all of them

    def mismatch(self, operands: Sequence[Array]) -> str | None:
        """How the operands after a run differ from what they should be, if they do."""
        for index, actual in enumerate(operands):
            if index not in self.expected:
                if not np.array_equal(actual.view(np.uint8), self.operands[index].view(np.uint8)):
                    return f"it overwrites its input {index}"
                continue
            expected = self.expected[index]
            wrong = np.flatnonzero(distance(actual, expected) > self.slack[index])
            if wrong.size:
                return (
                    f"{wrong.size} of the {actual.size} elements of operand {index} are wrong, such"
                    f" as element {wrong[0]}: {actual[wrong[0]]} for {expected[wrong[0]]}"
                )
        return None

    def to_bytes(self) -> bytes:
        header = {
            "format": FORMAT,
            "version": VERSION,
            "operands": [Spec(x.shape, x.dtype).to_data() for x in self.operands],
            "written": list(self.expected),
        }
        arrays = [*self.operands, *self.expected.values(), *self.slack.values()]
        file = io.BytesIO()
        file.write(json.dumps(header).encode() + b"\n")
        for array in arrays:
            np.save(file, array.view(np.uint8))  # the format has no bfloat16
        return file.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "Sample":
        file = io.BytesIO(data)
        header = parse_json(file.readline(), "the sample")
        check_version(header, FORMAT, VERSION)
        with reading("the sample"):
            operands = [np.load(file).view(Spec.from_data(x).dtype) for x in header["operands"]]
            expected = {i: np.load(file).view(operands[i].dtype) for i in header["written"]}
            slack = {i: np.load(file).view(np.float64) for i in header["written"]}
        return Sample(operands, expected, slack)


def distance(a: Array, b: Array) -> Array:
    """Elementwise. NaN equals NaN, and is infinitely far from all else, as are unequal integers."""
    if kind_of(a.dtype) != "f":
        return np.where(a == b, 0.0, np.inf)
    with np.errstate(all="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
        apart = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, apart)
