"""The DSL and `Schedule`, with their questions answered in this process."""

import inspect
import json
from types import SimpleNamespace

import numpy as np
import pytest

from fusery import schedule as fs
from fusery.errors import ArgumentError, ScheduleError, SilenceableError
from fusery_compiler.transform import queries
from tests.scheduling import MATMUL, alternatives, at_most, knob, script


class Direct:
    @property
    def connection(self):
        return self

    def start(self, kind, request, target):
        answer = json.loads(json.dumps(queries.answer(json.loads(json.dumps(request)))))
        return SimpleNamespace(wait=lambda: answer)


def defined(body):
    return fs.Schedule(fs.define(body), client=Direct())


def tiled(root):
    size = fs.knob("tile_size", [8, 16, 32])
    tile, *_ = fs.tile(fs.match(root, "linalg.matmul"), [size, size, 0])
    fs.alternatives("vectorize", None, lambda: fs.vectorize(tile))


def test_the_dsl_enumerates_resolves_and_applies():
    schedule = defined(tiled)
    candidates = schedule.enumerate()
    assert candidates == [{"tile_size": s, "vectorize": v} for s in (8, 16, 32) for v in (0, 1)]
    assert "vector<8x8x64xf32>" in schedule.resolve(candidates[1]).apply(MATMUL)
    assert "linalg.matmul" in schedule.resolve(candidates[0]).apply(MATMUL)


def test_locations_are_the_users_lines():
    first = inspect.getsourcelines(tiled)[1]
    locations = [choice.location for choice in defined(tiled).analyze().choices]
    assert locations == [f"test_schedule_dsl.py:{first + line}:1" for line in (1, 3)]

    def failing(root):
        fs.vectorize(fs.match(root, "func.func"))

    with pytest.raises(SilenceableError) as raised:
        defined(failing).apply(MATMUL)
    assert raised.value.where == f"test_schedule_dsl.py:{inspect.getsourcelines(failing)[1] + 1}:1"


def test_constraints_drop_candidates_and_expressions_are_sizes():
    def body(root):
        rows, vectors = fs.knob("rows", np.array([2, 4, 6])), fs.knob("vectors", [1, 2, 3])
        fs.constrain((rows * vectors + vectors <= 14) & (rows != 4), 6 % vectors == 0)
        fs.tile(fs.match(root), [rows, 8 * vectors])

    schedule = defined(body)
    pairs = [tuple(candidate.values()) for candidate in schedule.enumerate()]
    assert pairs == [(2, 1), (2, 2), (2, 3), (6, 1), (6, 2)]
    assert "step %c16" in schedule.resolve({"rows": 2, "vectors": 2}).apply(MATMUL)


@pytest.mark.parametrize(("rows", "remainders"), [(8, 0), (6, 1)])
def test_the_verbs_compose(rows, remainders):
    def body(root):
        product = fs.interchange(fs.match(root, "linalg.matmul"), [1, 0, 2])
        panel, _ = fs.fuse(product, [16], parallel=True)
        tile, loop = fs.alternatives("order", lambda: fs.tile(panel, [0, rows]))
        _, depth = fs.tile(tile, [0, 0, 1])
        fs.unroll(depth, 2)
        fs.peel(loop)
        fs.canonicalize(root)
        fs.vectorize(fs.match(root))
        fs.hoist(root)

    payload = defined(body).resolve({"order": 0}).apply(MATMUL)
    assert payload.count("scf.forall (") == 1
    assert payload.count("arith.mulf") == 2 * (1 + remainders)


def test_misuse_of_the_dsl_is_explained():
    with pytest.raises(ArgumentError, match="no schedule is being defined"):
        fs.knob("size", [1])
    with pytest.raises(ArgumentError, match="no value until"):
        fs.define(lambda root: fs.knob("size", [1, 2]) > 1 and root)
    with pytest.raises(ArgumentError, match="comparisons of knobs"):
        fs.define(lambda root: fs.constrain(fs.knob("size", [1, 2])))
    with pytest.raises(ArgumentError, match="is not a handle"):
        fs.define(lambda root: fs.tile(fs.tile(root, [4]), [2]))


NESTED = script(alternatives("way", knob("a", [1, 2]), knob("b", [3, 40]) + at_most("b", 9)))


def test_a_function_is_asked_only_about_active_choices():
    asked = []

    def first(choice):
        asked.append(choice.name)
        return choice.options[0]

    resolved = fs.Schedule(NESTED, client=Direct()).resolve(first)
    assert asked == ["way", "a"]
    assert resolved.choices == {"way": 0, "a": 1}
    replayed = fs.Schedule(resolved.bytecode, client=Direct()).resolve()
    assert (replayed.digest, replayed.choices) == (resolved.digest, resolved.choices)


def test_a_resolver_sees_the_earlier_selections():
    class Resolver:
        def select(self, choice, earlier):
            return earlier["way"] + 2 if earlier else 1

    assert fs.Schedule(NESTED, client=Direct()).resolve(Resolver()).choices == {"way": 1, "b": 3}


def test_a_solver_fills_open_choices_and_its_metadata_is_kept():
    class Solver:
        def solve(self, constraints, selections):
            return fs.Solution({"b": 3}, metadata=[each.knobs for each in constraints])

    schedule = fs.Schedule(NESTED, client=Direct())
    resolved = schedule.resolve({"way": 1}, solver=Solver())
    assert (resolved.choices, resolved.metadata) == ({"way": 1, "b": 3}, [("b",)])
    assert schedule.resolve({"way": 0, "a": 1}, solver=Solver()).metadata == []
    with pytest.raises(ScheduleError, match="rule out"):
        schedule.resolve({"way": 1, "b": 3}, solver=lambda *_: False)
    with pytest.raises(ScheduleError, match="violates"):  # evaluation has the last word
        schedule.resolve({"way": 1, "b": 40}, solver=lambda *_: {"status": "sat"})


def test_a_free_variable_needs_a_solver():
    free = at_most("k", 9).replace("smt.int.constant 9", "smt.declare_fun : !smt.int")
    schedule = fs.Schedule(script(knob("k", [1]), free), client=Direct())
    with pytest.raises(ScheduleError, match=r"smt\.declare_fun"):
        schedule.resolve({"k": 1})
    resolved = schedule.resolve({"k": 1}, solver=lambda *_: {"status": "sat"})
    assert resolved.metadata == {"status": "sat"}
    assert "smt" not in resolved.text


def test_a_file_is_named_in_errors(tmp_path):
    with pytest.raises(ScheduleError, match=r"absent\.mlir: cannot read"):
        fs.Schedule.from_file(tmp_path / "absent.mlir")
    (tmp_path / "bad.mlir").write_text(script("oops"), encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(ScheduleError, match=r"bad\.mlir:5:1"):
        fs.Schedule.from_file(tmp_path / "bad.mlir", client=Direct()).analyze()
