import gc
import os
import re
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fusery import runtime, targets
from fusery.errors import ArgumentError, FormatError, IntegrityError, TargetError, VersionError
from fusery.formats.artifact import Artifact
from fusery.graph import Spec
from fusery.runtime import memory
from tests.handmade import adder, at, build, launch, layer, plan_of

X = np.float32([1, 2, 3, 4])


def mapped(path, values, offset=0):
    path.write_bytes(bytes(offset) + values.tobytes())
    return np.memmap(path, values.dtype, "r", offset)


def resident_kib(path):
    entry = Path("/proc/self/smaps").read_text().split(str(path))[1]
    return int(re.search(r"Rss: +(\d+)", entry)[1])


def test_later_changes_to_weights_do_not_reach_a_program():
    w, b = 10 * X, 100 * X
    view = b[:]
    view.flags.writeable = False  # which does not stop `b` from changing it
    run = runtime.load(*layer(4), {"w": w, "b": view})
    w[:] = b[:] = 0
    assert run(X).tolist() == (131 * X).tolist()


def test_a_weight_that_was_only_prepared_is_let_go():
    w = 10 * X
    run, alive = runtime.load(*layer(4), {"w": w, "b": X}), weakref.ref(w)
    del w
    assert alive() is None and run(X).tolist() == (32 * X).tolist()


@pytest.mark.parametrize("offset", [0, 1])
def test_mapped_weights_leave_memory_as_they_are_prepared(tmp_path, offset):
    values = np.arange(600_000, dtype="float32")
    w = mapped(tmp_path / "w", values, offset)
    assert w.sum() > 0 and resident_kib(tmp_path / "w") > 2000
    run = runtime.load(*layer(values.size), {"w": w, "b": values})
    assert resident_kib(tmp_path / "w") == 0
    assert np.array_equal(run(values), 5 * values) and np.array_equal(w, values)


def test_a_read_only_map_is_read_where_it_lies(tmp_path):
    step = launch("address", 1, at("input"), at("input"), at("output"))
    parts = build(plan_of([Spec((4,))], [Spec((), "int64")], [step], weights=(0,)), "w")
    frozen = mapped(tmp_path / "w", X)
    writeable = np.memmap(tmp_path / "w", "float32", "c")
    assert runtime.load(*parts, {"w": frozen})() == frozen.ctypes.data
    assert runtime.load(*parts, {"w": writeable})() != writeable.ctypes.data


def test_weights_can_fix_a_plain_input():
    run = runtime.load(*adder(4), {"x": X})
    assert [port.name for port in run.ports] == ["y"]
    assert run(X).tolist() == run(y=X).tolist() == [2, 4, 6, 8]
    with pytest.raises(ArgumentError, match="'x' is updated in place"):
        runtime.load(*adder(4, donated=((0, 0),)), {"x": X})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"w": X}, "no value for weight 'b'"),
        ({"w": X, "b": X, "bias": X}, "no weight 'bias'"),
        ({"w": X[:2], "b": X}, r"weight 'w': expected f32\[4\], not f32\[2\]"),
        ([X, X], "a dict by name"),
    ],
)
def test_wrong_weights_are_named(weights, message):
    with pytest.raises(ArgumentError, match=message):
        runtime.load(*layer(4), weights)


def test_saved_prepared_weights_stand_in_for_preparing(tmp_path):
    first = runtime.load(*layer(4), {"w": X, "b": X})
    for offset in 0, 3:
        saved = mapped(tmp_path / f"prepared{offset}", first.prepared, offset)
        run = runtime.load(*layer(4), {"w": 0 * X, "b": X}, saved)
        assert run(X).tolist() == (5 * X).tolist()
    with pytest.raises(ArgumentError, match="take 16 bytes, not 3"):
        runtime.load(*layer(4), {"w": X, "b": X}, b"abc")


def test_programs_loaded_together_share_what_they_prepare_alike():
    swapped = layer(4, names=("x", "b", "w"))
    first, same, other = runtime.load_all([layer(4), layer(4), swapped], {"w": X, "b": 10 * X})
    assert first.prepared is same.prepared
    assert (first(X).tolist(), other(X).tolist()) == ((14 * X).tolist(), (32 * X).tolist())


def test_each_load_gets_its_own_code_and_gives_it_back():
    def resources():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:fusery"), os.listdir("/dev/fd")

    variants = [adder(size) for size in (1, 2, 3)]
    runtime.load(*variants[0])
    before = resources()
    programs = [runtime.load(*variant) for variant in variants * 10]
    assert resources()[0] > before[0]
    for size, run in zip([1, 2, 3] * 10, programs):
        assert run(X[:size], X[:size]).tolist() == (2 * X[:size]).tolist()
    del programs, run
    assert resources() == before


def test_code_loads_where_memory_files_are_missing(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    assert runtime.load(*adder(4))(X, X).tolist() == [2, 4, 6, 8]


def test_what_this_machine_cannot_run_is_refused_before_it_is_loaded():
    artifact, binding = adder(4)
    foreign = next(name for name in targets.CPU_TARGETS if "arm" in name)
    with pytest.raises(TargetError, match="is for darwin-arm64"):
        runtime.load(artifact.replace(target=foreign, platform="darwin-arm64"), binding)
    with pytest.raises(TargetError, match="needs avx9000, which this processor lacks"):
        runtime.load(artifact.replace(cpu_features=("avx9000",)), binding)
    with pytest.raises(VersionError, match="ABI version 2"):
        runtime.load(artifact.replace(abi=2), binding)


def test_changed_code_and_names_of_another_program_are_refused():
    artifact, binding = adder(4)
    changed = {name: data + b"\0" for name, data in artifact.blobs.items()}
    with pytest.raises(IntegrityError, match="does not match its digest"):
        runtime.load(Artifact(artifact.manifest, changed), binding)
    for wrong in adder(3)[1], replace(binding, inputs=binding.inputs[:1]):
        with pytest.raises(FormatError, match="do not fit"):
            runtime.load(artifact, wrong)


@pytest.mark.parametrize("size", [0, 100, (2 << 20) + 1])
def test_allocations_are_aligned(size):
    block = memory.allocate(size)
    assert block.shape == (size,) and memory.address(block) % 64 == 0
