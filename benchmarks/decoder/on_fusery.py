"""The decoder on Fusery, just as the example has it."""

from functools import cache
from pathlib import Path

import numpy as np

import fusery as fy
from benchmarks.decoder import cached
from examples import chat
from fusery import quantization
from fusery.formats import weights
from fusery_compiler.toolchain import source_digest


def load(model: str, format: str, every: bool):
    graph, keys_and_values = graph_of(model, format, every), chat.new_cache(chat.read_config(model))
    step = fy.Client().compile(graph).load()
    return [lambda ids, at: step(ids, at, keys_and_values)[0]]


def weight_bytes(model: str, format: str, every: bool) -> int:
    return sum(array.nbytes for array in graph_of(model, format, every).weights.values())


@cache
def graph_of(model: str, format: str, every: bool) -> fy.Graph:
    config = chat.read_config(model)
    llama = chat.Llama(config, chat.read_weights(model, widen=format == "float32"))

    def all_scores(ids, at, cache):
        return llama.scores(llama.states(ids, at, cache))

    graph = chat.graph_of(all_scores if every else llama.step, config)
    return graph if format == "float32" else _quantized(graph, model, format)


def _quantized(graph: fy.Graph, model: str, format: str) -> fy.Graph:
    narrow = cache(lambda: fy.quantize(graph, format))

    def write_weights(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(weights.WeightsFile(narrow().weights).chunks())

    sources = Path(quantization.__file__).parent, Path(chat.__file__)
    name = "-".join([format, graph.hash[:8], *(source_digest(each)[:8] for each in sources)])
    text = cached(model, f"{name}.json", lambda path: path.write_text(narrow().to_json()))
    values = weights.view(np.memmap(cached(model, f"{name}.safetensors", write_weights), mode="r"))
    return fy.Graph.from_json(text.read_text()).replace(weights=values)
