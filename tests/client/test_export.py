import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import ziglang

from fusery.graph import Graph, Spec, ops
from fusery.graph.interpreter import interpret
from fusery.graph.primitives import Input, Slice
from fusery.runtime.export import export
from fusery.sizes import Dim
from tests.compiling import artifact_of, check_results
from tests.emulation import emulator, run_exported
from tests.handmade import layer, picker
from tests.networks import positive_rows

X = np.float32([1, 2, 3, 4])
WEIGHTS = {"w": 10 * X, "b": 100 * X}
EXAMPLE = Path(__file__).parents[2] / "examples" / "embed_in_c" / "main.c"


def execute(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)


def build_example(folder):
    zig = Path(ziglang.__file__).with_name("zig")
    flags = "-std=c99", "-pedantic", "-Wall", "-Werror", "-I.", "-L.", f"-Wl,-rpath,{folder}"
    libraries = "-lmodel", "-lfusery_runtime"
    compiler = ["cc"] if shutil.which("cc") else [zig, "cc"]
    built = execute(*compiler, EXAMPLE, *flags, *libraries, "-o", "main", cwd=folder)
    assert built.returncode == 0, built.stderr


@pytest.fixture(scope="module")
def exported_picker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("picker")
    export(*picker(), {}, folder / "model")
    table = np.float32([5, 6, 7, 8, 9])
    arrays = {"table": table, "wide": table.astype("float64"), "swapped": table.astype(">f4")}
    for name, array in (arrays | {"short": X, "three": 3, "seven": 7}).items():
        np.save(folder / f"{name}.npy", array)
    (folder / "cut.npy").write_bytes((folder / "table.npy").read_bytes()[:-1])
    return folder


@pytest.mark.parametrize(
    ("target", "emulate"), [("host", False), ("x86-64-v2", True), ("aarch64", True)]
)
def test_the_runner_runs_an_export(target, emulate):
    (result,) = run_exported(*layer(4, target), WEIGHTS, [X], None if emulate else {})
    assert result.tolist() == (131 * X).tolist()


@pytest.mark.parametrize(
    ("built", "here"),
    [
        ("x86-64-v3", "x86-64-v2"),
        ("x86-64-v4", "x86-64-v3"),
        ("x86-64-v3-vnni", "x86-64-v3"),
        ("aarch64-dotprod", "aarch64"),
    ],
)
def test_an_older_processor_gets_a_message_and_no_illegal_instruction(tmp_path, built, here):
    export(*layer(4, built), WEIGHTS | {"x": X}, tmp_path)
    done = execute(*emulator(here), tmp_path / "fusery-run")
    assert done.returncode == 1 and "instructions that this processor lacks" in done.stderr


def test_the_runner_takes_inputs_by_name_and_times_calls(exported_picker):
    words = "index=three.npy", "table.npy", "--out", "results", "--bench", "3"
    done = execute("model/fusery-run", *words, cwd=exported_picker)
    assert "3 calls" in done.stdout
    assert np.load(exported_picker / "results" / "output_0.npy") == 8
    assert "table: <f4 (5,)" in execute("model/fusery-run", "--help", cwd=exported_picker).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("table.npy seven.npy", "index 7 is out of range"),
        ("table.npy", "input index is missing"),
        ("table.npy three.npy three.npy", "one input too many"),
        ("wide.npy three.npy", "input table is <f4 (5,), and cannot come from wide.npy: it holds"),
        ("short.npy three.npy", "it holds <f4 (4,)"),
        ("swapped.npy three.npy", "it holds >f4 (5,)"),
        ("cut.npy three.npy", "cut short"),
        ("model/model.h three.npy", "not a .npy file"),
        ("absent.npy three.npy", "No such file"),
        ("--fast", "cannot make sense of --fast"),
    ],
)
def test_the_runner_explains_a_wrong_call(exported_picker, words, message):
    done = execute("model/fusery-run", *words.split(), cwd=exported_picker)
    assert done.returncode == 1 and message in done.stderr


@pytest.mark.parametrize("name", ["weights.safetensors", "model.txt", "libmodel.so"])
def test_the_runner_notices_a_file_that_is_cut_short(tmp_path, name):
    export(*layer(4), WEIGHTS | {"x": X}, tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:40])
    done = execute(tmp_path / "fusery-run", cwd=tmp_path)
    assert done.returncode == 1 and name in done.stderr


def test_the_c_example_runs_whatever_the_names_are(tmp_path):
    hostile = '"}; */ ??/\n#error \\ %s ü'
    artifact, binding = layer(4, names=(f"x{hostile}", f"w{hostile}", ""))
    weights = {f"w{hostile}": WEIGHTS["w"], "": WEIGHTS["b"]}
    binding = replace(binding, outputs=(hostile,))
    export(artifact, binding, weights, tmp_path)
    build_example(tmp_path)
    done = execute("./main", "weights.safetensors", cwd=tmp_path)
    assert done.stdout == f"{hostile}: 131 261 391 521\n"
    assert run_exported(artifact, binding, weights, [X], {})[0].tolist() == (131 * X).tolist()


def open_graph():
    """With a dim that only a sum tells, a quotient, a condition and a size that depends on data."""
    rows = positive_rows()
    (x,), (n,) = rows.inputs, rows.given_dims
    y = Input("y", Spec(Dim("past", 2**40, min=0) + 2 * n))()
    ends = ops.slice_axis(y, 0, 1, None, 3), Slice((0,), (4,), (1,))(y)
    return Graph([*rows.outputs, *ends], [x, y])


@pytest.fixture(scope="module")
def exported_open(tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp("open"), open_graph()
    export(artifact_of(graph), graph.binding, {}, folder)
    return folder


def run_open(folder, *shapes):
    arrays = [np.random.default_rng(0).standard_normal(shape, "f4") for shape in shapes]
    for name, array in zip("xy", arrays):
        np.save(folder / f"{name}.npy", array)
    return arrays, execute("./fusery-run", "x.npy", "y.npy", cwd=folder)


@pytest.mark.parametrize("shapes", [((2, 3), (4,)), ((7, 3), (23,)), ((50, 3), (101,))])
def test_the_runner_finds_open_sizes_and_writes_true_ones(exported_open, shapes):
    arrays, done = run_open(exported_open, *shapes)
    assert done.returncode == 0, done.stderr
    results = [np.load(exported_open / f"output_{i}.npy") for i in range(4)]
    check_results(results, interpret(open_graph(), *arrays))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((51, 3), (200,)), "rows is 51, by axis 0 of x, and this build takes 1 to 50"),
        (((3, 3), (5,)), "past is -1, by axis 0 of y"),
        (((3, 4), (6,)), "it holds <f4 (3,4,) (rows is 3, by axis 0 of x; past is 0"),
        (((), (6,)), "input x is <f4 (rows,3,), and cannot come from x.npy: it has too few axes"),
        (((1, 3), (3,)), "the program needs 4 <= "),
    ],
)
def test_the_runner_explains_a_wrong_size(exported_open, shapes, message):
    _, done = run_open(exported_open, *shapes)
    assert done.returncode == 1 and message in done.stderr


def test_the_c_example_takes_open_sizes(exported_open):
    build_example(exported_open)
    lines = execute(
        "./main", "weights.safetensors", "2", "4", cwd=exported_open
    ).stdout.splitlines()
    assert [line.split()[1:] for line in lines] == [["2"] * 6, ["1"] * 6, ["1"] * 3, ["1"] * 4]
