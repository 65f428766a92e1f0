import pytest
from mlir import ir

from fusery.errors import ScheduleError
from fusery_compiler.transform import Script, mlir_context
from tests.scheduling import TILE_AND_VECTORIZE, alternatives, at_most, knob, script

TEXT = TILE_AND_VECTORIZE.read_text()
NESTED = script(
    alternatives("outer", knob("a", [1, 2]), knob("b", [3, 40]) + "\n" + at_most("b", 9), ""),
    knob("last", [7, 8]),
)


def test_the_last_choice_varies_fastest():
    expected = [{"tile_size": size, "vectorize": v} for size in (8, 16, 32) for v in (0, 1)]
    assert Script(TEXT).enumerate() == expected
    assert Script(TEXT).enumerate(max_candidates=3) == expected[:3]


def test_unselected_regions_and_violated_constraints_add_no_candidates():
    heads = [[("outer", 0), ("a", 1)], [("outer", 0), ("a", 2)], [("outer", 1), ("b", 3)]]
    heads.append([("outer", 2)])
    found = [list(candidate.items()) for candidate in Script(NESTED).enumerate()]
    assert found == [[*head, ("last", last)] for head in heads for last in (7, 8)]


def test_a_huge_space_gives_its_first_candidates_at_once():
    text = script(*(knob(f"k{i}", list(range(10))) for i in range(30)))
    assert [candidate["k29"] for candidate in Script(text).enumerate(3)] == [0, 1, 2]


def test_choices_and_constraints_know_their_guards():
    parsed = Script(NESTED, name="nested.mlir")
    guards = {choice.name: choice.guards for choice in parsed.choices()}
    assert guards == {"outer": (), "a": (("outer", 0),), "b": (("outer", 1),), "last": ()}
    [constraint] = parsed.constraints()
    assert (constraint.operands, constraint.results) == (1, 0)
    assert (constraint.knobs, constraint.guards) == (("b",), (("outer", 1),))
    assert constraint.mlir.startswith('"transform.smt.constrain_params"')
    assert constraint.location.startswith("nested.mlir:")


def test_only_included_sequences_are_reached():
    def sequence(name, body):
        return f"transform.named_sequence @{name}(%given: !p {{transform.readonly}}) {{ {body}\n transform.yield }}"  # noqa: E501

    text = script(
        knob("size", [4, 50]),
        "transform.include @used failures(propagate) (%size) : (!p) -> ()",
        beside=sequence("used", at_most("given", 9)) + sequence("idle", knob("other", [1, 2])),
    )
    assert Script(text).enumerate() == [{"size": 4}]


def test_resolving_writes_into_a_copy_that_replays():
    original = Script(NESTED)
    before = original.digest
    resolved = original.resolve({"outer": 1, "b": 3, "last": 8, "a": 2})
    assert original.digest == before != resolved.digest
    assert resolved.selections == {"outer": 1, "b": 3, "last": 8}
    assert "constrain_params" not in resolved.text
    for form in resolved.text, resolved.bytecode:
        replayed = Script(form).resolve({})
        assert (replayed.digest, replayed.selections) == (resolved.digest, resolved.selections)


def test_the_digest_sees_selections_and_nothing_of_the_spelling():
    chosen = {"tile_size": 8, "vectorize": 1}
    respelled = "\ufeff// hello\n\n" + TEXT.replace("%size", "%s").replace("\n", "  \r\n")
    assert Script(respelled.encode()).resolve(chosen).digest == Script(TEXT).resolve(chosen).digest
    assert len({Script(TEXT).resolve(each).digest for each in Script(TEXT).enumerate()}) == 6


def test_every_form_of_a_script_reads_the_same():
    module = ir.Module.parse(TEXT)
    sequence = module.body.operations[0]
    within = sequence.regions[0].blocks[0].operations[1]
    beside_payload = ir.Module.parse(f"func.func private @f()\n{module}")
    forms = module, sequence, within, beside_payload, str(beside_payload), Script(TEXT).bytecode
    assert {Script(form).digest for form in forms} == {Script(TEXT).digest}
    expected = Script(TEXT).digest
    with mlir_context():
        assert Script(within).digest == expected


def test_options_of_every_kind_keep_their_types():
    options = '[0, false, 1.5, "wide", [2, 3]]'
    parsed = Script(script(f'transform.tune.knob<"k"> options = {options} -> !transform.any_param'))
    candidates = parsed.enumerate()
    assert repr([each["k"] for each in candidates]) == "[0, False, 1.5, 'wide', [2, 3]]"
    assert len({parsed.resolve(each).digest for each in candidates}) == 5


def test_a_constraint_computes_as_smt_does():
    text = script(
        knob("k", [-7]),
        """%q, %r = transform.smt.constrain_params(%k) : (!p) -> (!p, !p) {
          ^bb0(%x: !smt.int):
          %by = smt.int.constant -2
          %quotient = smt.int.div %x, %by
          %rest = smt.int.mod %x, %by
          smt.yield %quotient, %rest : !smt.int, !smt.int
        }""",
    )
    resolved = Script(text).resolve({"k": -7}).text
    assert "param.constant 4 :" in resolved
    assert "param.constant 1 :" in resolved


@pytest.mark.parametrize(
    ("selections", "message"),
    [
        ({"outer": 2}, "nothing is selected for 'last'"),
        ({"outer": 3, "last": 7}, r"'outer' is one of \[0, 1, 2\], not 3"),
        ({"outer": True, "last": 7}, "not True"),
        ({"outer": 2, "last": 7, "lost": 1}, "no choice 'lost'"),
        ({"outer": 1, "b": 40, "last": 7}, "violates a constraint"),
    ],
)
def test_bad_selections_are_named(selections, message):
    with pytest.raises(ScheduleError, match=message):
        Script(NESTED).resolve(selections)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (script("oops"), "schedule:5:1: the schedule is not valid MLIR"),
        ("", "defines no transform.named_sequence @__transform_main"),
        (script(name="other"), "name one of \\['other'\\]"),
        (b"\x80\x81", "neither text nor MLIR bytecode"),
        (b"ML\xefR\x01", "not valid MLIR"),
        (script("transform.include @__transform_main failures(propagate) (%root) : (!op) -> ()"),
         "recurs"),
    ],
)  # fmt: skip
def test_a_bad_script_is_invalid(source, message):
    with pytest.raises(ScheduleError, match=message) as raised:
        Script(source).choices()
    assert raised.value.code == "invalid_schedule"
