"""Walk an ONNX model at one set of shapes, and build a graph from what its rules make.

A node that cannot be imported does not stop the walk. Its results are marked as blocked, and so
is all that follows from them, so that one error can list everything in the end.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto

import fusery.onnx.rules  # noqa: F401  (fills the table)
from fusery import trees
from fusery.errors import FuseryError, GraphError, OpenSizeError, UnsupportedError
from fusery.graph import Graph, Node, Spec, ops, origin
from fusery.graph.graph import input_of, with_conditions_of
from fusery.graph.node import collecting
from fusery.graph.primitives import Input
from fusery.graph.spec import Array
from fusery.onnx import microsoft, schemas
from fusery.onnx.call import Call, Value
from fusery.onnx.dims import Dims, fixing, spec_of
from fusery.onnx.model import Model, domain_of, initializers_of, inputs_of, opsets_of
from fusery.onnx.refusals import Refusals
from fusery.onnx.scope import Scope
from fusery.onnx.static import Dependence, StaticValues
from fusery.onnx.subbytes import SubBytes
from fusery.onnx.tensors import SUB_BYTE_TYPES, Stored

_MAX_DEPTH = 64
_LARGEST_LITERAL = 32  # elements: some exporters store their weights in Constant nodes
_BLOCKED = object()

# What a rule runs into when a node's operands or attributes make no sense.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _BlockedError(Exception):
    """A subgraph or function needs something that has already been refused."""


def import_model(model: Model, given: Mapping[str, int]) -> Graph:
    """The model at these sizes, with default bounds that leave room for all its arrays."""
    dims = Dims(model.proto.graph, given)
    while True:
        graph = Importer(model, dims).as_declared()
        if (narrower := dims.narrowed(graph)) is None:
            return graph
        dims = narrower


class Importer:
    """With `scalars_are_literals`, a rule may fix an initializer that has no axes."""

    def __init__(
        self, model: Model, dims: Dims | None = None, scalars_are_literals: bool = True
    ) -> None:
        self.model, self._dims = model, dims or Dims(model.proto.graph, {})
        self.statics, self._sub_bytes = StaticValues(), SubBytes()
        self._scalars = Dependence.SCALAR if scalars_are_literals else Dependence.WEIGHT
        self._refusals = Refusals()
        self._weights: dict[str, Node] = {}  # by place
        self._arrays: dict[str, Array] = {}  # by name

    def as_declared(self) -> Graph:
        inputs: dict[str, Any] = {}
        for value in self.model.inputs:
            spec = None
            try:
                spec = spec_of(value, self._dims.axes)
            except UnsupportedError as error:
                self._refusals.add("input", value.name, f'"{value.name}"', error.message)
            inputs[value.name] = _BLOCKED if spec is None else new_input(value.name, spec)
        return self.with_inputs(inputs)

    def with_inputs(self, inputs: Mapping[str, Any]) -> Graph:
        proto = self.model.proto.graph
        scope = Scope("", self.model.opsets)
        self._initialize(proto, scope)
        for name, array in self.model.weights.items():
            scope.values[name] = self._weight(f":{name}", name, array)
        scope.values.update(inputs)
        for value in proto.input:
            dtype = SUB_BYTE_TYPES.get(value.type.tensor_type.elem_type)
            if dtype is not None and isinstance(inputs.get(value.name), Node):
                scope.values[value.name] = self._sub_bytes.cast(inputs[value.name], dtype)
        with collecting() as made:
            self._walk(proto.node, scope)
        results = [(value.name, scope[value.name]) for value in proto.output]
        blocked = any(value is _BLOCKED for _, value in [*inputs.items(), *results])
        if blocked:
            raise self._refusals.error()
        if complaint := self._dims.complaint():
            raise complaint
        return self._finish(list(inputs.values()), results, made)

    def _finish(
        self, inputs: list[Node], results: list[tuple[str, Value]], made: list[Node]
    ) -> Graph:
        values = tuple(value for _, value in results)
        outputs, nesting = trees.flatten(values[0] if len(values) == 1 else values)
        if outputs and any(node.spec.is_open for node in made):
            outputs = with_conditions_of(made, outputs)
        names = [path for name, value in results for path in trees.flatten(value)[1].paths(name)]
        fixed = {n: v for n, v in self.statics.relied_on.items() if input_of(n).weight}
        read = set(Graph(outputs).nodes)  # with those that define sizes
        weights = [node for node in self._weights.values() if node in read]
        graph = Graph(
            outputs,
            [*inputs, *weights],
            output_names=names,
            results=None if all(isinstance(value, Node) for value in values) else nesting,
        )
        if read & fixed.keys():  # new values for these would contradict the shapes
            with origin(""):
                graph = graph.rewrite(lambda x: ops.constant(fixed[x]) if x in fixed else x)
        free = [node for node in weights if node not in fixed]
        arrays = {input_of(node).name: self._arrays[input_of(node).name] for node in free}
        return graph.replace(inputs=[*inputs, *free], weights=arrays)

    def _weight(self, place: str, name: str, array: Array) -> Node:
        """The one input that stands for the tensor at `place`, however often it is reached."""
        if place not in self._weights:
            name = self.model.weight_name(place, name)
            node = new_input(name, Spec(array.shape, array.dtype), weight=True)
            self._weights[place], self._arrays[name] = node, array
            self.statics.offer(node, array, Dependence.WEIGHT if array.ndim else self._scalars)
        return self._weights[place]

    def _unpacked(self, stored: Node, tensor: Stored) -> Node:
        if isinstance(tensor, TensorProto) and tensor.data_type in SUB_BYTE_TYPES:
            dtype = SUB_BYTE_TYPES[tensor.data_type]
            return self._sub_bytes.unpack(stored, tuple(tensor.dims), dtype)
        return stored

    def _subgraph(self, proto: GraphProto, scope: Scope, arguments: Sequence[Value]) -> list[Value]:
        inputs = proto.input if len(arguments) == len(proto.input) else inputs_of(proto)
        if len(arguments) != len(inputs):
            raise GraphError(f"its body takes {len(inputs)} inputs, not {len(arguments)}")
        self._initialize(proto, scope)
        scope.values.update(zip([value.name for value in inputs], arguments))
        return self._body(proto.node, scope, [value.name for value in proto.output])

    def _initialize(self, proto: GraphProto, scope: Scope) -> None:
        for name, tensor in initializers_of(proto).items():
            place = f"{scope.place}:{name}"
            try:
                weight = self._weight(place, name, self.model.array(place, tensor))
                with origin(f'tensor "{name}"'):
                    scope.values[name] = self._unpacked(weight, tensor)
            except UnsupportedError as error:
                self._refusals.add("initializer", place, f'"{name}"', error.message)
                scope.values[name] = _BLOCKED

    def _body(self, nodes: Iterable[NodeProto], scope: Scope, outputs: Iterable[str]) -> list[Any]:
        if scope.depth > _MAX_DEPTH:
            raise GraphError("functions or subgraphs are nested without end")
        self._walk(nodes, scope)
        results = [scope[name] for name in outputs]
        if any(value is _BLOCKED for value in results):
            raise _BlockedError
        return results

    def _walk(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        for index, node in enumerate(nodes):
            place, where = f"{scope.place}/{index}", scope.expanding or _describe(node)
            results: Sequence[Any] = [_BLOCKED] * len(node.output)
            try:
                with origin(where):
                    results = self._translate(node, scope, place, where)
            except (_BlockedError, UnsupportedError, OpenSizeError) as error:
                if scope.expanding:  # the user's node takes the blame
                    reason = getattr(error, "message", "")
                    kind = OpenSizeError if isinstance(error, OpenSizeError) else UnsupportedError
                    raise kind(f"it needs {node.op_type}, and {reason}") from None
                if not isinstance(error, _BlockedError):
                    self._refusals.add(_operator_name(node), place, where, error.message)
                if isinstance(error, OpenSizeError):
                    self._refusals.open_axes += self._dims.mentioned_in(error.message)
                self._survey(node, scope, place)
            except FuseryError as error:
                error.where = error.where or where
                if names := self._dims.mentioned_in(error.message):
                    error.hint = error.hint or fixing(names)
                raise
            except _MALFORMED as error:
                raise GraphError(
                    f"{node.op_type} cannot take these inputs and attributes ({error})",
                    hint="check the model with onnx.checker.check_model(path, full_check=True)",
                    where=where,
                ) from error
            scope.values.update(zip(node.output, results))

    def _translate(self, node: NodeProto, scope: Scope, place: str, where: str) -> Sequence[Value]:
        operands = [scope[name] for name in node.input]
        if any(operand is _BLOCKED for operand in operands):
            raise _BlockedError
        attributes = scope.attributes_of(node)
        if function := self._function(node):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            inner = Scope(place, self.model.opsets, attributes=defaults | attributes)
            return self._call(function, node, operands, replace(inner, depth=scope.depth + 1))
        operator = _operator(node, scope)
        operator.check(operands, attributes)
        attributes = operator.defaults | attributes
        if operator.rule is None:
            names = ["" if x is None else name for name, x in zip(node.input, operands)]
            resolved = NodeProto(op_type=node.op_type, input=names, output=node.output)
            resolved.attribute.extend(attributes.values())
            for copy, name in zip(resolved.attribute, attributes):
                copy.name = name
            body = operator.body(resolved, operands, scope.opsets[""])
            inner = Scope(place, scope.opsets, attributes=attributes, expanding=where)
            return self._call(body, node, operands, replace(inner, depth=scope.depth + 1))

        def tensor(proto: Stored) -> Node:
            if scope.expanding or math.prod(proto.dims) <= _LARGEST_LITERAL:
                return self._unpacked(ops.constant(self.model.tensors.read(proto)), proto)
            weight = self._weight(place, node.output[0], self.model.array(place, proto))
            return self._unpacked(weight, proto)

        def run(name: str, arguments: Sequence[Value]) -> list[Value]:
            return self._subgraph(call[name], scope.nested(f"{place}.{name}"), arguments)

        call = Call(
            node,
            operator.version,
            attributes,
            self.statics,
            self._dims,
            self._sub_bytes,
            tensor,
            run,
        )
        made = operator.rule(call, *operands)
        results = made if isinstance(made, tuple) else (made,)
        if any(node.output[len(results) :]):
            raise GraphError(f"{node.op_type} gives {len(results)} outputs, not {len(node.output)}")
        return [self.statics.folded(x) if isinstance(x, Node) else x for x in results]

    def _call(
        self, function: FunctionProto, node: NodeProto, operands: list[Value], scope: Scope
    ) -> list[Value]:
        scope = replace(scope, opsets={**scope.opsets, **opsets_of(function.opset_import)})
        scope.values.update(dict.fromkeys(function.input) | dict(zip(function.input, operands)))
        wanted = [inner if outer else "" for inner, outer in zip(function.output, node.output)]
        return self._body(function.node, scope, wanted)

    def _function(self, node: NodeProto) -> FunctionProto | None:
        return self.model.functions.get((domain_of(node.domain), node.op_type, node.overload))

    def _survey(self, root: NodeProto, scope: Scope, place: str) -> None:
        """Note the unknown operators in a node that we could not walk into."""
        pending = [(root, place, scope.opsets, frozenset[str]())]
        while pending:
            node, place, opsets, callers = pending.pop()
            bodies = {f"{place}.{a.name}": a.g.node for a in node.attribute if a.HasField("g")}
            if function := self._function(node):
                if function.name in callers:
                    continue
                bodies[place], callers = function.node, callers | {function.name}
                opsets = {**opsets, **opsets_of(function.opset_import)}
            else:
                try:
                    _operator(node, Scope(place, opsets))
                except UnsupportedError as error:
                    self._refusals.add(_operator_name(node), place, _describe(node), error.message)
            for prefix, nodes in bodies.items():
                pending += [(x, f"{prefix}/{i}", opsets, callers) for i, x in enumerate(nodes)]


def new_input(name: str, spec: Spec, weight: bool = False) -> Node:
    with origin(""):
        return Input(name, spec, weight)()


def _describe(node: NodeProto) -> str:
    return f'node "{node.name or next(iter(node.output), node.op_type)}"'


def _operator_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else node.op_type


def _operator(node: NodeProto, scope: Scope) -> schemas.Operator:
    if node.domain == microsoft.DOMAIN:
        return microsoft.operator(node.op_type)
    if domain_of(node.domain) or "" not in scope.opsets:
        raise UnsupportedError("it is not in ONNX's default domain, nor a function of the model")
    return schemas.operator(node.op_type, scope.opsets[""])
