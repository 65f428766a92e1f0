"""ONNX's tensors as read-only arrays, memory-mapped where they can be."""

from copy import deepcopy
from pathlib import Path
from typing import TypeAlias

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from fusery.errors import FormatError, UnsupportedError
from fusery.graph.spec import SHORT_NAMES, Array, DType, Spec
from fusery.onnx.files import THIS_FILE, refuse_lookalike
from fusery.onnx.wire import LARGE

Stored: TypeAlias = TensorProto | SparseTensorProto

ELEMENT_TYPES: dict[DType, int] = {d: helper.np_dtype_to_tensor_dtype(d) for d in SHORT_NAMES}
DTYPES: dict[int, DType] = {code: dtype for dtype, code in ELEMENT_TYPES.items()}


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else f"number {code}"
        raise UnsupportedError(f"Fusery has no dtype {name}")
    return DTYPES[code]


def _without_empty_bytes(tensor: TensorProto) -> TensorProto:
    """An empty `raw_data` would hide the numbers in another field."""
    if not tensor.HasField("raw_data") or tensor.raw_data:
        return tensor
    copy = deepcopy(tensor)
    copy.ClearField("raw_data")
    return copy


class TensorReader:
    """Reads the tensors of one model. `path` is its file, if it came from one."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._maps: dict[Path, Array] = {}

    def read(self, tensor: Stored) -> Array:
        array = self._dense(tensor) if isinstance(tensor, TensorProto) else self._sparse(tensor)
        array.flags.writeable = False
        return array

    def _sparse(self, tensor: SparseTensorProto) -> Array:
        values = self._dense(tensor.values)
        try:
            array = np.zeros(tuple(tensor.dims), values.dtype)
            if values.size:  # each place is flat, or has a number for each axis
                places = self._dense(tensor.indices)
                shape = array.shape if places.ndim == 2 else (array.size,)
                columns = tuple(places.reshape(len(values), -1).T)
                array.flat[np.ravel_multi_index(columns, shape)] = values
        except (MemoryError, TypeError, ValueError) as error:
            message = f"its indices do not fit its values and its shape: {error}"
            raise FormatError(message, where=f'tensor "{tensor.values.name}"') from None
        return array

    def _dense(self, tensor: TensorProto) -> Array:
        spec = Spec(tensor.dims, dtype_of(tensor.data_type))
        where = f'tensor "{tensor.name}"'
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, spec, where)
            return numpy_helper.to_array(_without_empty_bytes(tensor))
        except ValueError as error:
            if isinstance(error, FormatError):
                raise
            raise FormatError(f"its data do not make a {spec}: {error}", where=where) from None

    def _external(self, tensor: TensorProto, spec: Spec, where: str) -> Array:
        place = {entry.key: entry.value for entry in tensor.external_data}
        file = self._locate(place.get("location", ""), where)
        start, length = int(place.get("offset", 0)), int(place.get("length", 0)) or spec.nbytes
        if start < 0 or length != spec.nbytes:
            raise ValueError(f"it has {length} bytes at offset {start}")
        try:
            return self._bytes(file, start, spec).view(spec.dtype).reshape(spec.shape)
        except OSError as error:
            message = f"cannot read the external data file {file}: {error.strerror}"
            raise FormatError(message, where=where) from None

    def _bytes(self, file: Path, start: int, spec: Spec) -> Array:
        size, end = file.stat().st_size, start + spec.nbytes
        if size < 1024:  # a pointer file can be longer than the first small tensor
            head = file.read_bytes()
            if b"git-lfs" in head:
                refuse_lookalike(head, "the model's external data", str(file))
        if end > size:
            raise FormatError(
                f"the external data file is truncated: it has {size:,} bytes and needs {end:,}",
                hint="download or copy it again",
                where=str(file),
            )
        if spec.nbytes < LARGE:
            return np.fromfile(file, np.uint8, spec.nbytes, offset=start)
        if file not in self._maps:
            self._maps[file] = np.memmap(file, np.uint8, mode="r")
        return self._maps[file][start:end]

    def _locate(self, location: str, where: str) -> Path:
        if self._path is None:
            raise FormatError(
                f'its external data file "{location}" cannot be found from a proto',
                hint="pass the model's path, or load the proto with its external data",
                where=where,
            )
        if location == THIS_FILE:
            return self._path
        folder = self._path.parent.resolve()
        file = (folder / location).resolve()
        # Model caches link both files into one folder of blobs.
        linked_alike = ".." not in Path(location).parts and not Path(location).is_absolute()
        beside_model = linked_alike and file.parent == self._path.resolve().parent
        if not (file.is_relative_to(folder) or beside_model):
            raise FormatError(
                f'its external data file "{location}" is outside the model\'s folder',
                hint="keep the data beside the model, and refer to it by a relative path",
                where=where,
            )
        if not file.is_file():
            raise FormatError(
                f'its external data file "{location}" is missing',
                hint=f"put the file that came with the model in {folder}",
                where=where,
            )
        return file
