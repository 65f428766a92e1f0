"""`fy.quantize`: choose the layers, round their weights, and rewrite the graph around them."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar, cast

from fusery.errors import ArgumentError
from fusery.formats import mapping
from fusery.graph import Graph, Node, Spec, topological
from fusery.graph.graph import input_of
from fusery.graph.primitives import Input
from fusery.graph.sets import GraphSet
from fusery.graph.spec import Array
from fusery.quantization import encoding, formats
from fusery.quantization.formats import Block, Format
from fusery.quantization.layers import Layer, layers_of, multiplied_in_bodies
from fusery.quantization.narrowing import Narrow, Narrower
from fusery.runtime.signature import listed
from fusery.sizes.effort import remembering

Progress: TypeAlias = Callable[[int, int], None]
Model = TypeVar("Model", Graph, GraphSet)

MOST_THREADS = 8  # more would wait for the interpreter's lock


def quantize(
    graph: Model,
    format: str,
    block: Block = None,
    activations: bool = True,
    skip: str | Iterable[str] = (),
    progress: Progress | bool = True,
) -> Model:
    """A new graph, whose large weights are "int8", "int4", "bfloat16" or "float16".

    `block` weights along a product's depth share a scale: by default 32, or with "row" all.
    With `activations`, what integers are multiplied by is rounded to int8 in each call.
    `skip` has shell patterns for weights to leave alone. `progress(done, total)` counts weights.
    True shows them on a terminal.
    """
    graphs = graphs_of(graph)
    narrow = narrow_layers(graphs, format, block, activations, skip, progress)
    narrowed = [_rewritten(each, narrow, Narrower(activations)) for each in graphs]
    result: Any = narrowed[0] if isinstance(graph, Graph) else GraphSet(narrowed)
    return cast(Model, result)


def graphs_of(model: Graph | GraphSet) -> Sequence[Graph]:
    graphs = model if isinstance(model, tuple | list) else [model]
    if not all(isinstance(each, Graph) for each in graphs):
        raise ArgumentError(
            f"only a graph can be quantised, not a {type(model).__name__}",
            hint="make one with fy.trace, fy.from_onnx or fy.from_torch",
        )
    return graphs


def narrow_layers(
    graphs: Sequence[Graph],
    format: str,
    block: Block,
    activations: bool,
    skip: str | Iterable[str],
    progress: Progress | bool,
) -> dict[Layer, Narrow]:
    formats.check(format, block, activations)
    layers = [layer for graph in graphs for layer in layers_of(graph)]
    chosen = formats.choose(layers, format, block, skip)
    if repeated := {name for graph in graphs for name in multiplied_in_bodies(graph)}:
        message = f"what a loop or a branch multiplies by is not made {format}"
        warnings.warn(f"{message}: {listed(sorted(map(repr, repeated)))}", stacklevel=3)
    elif not chosen:
        warnings.warn(f"the graph has no large weight to make {format}{_why(graphs)}", stacklevel=3)
    # Tied layers read one matrix, which the first of them names.
    firsts: dict[Hashable, Layer] = {}
    first = {x: firsts.setdefault((x.identity, chosen[x]), x) for x in chosen}
    names = _names(firsts.values())
    report = progress if callable(progress) else _show if progress else lambda done, total: None
    arrays = mapping.spill(_encoded(names, chosen, report))
    nodes = {
        name: Input(name, Spec(array.shape, array.dtype), weight=True).hold(array)()
        for name, array in arrays.items()
    }
    narrow = {
        layer: Narrow(chosen[layer], nodes[f"{name}.codes"], nodes.get(f"{name}.scales"))
        for layer, name in names.items()
    }
    return {layer: narrow[first[layer]] for layer in chosen}


def _why(graphs: Sequence[Graph]) -> str:
    if any(graph.weights for graph in graphs):
        return ""
    return ". Arguments are not weights: capture them, as in `lambda x: model(weights, x)`"


def _names(layers: Iterable[Layer]) -> dict[Layer, str]:
    """A weight's further matrices, such as the slices of a stack, are numbered."""
    seen: Counter[str] = Counter()
    names = {}
    for layer in layers:
        names[layer] = f"{layer.name}#{seen[layer.name]}" if seen[layer.name] else layer.name
        seen[layer.name] += 1
    return names


def _encoded(
    names: Mapping[Layer, str], chosen: Mapping[Layer, Format], progress: Progress
) -> Iterator[tuple[str, Array]]:
    done, total = 0, sum(layer.view.spec.size for layer in names)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        for layer, name in names.items():
            try:
                matrix = layer.values().reshape(layer.rows, layer.depth)
                parts = encoding.encode(matrix, chosen[layer], threads)
            except ArgumentError as error:
                error.where = f"weight '{layer.name}'"
                error.hint = f"mend it, or leave it as it is with skip={layer.name!r} or --skip"
                raise
            yield from ((f"{name}.{part}", array) for part, array in parts.items())
            for array in layer.weights.values():
                mapping.release_pages(array)
            done += layer.view.spec.size
            progress(done, total)


def _show(done: int, total: int) -> None:
    if sys.stderr.isatty():
        text = f"quantising: {done / total:.0%} of {total:,} weights" if done < total else ""
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


@remembering()
def _rewritten(graph: Graph, narrow: Mapping[Layer, Narrow], narrower: Narrower) -> Graph:
    layers = {layer.node: layer for layer in narrow}
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.with_operands(new[x] for x in node.operands)
        if layer := layers.get(node):
            new[node] = narrower.apply(layer, narrow[layer], new[node])
    read = [x for x in topological(new[root] for root in graph.roots) if isinstance(x.op, Input)]
    unread = {input_of(x).name for x in set(graph.inputs) - set(read) if input_of(x).weight}
    # A weight that was replaced goes, with any other name that it is tied to.
    replaced = {id(graph.weights.get(name)) for layer in narrow for name in layer.weights}
    gone = {name for name, x in graph.weights.items() if name in unread and id(x) in replaced}
    return graph.replace(
        outputs=[new[node] for node in graph.outputs],
        definitions=[new[node] for node in graph.definitions],
        inputs=[x for x in dict.fromkeys([*graph.inputs, *read]) if input_of(x).name not in gone],
        weights={name: array for name, array in graph.weights.items() if name not in gone},
    )
