import json

import pytest
from mlir import ir

from fusery import FuseryError
from fusery.errors import DefiniteError, ScheduleError, SilenceableError
from fusery.schedule import Schedule
from fusery_compiler.ir.pass_events import reporting_to
from fusery_compiler.transform import Script, apply
from tests.scheduling import MATCH, MATMUL, TILE_AND_VECTORIZE, script, tiling

GENERALIZE = "transform.structured.generalize %m : (!op) -> !op"


def applied(source, **options):
    payload = ir.Module.parse(MATMUL)
    apply(source, payload, **options)
    return str(payload)


def test_every_form_applies():
    resolved = Script(TILE_AND_VECTORIZE.read_text()).resolve({"tile_size": 16, "vectorize": 1})
    module = ir.Module.parse(resolved.text)
    forms = resolved.text, resolved.bytecode, module, module.body.operations[0]
    expected = applied(resolved)
    assert "vector<16x16x64xf32>" in expected
    assert {applied(form) for form in (*forms, Schedule(resolved.text))} == {expected}


def test_the_sequence_may_have_any_name():
    assert "step %c4" in applied(script(tiling([4]), name="rows"), sequence="rows")


def test_an_open_choice_is_refused():
    with pytest.raises(ScheduleError, match="nothing is selected for 'tile_size'"):
        applied(TILE_AND_VECTORIZE.read_text())


def test_a_silenceable_failure_is_tagged():
    with pytest.raises(SilenceableError, match="expected to contain 2 payloads") as raised:
        applied(script(MATCH, "transform.split_handle %m : (!op) -> (!op, !op)"))
    assert raised.value.where == "schedule:6:1"


def test_a_definite_failure_crosses_http_with_its_notes():
    with pytest.raises(DefiniteError) as raised:
        applied(script(MATCH, GENERALIZE, GENERALIZE))
    received = FuseryError.from_problem(json.loads(json.dumps(raised.value.to_problem())))
    assert isinstance(received, DefiniteError)
    [diagnostic] = received.diagnostics
    assert (diagnostic["severity"], diagnostic["location"]) == ("error", "schedule:7:1")
    assert "schedule:6:1" in [note["location"] for note in diagnostic["notes"]]


def test_expensive_checks_can_be_switched_off():
    stale = script(
        MATCH, MATCH.replace("%m", "%n"), GENERALIZE, "transform.num_associations %n : (!op) -> !p"
    )
    with pytest.raises(DefiniteError, match="invalidated"):
        applied(stale)
    assert "linalg.generic" in applied(stale, expensive_checks=False)


def test_a_second_top_level_op_is_refused_unless_allowed():
    text = script(tiling([4]), beside="transform.sequence failures(propagate) {^bb0(%r: !op):}")
    with pytest.raises(ScheduleError, match="top-level"):
        applied(text)
    assert "scf.for" in applied(text, single_top_level_op=False)


def test_each_op_that_runs_is_reported(capfd):
    seen = []
    with reporting_to(seen.append):
        applied(script(tiling([4])))
    assert [event["name"] for event in seen] == [
        "transform.structured.match",
        "transform.structured.tile_using_for",
    ]
    assert seen[0]["location"] == "schedule:5:6"
    assert capfd.readouterr() == ("", "")
