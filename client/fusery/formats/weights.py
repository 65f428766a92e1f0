"""Weights in the safetensors format, streamed out and mapped in.

The safetensors package builds a whole file in memory and reads copies, which would double the
memory that saving and loading take.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fusery.documents import expect, parse_json, reading
from fusery.errors import ArgumentError, FormatError
from fusery.formats import mapping
from fusery.graph.spec import SHORT_NAMES, Array, Spec

_ALIGNMENT = 64
_HASHED_AT_ONCE = 4 << 20
_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_DTYPES = {name.upper(): dtype for dtype, name in SHORT_NAMES.items()}


class WeightsFile:
    """The layout of a file of these weights. Equal weights give equal bytes."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        if _METADATA in weights:
            raise ArgumentError(f"safetensors reserves the name '{_METADATA}'", hint="rename it")
        self._weights = weights
        self._specs = {name: Spec(array.shape, array.dtype) for name, array in weights.items()}
        entries, starts, end = {}, {}, 0
        for name in sorted(weights, key=self._place):
            spec = self._specs[name]
            starts[name], end = end, end + spec.nbytes
            entries[name] = {
                "dtype": SHORT_NAMES[spec.dtype].upper(),
                "shape": spec.shape,
                "data_offsets": [starts[name], end],
            }
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
        self._header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        self.offsets = {name: len(self._header) + start for name, start in starts.items()}

    def _place(self, name: str) -> tuple[bool, int, str]:
        """The format allows no padding, so alignment has to come from the order."""
        spec = self._specs[name]
        return spec.nbytes % _ALIGNMENT != 0, -spec.dtype.itemsize, name

    def chunks(self) -> Iterator[bytes | memoryview]:
        yield self._header
        for name in self.offsets:
            dense = np.ascontiguousarray(self._weights[name], self._specs[name].dtype)
            yield dense.reshape(-1).view(np.uint8).data
            mapping.release_pages(self._weights[name])


def mapped_digest(data: Array) -> str:
    """Hash a part at a time, so that checking a file does not make all of it resident."""
    total = hashlib.sha256()
    for start in range(0, data.size, _HASHED_AT_ONCE):
        part = data[start : start + _HASHED_AT_ONCE]
        total.update(part.data)
        mapping.release_pages(part)
    return total.hexdigest()


def view(buffer: Any) -> dict[str, Array]:
    """The weights in a buffer that holds a safetensors file, as arrays that share its memory."""
    content = np.frombuffer(buffer, np.uint8)
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    if start > content.size:
        raise FormatError("the weights are cut short, or are not in the safetensors format")
    header = parse_json(content[_LENGTH_BYTES:start].tobytes(), "the header of the weights")
    with reading("the weights"):
        entries = {name: entry for name, entry in header.items() if name != _METADATA}
    return {name: _view_one(name, entry, content[start:]) for name, entry in entries.items()}


def _view_one(name: str, entry: Any, data: Array) -> Array:
    with reading(f"weight '{name}'"):
        if entry["dtype"] not in _DTYPES:
            raise FormatError(f"dtype {entry['dtype']!r:.20} is not supported")
        spec = Spec(expect(entry["shape"], list), _DTYPES[entry["dtype"]])
        begin, end = (expect(offset, int) for offset in entry["data_offsets"])
        if not 0 <= begin <= end <= data.size or end - begin != spec.nbytes:
            raise FormatError(f"bytes {begin} to {end} of {data.size} cannot hold a {spec}")
        return data[begin:end].view(spec.dtype).reshape(spec.shape)
