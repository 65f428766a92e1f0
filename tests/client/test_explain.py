import json
import math
import re
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

import fusery as fy
from fusery.cli import main
from fusery.errors import ArgumentError
from fusery.explain import svg
from fusery.explain.pictures import graph_svg
from fusery.explain.promotion import promotion_notes
from fusery.graph.primitives import Input, Suppress
from tests.networks import layers
from tests.scheduling import TILE_AND_VECTORIZE

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = '</text><script>alert("&")</script>\\N\x1b[2J\n'
TABLE, W1, W2 = (np.ones(shape, np.float32) for shape in [(50, 32), (32, 48), (48, 24)])


def network(ids):
    hidden = np.tanh(TABLE[ids] @ W1) * 1.0
    return np.sin(hidden @ W2)


HIDDEN_LINE, LAST_LINE = (f"test_explain.py:{network.__code__.co_firstlineno + n}" for n in (1, 2))


@pytest.fixture(scope="module")
def graph():
    return fy.trace(network, fy.Spec(16, "int64"))


@pytest.fixture(scope="module")
def explanation(graph):
    return fy.Client().explain(graph)


def ops_of(explanation, kernel):
    values = [explanation.values[each] for each in kernel.computes]
    return [value.op for value in values if not value.is_view]


def kernel_with(explanation, op):
    [kernel] = [each for each in explanation.kernels if op in ops_of(explanation, each)]
    return kernel


def test_every_stage_from_graph_to_assembly(explanation):
    stages = explanation.stages
    expected = ["graph", "simplify", "fuse", "memory", "fusery", "linalg", "llvm", "assembly"]
    assert [name for name in stages if name in expected] == expected
    assert re.findall(r"^==== (.*)", explanation.text(kernel=0), re.MULTILINE) == stages
    assert '%0: f32[50,32] = weight "TABLE"' in explanation.text("graph")
    assert re.search(rf"f32\[16,24\] = sin %\d+  # {LAST_LINE}", explanation.text("graph"))

    kernel = kernel_with(explanation, "tanh")
    assert "fusery.matmul" in explanation.text("fusery", kernel.number)
    assert f"k_{kernel.hash[:24]}:" in explanation.text("assembly", kernel.hash[:8])


def test_a_diff_shows_only_what_a_pass_changed(explanation):
    changed = re.findall(r"^([-+])%\d+: \S+ = (\w+)", explanation.diff("simplify"), re.MULTILINE)
    assert ("-", "mul") in changed
    assert not {op for _, op in changed} & {"gather", "tanh", "sin"}
    assert "--- linalg\n+++ scheduled" in explanation.diff("scheduled", 0)
    assert "--- fusery\n+++ assembly" in explanation.diff("assembly", 0, since="fusery")


def test_kernels_hold_the_users_lines_and_say_why_they_are_apart(explanation):
    first, second = kernel_with(explanation, "tanh"), kernel_with(explanation, "sin")
    assert ops_of(explanation, first)[-2:] == ["matmul", "tanh"]
    assert ops_of(explanation, second) == ["matmul", "sin"]
    assert {explanation.values[each].origin for each in first.computes} == {HIDDEN_LINE}
    assert {explanation.values[each].origin for each in second.computes} == {LAST_LINE}
    pair = second.number, first.number
    [refusal] = [each for each in explanation.refusals if (each.kernel, each.other_kernel) == pair]
    assert f"(tanh, {HIDDEN_LINE}) in kernel {first.number}: {refusal.reason}" in str(explanation)

    computed = {each for kernel in explanation.kernels for each in kernel.computes}
    assert computed == {value.id for value in explanation.values.values() if value.slot is None}
    packing = [kernel for kernel in explanation.kernels if kernel.runs == "at load"]
    assert packing and all(kernel.serves and not kernel.computes for kernel in packing)


def test_it_explains_what_is_built(graph, explanation):
    run = fy.Client().compile(graph).load()
    timed = {row.kernel for row in run.profile(np.zeros(16, np.int64)) if row.kernel}
    assert timed == {kernel.hash for kernel in explanation.kernels if kernel.runs == "each call"}


def test_buffers_that_live_together_do_not_overlap(explanation):
    arena = [buffer for buffer in explanation.memory.buffers if buffer.space == "arena"]
    hidden = kernel_with(explanation, "tanh").computes[-1]
    [buffer] = [each for each in arena if each.value == hidden]
    assert buffer.bytes == 16 * 48 * 4
    assert buffer.readers == [kernel_with(explanation, "sin").number]
    assert max(each.index + each.bytes for each in arena) <= explanation.memory.arena_bytes
    for a, b in combinations(arena, 2):
        if a.readers and b.writers[0] < max(a.readers):
            assert a.index + a.bytes <= b.index or b.index + b.bytes <= a.index


