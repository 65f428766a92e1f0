"""Graphs from functions, and from parameters."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusery import trees
from fusery.array import Tensor, recording
from fusery.array.convert import holds_arrays
from fusery.array.sizing import shape_of
from fusery.errors import ArgumentError
from fusery.graph import Graph, Spec
from fusery.graph.graph import input_of
from fusery.graph.primitives import Input
from fusery.tracing import calls
from fusery.tracing.effects import ImpureError, Purity
from fusery.tracing.jitting import traceable_of
from fusery.tracing.session import Session


def parameter(
    name: str, shape: Sequence[int] | int, dtype: Any = "float32", value: Any = None
) -> Tensor:
    """An input of a graph that is built node by node. With a value, it is a weight."""
    if not isinstance(name, str):
        raise ArgumentError(f"a parameter's name is a string, not {name!r}")
    spec = Spec(
        shape_of(shape) if isinstance(shape, tuple | list) and holds_arrays(shape) else shape, dtype
    )
    if value is None:
        return Tensor(Input(name, spec)())
    array = np.asarray(value, spec.dtype)
    if array.shape != spec.shape:
        raise ArgumentError(f"the value of '{name}' has shape {array.shape}, not {spec.shape}")
    return Tensor(recording.holding(array, name))


def trace(
    fn: Callable[..., Any],
    /,
    *args: Any,
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    assume_pure: bool = False,
    **kwargs: Any,
) -> Graph:
    """The graph of `fn` for arguments like these, which are arrays, numbers, `Spec`s or `Dim`s.

    The arrays that it captures become weights, with their values in `graph.weights`.
    """
    traceable = traceable_of(fn)
    static = traceable.static + calls.positions(static_argnums, "static_argnums")
    donated = traceable.donated + calls.positions(donate_argnums, "donate_argnums")
    calls.check_apart(static, donated)
    session = Session(reusable=False, assume_pure=assume_pure or traceable.assume_pure)
    traced = calls.record(replace(traceable, static=static, donated=donated), args, kwargs, session)
    nodes = {id(entry.tensor): node for node, entry in traced.capture.session.entries.items()}
    passed, nestings = [], []
    for argument in traced.arguments.values():
        # Whatever is not an array or a number, such as a string, is compiled in.
        leaves, tree = trees.flatten(argument)
        passed += [nodes[id(leaf)] for leaf in leaves if id(leaf) in nodes]
        if tree.kind is not None or id(argument) in nodes:
            kept = tree.unflatten(leaf if id(leaf) in nodes else None for leaf in leaves)
            nestings.append(traced.capture.original_tree(trees.flatten(kept)[1]))
    others = sorted(set(traced.inputs) - set(passed), key=lambda x: input_of(x).serial)
    is_flat = all(tree.kind is None for tree in nestings) or any(
        not input_of(node).weight for node in others
    )
    has_updates = len(traced.outputs) > traced.tree.size
    return Graph(
        traced.outputs,
        [*dict.fromkeys(passed), *others],
        output_names=None if has_updates else _output_names(traced.tree),
        donated=traced.donated,
        arguments=None if is_flat else trees.Tree(tuple, tuple(nestings)),
        results=None if has_updates or traced.tree.kind is None else traced.tree,
    )


def _output_names(tree: trees.Tree) -> list[str] | None:
    """The keys of a dict of results name them."""
    names = list(tree.paths())
    return names if tree.keys and len(set(names)) == len(names) else None


def purity(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Purity:
    """Classify a call by tracing it. This changes nothing, and stops short of any I/O."""
    session = Session(reusable=True, assume_pure=True)
    session.dry_run = True
    with contextlib.suppress(ImpureError):
        session = calls.record(
            replace(traceable_of(fn), donated=()), args, kwargs, session
        ).capture.session
    return session.purity
