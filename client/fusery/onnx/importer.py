"""Walk an ONNX model at one set of shapes, and build a graph from what its rules make.

A node that cannot be imported does not stop the walk. Its results are marked as blocked, and so
is all that follows from them. If that is an output, a second walk goes on from guesses at those
results, so that one error can list everything.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto

import fusery.onnx.rules  # noqa: F401  (fills the table)
from fusery import trees
from fusery.errors import FuseryError, GraphError, OpenSizeError, UnsupportedError
from fusery.graph import Graph, Node, Spec, ops, origin
from fusery.graph.graph import input_of, with_conditions_of
from fusery.graph.node import collecting
from fusery.graph.spec import Array
from fusery.onnx import microsoft, ml, schemas, words
from fusery.onnx.call import Call, Maps, Value
from fusery.onnx.description import Description
from fusery.onnx.dims import Dims, fixing, is_string, spec_of
from fusery.onnx.draws import Draws
from fusery.onnx.model import Model, domain_of, initializers_of, inputs_of, opsets_of
from fusery.onnx.refusals import AS_A_FUNCTION, Refusals
from fusery.onnx.scope import Scope
from fusery.onnx.standins import StandIns
from fusery.onnx.static import Dependence, StaticValues
from fusery.onnx.subbytes import SubBytes
from fusery.onnx.tensors import SUB_BYTE_TYPES, Stored
from fusery.sizes.effort import remembering

_MAX_DEPTH = 64
_LARGEST_LITERAL = 32  # elements: some exporters store their weights in Constant nodes
_BLOCKED = object()

# What a rule runs into when a node's operands or attributes make no sense.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _BlockedError(Exception):
    """A subgraph or function needs something that has already been refused."""


def import_model(
    model: Model,
    given: Mapping[str, int],
    known: Mapping[str, Array] | None = None,
    is_strict: bool = True,
) -> Graph:
    """The model at these sizes, with default bounds that leave room for all its arrays.

    Shapes, axes and conditions may take the `known` values of some inputs for granted. If it
    `is_strict`, the model must have every size that is given, and they keep their bounds.
    """
    dims = Dims(model, given)
    while True:
        graph = Importer(model, dims).as_declared(known)
        if is_strict and (complaint := dims.complaint()):
            raise complaint
        if (narrower := dims.narrowed(graph, is_strict)) is None:
            return graph
        dims = narrower


class Importer:
    def __init__(self, model: Model, dims: Dims | None = None) -> None:
        self.model, self._dims = model, dims or Dims(model, {})
        self.statics, self._sub_bytes = StaticValues(), SubBytes()
        self._statistics: list[Any] = []  # the running ones, which are not to be trained
        self._words = words.Words()
        self._draws = Draws()
        self._refusals = Refusals()
        self._stand_ins: StandIns | None = None  # in the second walk
        self._weights: dict[str, Node] = {}  # by place
        self._arrays: dict[str, Array] = {}  # by name

    def as_declared(self, known: Mapping[str, Array] | None = None) -> Graph:
        inputs: dict[str, Any] = {}
        for value in self.model.inputs:
            spec = None
            try:
                spec = spec_of(value, self._dims.axes)
            except UnsupportedError as error:
                self._refusals.add("input", value.name, f'"{value.name}"', error)
            inputs[value.name] = _BLOCKED if spec is None else ops.new_input(value.name, spec)
        for name, array in (known or {}).items():
            self.statics.offer(inputs[name], array, Dependence.GIVEN)
        return self.with_inputs(inputs)

    @remembering()
    def with_inputs(self, inputs: Mapping[str, Any]) -> Graph:
        afresh = self._dims.checkpoint()
        with collecting() as made:
            results = self._main_graph(inputs)
        if any(value is _BLOCKED for value in [*inputs.values(), *results]):
            afresh()
            self._stand_ins = StandIns(self.model.proto, self._dims.axes)
            self._main_graph(inputs)
            raise self._refusals.error()
        return self._finish(list(inputs.values()), results, made)

    def _main_graph(self, inputs: Mapping[str, Any]) -> list[Any]:
        proto = self.model.proto.graph
        scope = Scope("", self.model.opsets)
        for name, array in self.model.weights.items():
            scope.values[name] = self._weight(f":{name}", name, array)
        scope.values.update(inputs)
        self._initialize(proto, scope)
        for value in proto.input:
            if isinstance(node := inputs.get(value.name), Node):
                dtype = SUB_BYTE_TYPES.get(value.type.tensor_type.elem_type, node.dtype)
                held = self._sub_bytes.cast(node, dtype)
                scope.values[value.name] = self._words.mark(held) if is_string(value) else held
        self._walk(proto.node, scope)
        return [scope[value.name] for value in proto.output]

    def _finish(self, inputs: list[Node], given: list[Value], made: list[Node]) -> Graph:
        declared = [value.name for value in self.model.proto.graph.output]
        values = tuple(value.values if isinstance(value, Maps) else value for value in given)
        results = list(zip(declared, values))
        outputs, nesting = trees.flatten(values[0] if len(values) == 1 else values)
        if outputs and any(node.spec.is_open for node in made):
            outputs = with_conditions_of(made, outputs)
        names = [path for name, value in results for path in trees.flatten(value)[1].paths(name)]
        fixed = {n: v for n, v in self.statics.relied_on.items() if input_of(n).weight}
        read = set(Graph(outputs).nodes)  # with those that define sizes
        weights = [node for node in self._weights.values() if node in read]
        is_flat = all(isinstance(value, Node) for value in values)
        graph = Graph(
            outputs,
            [*inputs, self._draws.state, *weights],
            output_names=names,
            results=None if is_flat else nesting,
            description=self._description(given, is_flat).to_text(),
        )
        if read & fixed.keys():  # new values for these would contradict the shapes
            with origin(""):
                graph = graph.rewrite(lambda x: ops.constant(fixed[x]) if x in fixed else x)
        free = [node for node in weights if node not in fixed]
        arrays = {input_of(node).name: self._arrays[input_of(node).name] for node in free}
        frozen = [input_of(node).name for node in free if node in self._statistics]
        inputs += [self._draws.state] if self._draws.state in read else []
        graph = graph.replace(inputs=[*inputs, *free], weights=arrays, frozen=frozen)
        return self._draws.kept_by(graph, nesting) if self._draws.state in read else graph

    def _description(self, results: list[Value], is_flat: bool) -> Description:
        proto = self.model.proto
        named = {value.name: result for value, result in zip(proto.graph.output, results)}
        strings = [value.name for value in self.model.inputs if is_string(value)]
        return Description(
            self._words.vocabulary,
            strings + [name for name, value in named.items() if self._words.holds(value)],
            {name: list(value.keys) for name, value in named.items() if isinstance(value, Maps)},
            [] if is_flat else [value.name for value in proto.graph.output],
            {entry.key: entry.value for entry in proto.metadata_props},
        )

    def _weight(self, place: str, name: str, array: Array) -> Node:
        """The one input that stands for the tensor at `place`, however often it is reached."""
        if place not in self._weights:
            name = self.model.weight_name(place, name)
            node = ops.new_input(name, Spec(array.shape, array.dtype), weight=True)
            self._weights[place], self._arrays[name] = node, array
            self.statics.offer(node, array, Dependence.WEIGHT if array.ndim else Dependence.SCALAR)
        return self._weights[place]

    def _stored(self, place: str, name: str, tensor: Stored, is_literal: bool = False) -> Node:
        if isinstance(tensor, TensorProto) and tensor.data_type == TensorProto.STRING:
            return self._words.read(tensor)
        if is_literal:
            stored = ops.constant(self.model.tensors.read(tensor))
        else:
            stored = self._weight(place, name, self.model.array(place, tensor))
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
        results = self._body(proto.node, scope, [value.name for value in proto.output])
        self._words.refuse(results)
        return results

    def _initialize(self, proto: GraphProto, scope: Scope) -> None:
        for name, tensor in initializers_of(proto).items():
            if not scope.depth and name in scope.values:  # the caller gives it
                continue
            place = f"{scope.place}:{name}"
            try:
                with origin(f'tensor "{name}"'):
                    scope.values[name] = self._stored(place, name, tensor)
            except UnsupportedError as error:
                self._refusals.add("initializer", place, f'"{name}"', error)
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
            try:
                with origin(where):
                    results = self._translate(node, scope, place, where)
            except (_BlockedError, UnsupportedError, OpenSizeError) as error:
                self._refuse(node, scope, place, error)
                results = self._guessed(node, scope)
            except (FuseryError, *_MALFORMED) as error:
                if scope.depth or not self._stand_ins:  # or a wrong guess may be the cause
                    self._raise_invalid(node, where, error)
                results = self._guessed(node, scope)
            scope.values.update(zip(node.output, results))

    def _refuse(self, node: NodeProto, scope: Scope, place: str, error: Exception) -> None:
        if isinstance(error, FuseryError):
            if scope.expanding:  # the user's node takes the blame
                message = f"it needs {node.op_type}, and {error.message}"
                raise type(error)(message, hint=error.hint, details=error.details) from None
            dims = self._dims.mentioned_in(error.message)
            if not (self._stand_ins and self._stand_ins.explain(error, dims)):
                self._refusals.add(_operator_name(node), place, _describe(node), error, dims)
        self._survey(node, scope, place)

    def _guessed(self, node: NodeProto, scope: Scope) -> Sequence[Any]:
        if self._stand_ins is None:
            return [_BLOCKED] * len(node.output)
        operands = [scope.values.get(name) for name in node.input]
        return [self._stand_ins.of(name, operands) or _BLOCKED for name in node.output]

    def _raise_invalid(self, node: NodeProto, where: str, error: Exception) -> NoReturn:
        if not isinstance(error, FuseryError):
            raise GraphError(
                f"{node.op_type} cannot take these inputs and attributes ({error})",
                hint="check the model with onnx.checker.check_model(path, full_check=True)",
                where=where,
            ) from error
        error.where = error.where or where
        if names := self._dims.mentioned_in(error.message):
            error.hint = error.hint or fixing(names)
        raise error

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
        if node.op_type not in words.MOVERS and node.op_type not in words.READERS:
            self._words.refuse(operands)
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
            is_literal = bool(scope.expanding) or math.prod(proto.dims) <= _LARGEST_LITERAL
            return self._stored(place, node.output[0], proto, is_literal)

        def weight(name: str, array: Array) -> Node:
            return self._weight(f"{place}.{name}", f"{node.output[0]}.{name}", array)

        def run(name: str, arguments: Sequence[Value]) -> list[Value]:
            return self._subgraph(call[name], scope.nested(f"{place}.{name}"), arguments)

        call = Call(
            node,
            operator.version,
            attributes,
            self.statics,
            self._dims,
            self._sub_bytes,
            self._words,
            self._draws,
            tensor,
            weight,
            run,
        )
        if node.op_type == "BatchNormalization":
            self._statistics += operands[3:]
        made = operator.rule(call, *operands)
        results = made if isinstance(made, tuple) else (made,)
        if any(node.output[len(results) :]):
            raise GraphError(f"{node.op_type} gives {len(results)} outputs, not {len(node.output)}")
        if node.op_type in words.MOVERS and any(map(self._words.holds, operands)):
            return [self._words.mark(x) for x in results if isinstance(x, Node)]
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
                    self._refusals.add(_operator_name(node), place, _describe(node), error)
            for prefix, nodes in bodies.items():
                pending += [(x, f"{prefix}/{i}", opsets, callers) for i, x in enumerate(nodes)]


def _describe(node: NodeProto) -> str:
    return f'node "{node.name or next(iter(node.output), node.op_type)}"'


def _operator_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else node.op_type


def _operator(node: NodeProto, scope: Scope) -> schemas.Operator:
    if node.domain == microsoft.DOMAIN:
        return microsoft.operator(node.op_type)
    if node.domain == ml.DOMAIN:
        return ml.operator(node.op_type, scope.opsets.get(ml.DOMAIN, 1))
    if node.domain == microsoft.BLOCKED_DOMAIN:
        raise microsoft.refusal_of_blocked()
    if domain_of(node.domain) or "" not in scope.opsets:
        message = "it is in no domain that Fusery knows, nor a function of the model"
        raise UnsupportedError(message, hint=AS_A_FUNCTION)
    if found := microsoft.in_default_domain(node.op_type, scope.opsets[""]):
        return found
    return schemas.operator(node.op_type, scope.opsets[""])
