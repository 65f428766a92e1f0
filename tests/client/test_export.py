import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import ziglang

from fusery.runtime.export import export
from tests.emulation import emulator, run_exported
from tests.handmade import layer, picker

X = np.float32([1, 2, 3, 4])
WEIGHTS = {"w": 10 * X, "b": 100 * X}
EXAMPLE = Path(__file__).parents[2] / "examples" / "embed_in_c" / "main.c"


def execute(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)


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
    ("built", "here"), [("x86-64-v3", "x86-64-v2"), ("x86-64-v4", "x86-64-v3")]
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
    zig = Path(ziglang.__file__).with_name("zig")
    flags = "-std=c99", "-pedantic", "-Wall", "-Werror", "-I.", "-L.", f"-Wl,-rpath,{tmp_path}"
    libraries = "-lmodel", "-lfusery_runtime"
    compiler = ["cc"] if shutil.which("cc") else [zig, "cc"]
    built = execute(*compiler, EXAMPLE, *flags, *libraries, "-o", "main", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    done = execute("./main", "weights.safetensors", cwd=tmp_path)
    assert done.stdout == f"{hostile}: 131 261 391 521\n"
    assert run_exported(artifact, binding, weights, [X], {})[0].tolist() == (131 * X).tolist()
