"""Import a PyTorch module by way of PyTorch's own ONNX exporter."""

import importlib.util
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusery import trees
from fusery.errors import ArgumentError, TraceError, missing_extra
from fusery.graph import Graph, Spec
from fusery.graph.graph import input_of
from fusery.graph.spec import Array
from fusery.onnx.importer import Importer, new_input
from fusery.onnx.model import Model
from fusery.runtime import as_array


def import_module(module: Any, args: Any, kwargs: Mapping[str, Any]) -> Graph:
    if not hasattr(module, "state_dict"):
        raise ArgumentError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if importlib.util.find_spec("onnxscript") is None:
        raise missing_extra("PyTorch's exporter", "onnx")
    positional = tuple(args) if isinstance(args, tuple | list) else (args,)
    positional, named = trees.map_leaves(_example, (positional, dict(kwargs)))
    program = _export(module, positional, named)
    _refuse_updates(program)
    state, first_names = _state(module)
    graph = Importer(_model(program, state, first_names), scalars_are_literals=False).as_declared()
    # With every name as a weight, read or not, a whole state_dict can be loaded.
    taken = {input_of(node).name for node in graph.inputs}
    rest = {name: array for name, array in state.items() if name not in taken}
    unread = [new_input(name, Spec(x.shape, x.dtype), weight=True) for name, x in rest.items()]
    arguments = _nesting([*positional, *named.values()])
    passed = sum(not input_of(node).weight for node in graph.inputs)
    return graph.replace(
        inputs=[*graph.inputs, *unread],
        weights=graph.weights | rest,
        output_names=None,
        arguments=arguments if arguments.size == passed else None,
    )


def _example(value: Any) -> Any:
    """A tensor of its own: the exporter would take one that is passed twice for one input."""
    import torch

    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _nesting(arguments: list[Any]) -> trees.Tree:
    """How the tensors nest. The exporter fixes all other arguments, so a call leaves them out."""
    import torch

    tensors = trees.map_leaves(lambda x: x if isinstance(x, torch.Tensor) else None, arguments)
    return trees.flatten(tuple(item for item in tensors if trees.flatten(item)[0]))[1]


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own deprecations, and on packages that we have no use for."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


def _export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    import torch

    try:
        # Traced as a fused kernel, attention has strides that its ONNX form lacks, and a later
        # view of them fails. The optimiser would fold and merge weights, and lose their names.
        with _quiet(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.onnx.export(
                module, args, kwargs=kwargs, dynamo=True, optimize=False, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TraceError(
            f"PyTorch cannot export this module: {cause}",
            hint="check that the module runs on the example arguments, and that "
            "torch.export.export takes it; it cannot branch on a tensor's values",
        ) from error


def _refuse_updates(program: Any) -> None:
    """The exporter drops them without a word, and makes a training batch norm a fixed one."""
    if updated := list(program.exported_program.graph_signature.buffers_to_mutate.values()):
        raise TraceError(
            f"the module updates its buffer '{updated[0]}' as it runs",
            hint="call module.eval() first, or pass such state in as an argument and return it",
        )


def _state(module: Any) -> tuple[dict[str, Array], dict[str, str]]:
    """The parameters and buffers, of which tied ones are one array, and each one's first name."""
    every = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    arrays: dict[str, Array] = {}
    owners: dict[int, str] = {}
    for name, tensor in every:
        first = owners.setdefault(id(tensor), name)
        arrays[name] = arrays[first] if first in arrays else as_array(tensor.detach().cpu())
    return arrays, {name: owners[id(tensor)] for name, tensor in every}


def _model(program: Any, state: Mapping[str, Array], first_names: Mapping[str, str]) -> Model:
    """The exported model. Its weights never pass through protobuf, which would copy them."""
    graph, arrays = program.model.graph, {}
    values = list(graph.initializers.values())
    graph.initializers.clear()
    for value in values:
        value.name = name = first_names.get(value.name, value.name)
        arrays[name] = state[name] if name in state else value.const_value.numpy()
    # The exporter lets an input or a result have a parameter's name, such as `x` or `mul`.
    for value in [*graph.inputs, *(y for node in graph.all_nodes() for y in node.outputs)]:
        if value.name in state or value.name in arrays:
            value.name += "'"
    _keep_scales_exact(graph)
    return Model(program.model_proto, arrays)


def _keep_scales_exact(graph: Any) -> None:
    """As a float32, which is what ONNX stores, `scale_factor=1 / 7` would pick other elements."""
    from onnxscript import ir

    for node in graph.all_nodes():
        scales = node.inputs[2] if node.op_type == "Resize" else None
        constant = None if scales is None else scales.producer()
        if constant is not None and "value_floats" in constant.attributes:
            exact = np.array(constant.attributes.pop("value_floats").value, np.float64)
            constant.attributes.add(ir.AttrTensor("value", ir.tensor(exact)))