def test_options_and_gradients_of_a_jit_function():
    def f(x):
        return np.maximum(np.sin(x) + x, 0)

    x = np.ones(40, np.float32)
    assert len(fy.jit(f).explain(x).kernels) == 1
    unfused = fy.jit(f, options={"fuse": False}).explain(x)
    assert len(unfused.kernels) == 3
    assert {refusal.reason for refusal in unfused.refusals} == {"fusion is switched off"}
    gradient = fy.jit(fy.grad(lambda x: np.sin(x).sum())).explain(x)
    assert re.search(r"^\+.* = cos ", gradient.diff("differentiate"), re.MULTILINE)


def test_schedules_are_explained_too():
    square = fy.Spec((64, 64), "float32")
    graph, client = fy.trace(np.matmul, square, square), fy.Client()
    schedule = fy.Schedule.from_file(TILE_AND_VECTORIZE).resolve({"tile_size": 8, "vectorize": 0})
    scripted = client.explain(graph, schedule=schedule)
    assert re.search(r"^-.*linalg.matmul", scripted.diff("scheduled"), re.MULTILINE)
    assert re.search(r"^\+.*scf.for", scripted.diff("scheduled"), re.MULTILINE)
    assert client.explain(graph, schedule="tuned").kernels != scripted.kernels


def test_devices_and_transfers(graph):
    mixed = fy.Client().explain(graph, place={"matmul": "opencl"})
    assert {"opencl", "assembly"} <= set(mixed.stages)
    assert {kernel.device for kernel in mixed.kernels if "matmul" in kernel.label} == {"opencl"}
    assert kernel_with(mixed, "sin").device == "cpu"
    assert re.search(r"^\+.* = matmul .* on opencl", mixed.diff("place"), re.MULTILINE)
    assert "__kernel" in mixed.text("opencl")
    copies = [each for each in mixed.memory.transfers if each.runs == "each call"]
    assert [each.bytes // (16 * 4) for each in copies] == [32, 48, 48, 24]
    assert len(boxes_in(mixed.to_svg())) == len(mixed.kernels) + len(graph.inputs) + 1

    boxes = fy.Graph([Suppress()(Input("boxes", fy.Spec((50, 6)))())])
    [note] = fy.Client().explain(boxes, ["opencl"]).notes
    assert re.match(r"test_explain.py:\d+: suppress runs on the CPU: each box waits", note)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: np.exp(x / np.sqrt(64)) + 1, "div promotes float32 to float64"),
        (lambda x: x * np.arange(4), "meets i64[4]"),
        (lambda x: x @ np.ones((4, 2)), "matmul promotes"),
        (lambda x: x / math.sqrt(64), None),
        (lambda x: x.astype(np.float64).sum(), None),
        (lambda x: x.astype(np.float64) * x.astype(np.float64), None),
    ],
)
def test_promotion_to_float64_is_noted(function, cause):
    notes = promotion_notes(fy.trace(function, fy.Spec(4, "float32")))
    where = f"test_explain.py:{function.__code__.co_firstlineno}: "
    assert [note.startswith(where) and cause in note for note in notes] == ([True] if cause else [])


def test_unknown_stages_and_kernels_are_refused_with_the_known_ones(explanation):
    with pytest.raises(ArgumentError, match=r"(?s)no stage 'asm'.*assembly"):
        explanation.text("asm")
    with pytest.raises(ArgumentError, match="no kernel 99"):
        explanation.text("llvm", 99)
    with pytest.raises(ArgumentError, match="cannot be compared with 'llvm'"):
        explanation.diff("simplify", since="llvm")


def boxes_in(text):
    found = []
    for group in ElementTree.fromstring(text).iter(f"{SVG}g"):
        x, y = map(float, re.findall(r"[-\d.]+", group.get("transform")))
        rect = group.find(f"{SVG}rect")
        found.append((x, y, x + float(rect.get("width")), y + float(rect.get("height"))))
    return found


def test_pictures(graph, explanation):
    for text, count in [
        (explanation.to_svg(), len(explanation.kernels) + len(graph.inputs) + 1),
        (graph_svg(layers(2)), 16),  # numbers and broadcasts have none
    ]:
        boxes = boxes_in(text)
        assert len(boxes) == count
        assert min(map(min, boxes)) >= 0
        for a, b in combinations(boxes, 2):
            assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    kernel = kernel_with(explanation, "sin")
    cluster = re.search(rf"cluster_{kernel.number} .*", explanation.to_dot())[0]
    assert list(map(int, re.findall(r"v(\d+);", cluster))) == kernel.computes


def test_a_long_graph_is_cut_short():
    x = y = fy.parameter("x", (3,), "float32")
    for _ in range(svg.MOST_BOXES + 50):
        y = y * x
    text = graph_svg(fy.Graph([y]), fold=False)
    assert len(boxes_in(text)) == svg.MOST_BOXES + 1
    assert ">and 52 more<" in text


