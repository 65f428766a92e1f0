"""The steps of an explanation, as the sandbox calls them. They are a build's, with an observer."""

from dataclasses import asdict
from typing import Any

from fusery.documents import Data
from fusery.graph import Graph
from fusery.options import Options
from fusery_compiler.explain import Recorder, describe_plan, describe_threads
from fusery_compiler.scheduling import Recipe, compile_recipe, plan_scheduled


def describe(graph: bytes, schedule: Any, place: Data, target: str, options: Data) -> Data:
    parsed, settings, recorder = Graph.from_json(graph), Options.of(options), Recorder()
    plan, recipes = plan_scheduled(parsed, target, settings, schedule, recorder, place)
    recipes = {name: recipes.get(name, Recipe()) for name in plan.kernels}
    kernels = {
        name: {"source": source, "recipe": asdict(recipes[name])}
        for name, source in plan.kernels.items()
    }
    choices = {name: recipe.choices for name, recipe in recipes.items() if not recipe.plain}
    explanation = describe_plan(parsed, plan, recorder, target)
    explanation["threads"] = describe_threads(plan, target, settings, choices)
    return {"explanation": explanation, "kernels": kernels}


def listings(source: str, recipe: Data, target: str, options: Data) -> list[Data]:
    recorder = Recorder()
    compile_recipe(source, target, Options.of(options), Recipe(**recipe), recorder)
    return recorder.listings()
