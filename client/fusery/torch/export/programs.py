"""An exported program's inputs, weights, updates and results, as those of a graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.utils import _pytree as pytree

from fusery import trees
from fusery.errors import ArgumentError, TraceError, UnsupportedError
from fusery.graph import Graph, Node, Spec, ops, random
from fusery.graph.graph import input_of, nodes_for, numbered, requiring, with_conditions_of
from fusery.graph.node import collecting
from fusery.graph.spec import INT64, Array
from fusery.runtime import as_array
from fusery.sizes import Dim
from fusery.torch.export import dims, results
from fusery.torch.importer import draws, import_graph
from fusery.torch.tensors import spec_of

Naming = Callable[[str, torch.Tensor], str]  # a weight's name, from PyTorch's for it and its value
_OWN_UPDATES = "BUFFER_MUTATION", "PARAMETER_MUTATION"


def held_tensors(program: ExportedProgram) -> dict[str, Any]:
    """Its parameters, buffers and constants."""
    return {**program.state_dict, **program.constants}


class Weights:
    """Tied tensors are one array, which the graph reads under the first of their names."""

    def __init__(self, program: ExportedProgram, naming: Naming) -> None:
        self.arrays: dict[str, Array] = {}
        self.frozen: set[str] = set()
        self.first_names: dict[str, str] = {}  # by PyTorch's names
        self._constants: set[str] = set()
        held, owners = held_tensors(program), dict[Hashable, str]()
        for spec in program.graph_signature.input_specs:
            if spec.kind.name == "USER_INPUT":
                continue
            tensor = _checked(held.get(spec.target or ""), spec.target or spec.arg.name)
            name = naming(spec.target or "", tensor)
            place = tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype
            first = self.first_names[spec.target or ""] = owners.setdefault(place, name)
            self.arrays[name] = self.arrays.get(first, as_array(tensor.detach().cpu()))
            if spec.kind.name == "BUFFER" or not tensor.requires_grad:
                self.frozen.add(name)
            if spec.kind.name == "CONSTANT_TENSOR":
                self._constants.add(name)
        changed = (x for x in program.graph_signature.output_specs if x.kind.name in _OWN_UPDATES)
        self.updated = list(dict.fromkeys(self.first_names[x.target or ""] for x in changed))
        if draws(program.graph_module):
            key = torch.randint(2**62, ()).item()  # so torch.manual_seed repeats it
            self.arrays[random.STATE_NAME] = np.array([key, 0], INT64)
            self.updated.append(random.STATE_NAME)
        self.frozen.update(self.updated)
        self.nodes = {
            name: ops.new_input(name, Spec(x.shape, x.dtype), weight=name not in self.updated)
            for name, x in self.arrays.items()
        }

    def listed(self, read: set[Node]) -> dict[str, Node]:
        """With every parameter and buffer, read or not, so that a whole `state_dict` loads."""
        names = [x for x in self.nodes if x not in self._constants or self.nodes[x] in read]
        return {name: self.nodes[name] for name in (*self.updated, *names)}


def _checked(value: Any, name: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise UnsupportedError(f"the program takes '{name}', which is no tensor")
    if is_fake(value):
        raise TraceError(
            f"PyTorch lost track of a computed value, and took it for the constant '{name}'",
            hint="write x.detach() for x.data",
        )
    if value.is_meta:
        raise ArgumentError(f"weight '{name}' has no values", hint="move it off the meta device")
    return value


def graph_of(
    program: ExportedProgram, weights: Weights, sizes: dims.Sizes, assumed: list[Any]
) -> Graph:
    """The program must be functional, as `run_decompositions` leaves it."""
    signature, sizes = program.graph_signature, dict(sizes)
    given = {node.name: node.meta["val"] for node in dims.user_inputs(program)}
    passed = _passed(given, weights, sizes)
    operands = [
        weights.nodes[weights.first_names[spec.target]]
        if spec.target
        else _operand(given[spec.arg.name], passed.get(spec.arg.name), sizes)
        for spec in signature.input_specs
    ]
    seed = weights.nodes.get(random.STATE_NAME)
    with collecting() as made:
        values = import_graph(program.graph_module, operands, seed=seed)
    returned, updates = [], dict[Node, Node]()
    routes = iter(_result_routes(program))
    for spec, value in zip(signature.output_specs, values):
        target = spec.target or ""
        if spec.kind.name in _OWN_UPDATES:
            updates[weights.nodes[weights.first_names[target]]] = value
        elif spec.kind.name == "USER_INPUT_MUTATION":
            updates[passed[target]] = value
        elif isinstance(spec.arg, ConstantArgument):
            next(routes)
        else:
            node = value if isinstance(value, Node) else ops.constant(value)
            returned.append((next(routes), node))
    if seed is not None:
        updates[seed] = seed + ops.constant([0, 1], INT64)
    outputs = [x for _, x in returned]
    outputs += [ops.conform(ops.cast(new, x.dtype), x.shape) for x, new in updates.items()]
    if not outputs:
        raise ArgumentError("the module neither returns a tensor nor updates one")
    if any(node.spec.is_open for node in made):
        outputs = with_conditions_of(made, outputs)
    for condition in dims.conditions(assumed, sizes):
        outputs[0] = requiring(outputs[0], condition)

    names = results.names_for([route for route, _ in returned])
    listed = weights.listed(set(nodes_for(outputs)))
    return Graph(
        outputs,
        [*passed.values(), *listed.values()],
        weights={name: weights.arrays[name] for name in listed},
        frozen=weights.frozen & listed.keys(),
        output_names=[*names, *(f"new.{input_of(node).name}" for node in updates)],
        donated=dict(enumerate(updates, len(names))),
        arguments=_arguments(program, list(given.values()), len(weights.updated)),
        results=_results(names, bool(updates)),
    )


def _passed(given: dict[str, Any], weights: Weights, sizes: dims.Sizes) -> dict[str, Node]:
    """The inputs that a call passes. An open integer then defines its entry in `sizes`."""
    passed = {}
    for name, value in given.items():
        own = f"{name}'" if name in weights.arrays else name
        if isinstance(value, torch.SymInt):
            passed[name] = ops.new_input(own, Spec((), INT64))
            if isinstance(dim := sizes.get(value.node.expr), Dim):
                sizes[value.node.expr] = ops.define_size(passed[name], dim.max, dim.min, dim.name)
        elif isinstance(value, torch.Tensor):
            passed[name] = ops.new_input(own, spec_of(value, sizes))
    return passed


def _operand(value: Any, node: Node | None, sizes: dims.Sizes) -> Any:
    if isinstance(value, torch.SymInt):
        return sizes[value.node.expr]
    return value if node is None else node


def _result_routes(program: ExportedProgram) -> list[results.Route]:
    nesting = program.call_spec.out_spec
    markers = [torch.empty(0) for _ in range(nesting.num_leaves)]  # a ModelOutput wants tensors
    routes = {id(x): route for route, x in results.leaves(pytree.tree_unflatten(markers, nesting))}
    return [routes.get(id(marker), ()) for marker in markers]


def _arguments(program: ExportedProgram, values: Sequence[Any], states: int) -> trees.Tree | None:
    """How the tensors nest. The exporter fixes all other arguments, so a call leaves them out."""
    args, kwargs = pytree.tree_unflatten(values, program.call_spec.in_spec)
    kept = trees.map_leaves(lambda x: 0 if results.varies(x) else None, [*args, *kwargs.values()])
    nestings = [tree for _, tree in map(trees.flatten, kept) if tree.size]
    tree = trees.Tree(tuple, (*nestings, *[trees.LEAF] * states))
    return tree if tree.size == sum(map(results.varies, values)) + states else None


def _results(names: Sequence[str], has_updates: bool) -> trees.Tree | None:
    """One array, or a flat tuple of several."""
    if not has_updates and (len(names) == 1 or tuple(names) == numbered(len(names))):
        return None
    return trees.flatten(tuple(names) if len(names) > 1 else next(iter(names), None))[1]