def folds_in(text):
    return re.findall(r"the (\d+) outlined boxes above, (\d+) times in all</text>", text)


def test_repeated_layers_are_folded():
    text = graph_svg(layers(12))
    assert folds_in(text) == [("5", "12")]
    assert len(boxes_in(text)) == len(boxes_in(graph_svg(layers(1)))) + 1
    assert text.count('stroke-width="2"') == 5 + 1
    assert text.count("l-3.5") == graph_svg(layers(1)).count("l-3.5") + 2  # from x, and the mask
    assert len(boxes_in(graph_svg(layers(12), fold=False))) == 4 + 12 * 6


def test_a_layer_that_differs_is_not_folded_away():
    text = graph_svg(layers(12, odd=4))
    assert [count for _, count in folds_in(text)] == ["4", "7"]
    assert ">sin</text>" in text


def test_repeated_kernels_are_folded():
    explanation = fy.Client().explain(layers(24))
    folded, whole = (len(boxes_in(explanation.to_svg(fold))) for fold in (True, False))
    assert whole > len(explanation.kernels) > 2 * folded


def test_names_stay_text():
    graph = fy.Graph([-fy.parameter(HOSTILE, (3,), "float32")], output_names=[HOSTILE])
    explanation = fy.Client().explain(graph)
    for text in (explanation.to_svg(), graph_svg(graph)):
        root = ElementTree.fromstring(text)
        tags = {element.tag.removeprefix(SVG) for element in root.iter()}
        assert tags == {"svg", "rect", "path", "g", "title", "text"}
        assert sum("<script>" in element.text for element in root.iter(f"{SVG}text")) == 2
    assert "\x1b" not in explanation.text()
    assert "script" not in re.sub(r'"(\\.|[^"\\])*"', "", explanation.to_dot())


def test_each_kernels_tasks_and_the_serial_share():
    def program(long, short):
        return np.cumsum(long), np.tanh(short)

    explanation = fy.jit(program).explain(np.ones(100_000, "f4"), np.ones(300_000, "f4"))
    scan, tanh = sorted(explanation.kernels, key=lambda kernel: kernel.tasks)
    assert scan.tasks == 1 and tanh.tasks > 16 and scan.share + tanh.share == pytest.approx(1)
    assert explanation.threads.serial == pytest.approx(scan.share)
    assert explanation.threads.busy_on_16 < 1 / (16 * scan.share)
    assert f"  1 task, {scan.share:.1%} of a call's work\n" in str(explanation)
    assert f"threads: {scan.share:.1%} of a call's work is serial; 16 cores" in str(explanation)
    assert explanation.to_data(listings=False)["kernels"][tanh.number]["tasks"] == tanh.tasks


def test_a_graph_with_no_kernel():
    explanation = fy.Client().explain(fy.trace(np.sin, fy.Spec(0, "float32")))
    assert explanation.kernels == [] and explanation.stages[-1] == "memory"
    assert explanation.to_data()["listings"] == {} and explanation.threads is None
    assert boxes_in(explanation.to_svg()) == []


@pytest.mark.slow
def test_the_command_through_a_service(service, tmp_path, capsys):
    model, picture = tmp_path / "model.json", tmp_path / "model.svg"
    model.write_text(fy.trace(lambda x: x / np.sqrt(64), fy.Spec(24, "float32")).to_json())

    def explain(*words):
        assert main(["explain", str(model), "--url", service.url, *map(str, words)]) == 0
        return capsys.readouterr().out

    assert re.search(r"note: test_explain.py:\d+: div promotes", explain("--svg", picture))
    assert len(boxes_in(picture.read_text())) == 3
    assert re.search(r"^\+.* = mul ", explain("--diff", "--stage", "simplify"), re.MULTILINE)
    x86, arm = json.loads(explain("--json", "--target", "x86-64-v3,aarch64"))
    assert x86["stages"][0]["values"][0]["type"] == "f32[24]"
    for data, instruction in ((x86, "vmulpd"), (arm, "fmul")):
        assert instruction in data["listings"][data["kernels"][0]["hash"]]["assembly"]


def test_the_command_says_why_it_cannot_explain_compiled_code(capsys):
    assert main(["explain", "model.fsy"]) == 1
    assert "holds code, not a graph" in capsys.readouterr().err


@pytest.mark.parametrize("payload", [{"options": 3}, {"kernels": "a"}, {"schedule": 3}])
def test_a_malformed_job_gets_a_plain_error(graph, payload):
    with pytest.raises(fy.FuseryError) as caught:
        fy.Client().connection.start("explain", payload, graph).wait()
    assert "reproducer" not in str(caught.value)
