"""The steps of an explanation, as the sandbox calls them. They are a build's, with an observer."""

from dataclasses import asdict
from typing import Any

from fusery.documents import Data
from fusery.graph import Graph
from fusery.options import Options
from fusery_compiler.explain import Recorder, describe_plan
from fusery_compiler.scheduling import Recipe, compile_recipe, plan_scheduled


def describe(graph: bytes, schedule: Any, place: Data, target: str, options: Data) -> Data:
    parsed, recorder = Graph.from_json(graph), Recorder()
    plan, recipes = plan_scheduled(parsed, target, Options.of(options), schedule, recorder, place)
    kernels = {
        name: {"source": source, "recipe": asdict(recipes.get(name, Recipe()))}
        for name, source in plan.kernels.items()
    }
    return {"explanation": describe_plan(parsed, plan, recorder, target), "kernels": kernels}


def listings(source: str, recipe: Data, target: str, options: Data) -> list[Data]:
    recorder = Recorder()
    compile_recipe(source, target, Options.of(options), Recipe(**recipe), recorder)
    return recorder.listings()
