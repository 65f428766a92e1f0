"""ONNX's backend interface, over compiled code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper
from onnx.backend import base

from fusery.errors import ArgumentError, TargetError
from fusery.graph import Graph, Spec, ops
from fusery.graph.graph import input_of
from fusery.graph.spec import Array
from fusery.onnx.dims import declared_dtype, declared_shape
from fusery.onnx.importer import Importer
from fusery.onnx.model import Model
from fusery.onnx.static import Dependence
from fusery.onnx.tensors import SUB_BYTE_TYPES, holder_of

Loader: TypeAlias = Callable[[Graph], Callable[..., Any]]  # compiles a graph and loads it

_KEPT = 64  # specialisations of one model
_MOST_SCALES = 32  # a longer float input is data, on which we never specialise


@dataclass(frozen=True)
class _Specialization:
    specs: dict[str, Spec]
    values: dict[str, bytes]  # of the inputs that shapes, axes or conditions came from
    run: Callable[..., Any]

    def suits(self, feeds: Mapping[str, Array]) -> bool:
        return self.specs == _specs(feeds) and all(
            feeds[name].tobytes() == value for name, value in self.values.items()
        )


def may_decide_shapes(array: Array) -> bool:
    return array.dtype.kind in "biu" or (array.dtype.kind != "O" and array.size <= _MOST_SCALES)


def _specs(feeds: Mapping[str, Array]) -> dict[str, Spec]:
    return {name: Spec(array.shape, array.dtype) for name, array in feeds.items()}


def _as_array(value: Any) -> Array:
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def _in_whole_bytes(array: Array) -> Array:
    return array.astype(holder_of(array.dtype), copy=False)


def _as_declared(result: Any, declared: ValueInfoProto) -> Any:
    dtype = SUB_BYTE_TYPES.get(declared.type.tensor_type.elem_type)
    return result if dtype is None else result.astype(dtype)


class PreparedModel(base.BackendRep):
    """Compiles at the first run with each set of shapes, and of values that must be static.

    Such values decide only the form of the graph. They stay inputs of the compiled code, which
    computes every result.
    """

    def __init__(self, model: Model, load: Loader) -> None:
        self._model, self._load = model, load
        self._specializations: list[_Specialization] = []
        self._outputs = base.namedtupledict("Outputs", [v.name for v in model.proto.graph.output])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        feeds = self._feeds(inputs)
        chosen = next((s for s in self._specializations if s.suits(feeds)), None)
        if chosen is None:
            chosen = self._specialize(feeds)
            self._specializations = [chosen, *self._specializations[: _KEPT - 1]]
        results = chosen.run(*[feeds[name] for name in chosen.specs])
        declared = self._model.proto.graph.output
        results = [results] if len(declared) == 1 else results
        return self._outputs(*map(_as_declared, results, declared))

    def _feeds(self, inputs: Any) -> dict[str, Array]:
        """The inputs by name. One that has an initializer is optional."""
        declared = {value.name: value for value in self._model.proto.graph.input}
        required = [value.name for value in self._model.inputs]
        dtypes = {name: declared_dtype(declared[name]) for name in required}
        if not isinstance(inputs, Mapping):
            given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            names = list(declared) if len(given) == len(declared) else required
            if len(given) != len(names):
                raise ArgumentError(f"the model takes {len(names)} inputs, not {len(given)}")
            inputs = dict(zip(names, given))
        if not set(required) <= set(inputs) <= set(declared):
            raise ArgumentError(f"the model takes the inputs {required}, not {list(inputs)}")
        feeds = {
            name: _in_whole_bytes(_as_array(inputs[name])) for name in declared if name in inputs
        }
        for name, dtype in dtypes.items():
            spec, shape = Spec(feeds[name].shape, feeds[name].dtype), declared_shape(declared[name])
            fits = len(shape) == spec.ndim and all(
                isinstance(size, str) or size == actual for size, actual in zip(shape, spec.shape)
            )
            if spec.dtype != holder_of(dtype) or (shape and not fits):
                raise ArgumentError(f"'{name}' must be {dtype} of shape {shape}, not {spec}")
        return feeds

    def _specialize(self, feeds: Mapping[str, Array]) -> _Specialization:
        importer, specs = Importer(self._model), _specs(feeds)
        inputs = {name: ops.new_input(name, spec) for name, spec in specs.items()}
        for name, node in inputs.items():
            if may_decide_shapes(feeds[name]):
                importer.statics.offer(node, feeds[name], Dependence.GIVEN)
        graph = importer.with_inputs(inputs)
        used = [input_of(node) for node in importer.statics.relied_on]
        values = {port.name: feeds[port.name].tobytes() for port in used if not port.weight}
        return _Specialization(specs, values, self._load(graph))


class Backend(base.Backend):
    """Run ONNX models as compiled code. `client=` picks the service, as `fy.Client()` does."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        from fusery.client import Client

        if not cls.supports_device(device):
            raise TargetError(
                f"the ONNX backend runs on the CPU, not on {device}",
                hint="use fy.from_onnx, and compile the graph for a GPU target",
            )
        client = kwargs.get("client") or Client()
        return PreparedModel(Model(model), lambda graph: client.compile(graph).load())

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[Any, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs))
        feeds = {name: _as_array(value) for name, value in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)
