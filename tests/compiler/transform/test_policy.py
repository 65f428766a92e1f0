import pytest

from fusery.errors import ScheduleError
from fusery_compiler.transform import queries
from tests.scheduling import MATCH, MATMUL, alternatives, script, tiling

UNROLL = "transform.loop.unroll %loop {{factor = {}}} : !op"
REFUSED = {
    "apply_registered_pass is not allowed": [
        MATCH,
        '%r = transform.apply_registered_pass "canonicalize" to %m : (!op) -> !op',
    ],
    "transform.print is not allowed": [
        alternatives("idle", "", "transform.print").replace(">", "> selected_region = 0", 1)
    ],
    "emit_remark_at is not allowed": ['transform.debug.emit_remark_at %root, "hi" : !op'],
    "not give it a value": [
        "%k = transform.param.constant 9 -> !p",
        'transform.annotate %root "value" = %k : !op, !p',
    ],
    "got -4": [tiling([-4])],
    "got -8": ["%k = transform.param.constant -8 -> !p", tiling("[%k]")],
    "got 1000000": [tiling([1]), UNROLL.format(1_000_000)],
    "lanes": [MATCH, "transform.structured.vectorize %m vector_sizes [999, 999, 999] : !op"],
    "without a loop": [
        MATCH,
        "%k = transform.param.constant 0 -> !p",
        "transform.structured.fuse %m tile_sizes [%k] : (!op, !p) -> (!op, !op)",
    ],
    "the limit is 2000": ["transform.verify %root : !op"] * 2001,
}


def applied(*lines):
    return queries.answer({"query": "apply", "schedule": script(*lines), "payload": MATMUL})


@pytest.mark.parametrize("message", REFUSED)
def test_a_harmful_script_is_refused_before_it_runs(message):
    with pytest.raises(ScheduleError, match=message) as raised:
        applied(*REFUSED[message])
    assert raised.value.code == "invalid_schedule"


def test_an_ordinary_script_runs():
    assert applied(tiling([8]), UNROLL.format(4))["payload"].count("linalg.matmul") == 4
