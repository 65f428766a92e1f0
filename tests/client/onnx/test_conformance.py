"""ONNX's own node cases. `python -m tools.onnx_conformance` compiles every one of them."""

import re
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import fusery as fy
from fusery.graph.interpreter import interpret
from fusery.onnx.backend import PreparedModel, _as_declared
from fusery.onnx.model import Model
from tests.compiling import program_of
from tools.onnx_conformance import REQUIRED, TABLE, Verdict, cases, judge


def interpreted(graph, *inputs):
    outputs = interpret(graph, *inputs)
    return outputs[0] if len(outputs) == 1 else outputs


def on_the_reference(model):
    return PreparedModel(Model(model), lambda graph: partial(interpreted, graph))


def as_compiled_code(model):
    return PreparedModel(Model(model), program_of)


def with_open_sizes(model):
    """Every float input's axes are open, and every other input is known only at run time."""
    model, dims = deepcopy(model), {}
    for value in model.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            for axis in value.type.tensor_type.shape.dim:
                name, size = f"is{axis.dim_value}", axis.dim_value
                axis.dim_param, dims[name] = name, fy.Dim(name, 2 * size + 3, 0)
    graph = fy.from_onnx(model, dims)

    def run(inputs):
        results = interpret(graph, *map(as_array, inputs))
        return list(map(_as_declared, results, model.graph.output))  # 4-bit ones come in bytes

    return SimpleNamespace(run=run)


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


@cache
def reference_results():
    return [judge(case, on_the_reference) for case in cases()]


def faults(results, allowed):
    return [(r.case.name, r.verdict.value, r.note) for r in results if r.verdict not in allowed]


def plainest_case_of_each_operator():
    passed = [result.case for result in reference_results() if result.verdict is Verdict.PASSED]
    chosen = {}
    for case in sorted(passed, key=lambda case: ("empty" in case.name, len(case.name))):
        if "_expanded" not in case.name:
            for node in case.model.graph.node:
                chosen.setdefault(node.op_type, case)
    return chosen


def test_no_case_is_imported_wrongly():
    results = reference_results()
    assert faults(results, [Verdict.PASSED, Verdict.ROUNDING, Verdict.REFUSED]) == []
    assert sum(result.verdict is Verdict.PASSED for result in results) >= REQUIRED


@pytest.mark.slow
def test_no_case_is_imported_wrongly_with_open_sizes():
    results = [judge(case, with_open_sizes) for case in cases()]
    assert faults(results, [Verdict.PASSED, Verdict.ROUNDING, Verdict.REFUSED]) == []
    assert sum(result.verdict is Verdict.PASSED for result in results) >= 1400


@pytest.mark.slow
def test_every_operator_passes_a_case_as_compiled_code():
    chosen = plainest_case_of_each_operator()
    assert set(chosen) == set(re.findall(r"\| (\w+) \| \w+ \| [1-9]", TABLE.read_text()))
    results = [judge(case, as_compiled_code) for case in chosen.values()]
    assert faults(results, [Verdict.PASSED, Verdict.ROUNDING]) == []


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda y: y + np.float32(2e-7), Verdict.ROUNDING),
        (lambda y: y + np.float32(0.01), Verdict.WRONG),
        (lambda y: y.astype(np.float64), Verdict.WRONG),
        (lambda y: y[None], Verdict.WRONG),
    ],
)
def test_the_judge_sees_a_wrong_answer(change, verdict):
    [case] = [case for case in cases() if case.name == "test_relu"]
    [(inputs, [expected])] = case.data_sets
    changed = replace(case, data_sets=[(inputs, [change(expected)])])
    assert judge(changed, on_the_reference).verdict is verdict
