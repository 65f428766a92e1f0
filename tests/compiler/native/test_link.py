import ctypes
import mmap
import re
import shutil
import struct
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mlir import ir

import fusery as fy
from fusery import runtime, targets
from fusery.errors import CompileError
from fusery.formats.artifact import Manifest
from fusery.graph import Spec
from fusery.options import Options
from fusery.tuning.bench import Bench
from fusery_compiler import driver, native, toolchain
from fusery_compiler.driver import link
from fusery_compiler.ir import dialect, plan_format, reference
from fusery_compiler.ir.context import mlir_context
from fusery_compiler.ir.plan import Check, CompiledKernel, Location
from fusery_compiler.link import jit
from fusery_compiler.llvm import emit_object
from fusery_compiler.machines import machine
from tests import compiling
from tests.compiling import BASE_TARGETS
from tests.handmade import at, build, kernel, launch, layer, plan_of

SPEC = Spec((4,))
X = np.float32([1, 2, 3, 4])
AWKWARD = """
define internal <16 x float> @twice(<16 x float> %x) {
    %y = fadd <16 x float> %x, %x
    ret <16 x float> %y
}
define void @kernel(ptr %operands, ptr %scratch, i64 %begin, i64 %end) {
entry:
    %frame = alloca [100000 x i8]
    store volatile ptr %frame, ptr %scratch
    %x = load <16 x float>, ptr %operands, align 4
    %y = call <16 x float> @twice(<16 x float> %x)
    store <16 x float> %y, ptr %operands, align 4
    br label %clear
clear:
    %i = phi i64 [0, %entry], [%next, %clear]
    %byte = getelementptr inbounds i8, ptr %scratch, i64 %i
    store i8 0, ptr %byte
    %next = add nuw nsw i64 %i, 1
    %more = icmp slt i64 %next, %end
    br i1 %more, label %clear, label %done
done:
    ret void
}
"""


def one_launch():
    return plan_of([SPEC], [SPEC], [launch("add", 4, at("input"), at("input"), at("output"))])


@pytest.mark.parametrize(
    ("target", "register"),
    list(zip(BASE_TARGETS, [".4s", ".4s", "%xmm", "%ymm", "%zmm"], strict=True)),
)
def test_objects_use_the_widest_registers_and_call_nothing(target, register):
    seen = {}
    code = emit_object(AWKWARD, machine(target), seen.__setitem__)
    assert code == emit_object(AWKWARD, machine(target))
    assert register in seen["assembly"] and "twice" not in seen["llvm"]
    assert not re.search(r"\b(callq|blr?)\b|memset|bzero", seen["assembly"])


def test_faulty_code_is_a_compile_error():
    with pytest.raises(CompileError, match="LLVM rejected"):
        emit_object("define void @f() {\n}", machine("host"))
    text = "declare void @sinf()\ndefine void @k() {\n call void @sinf()\n ret void\n}"
    importing = CompiledKernel("k", emit_object(text, machine("host")), 1, 0)
    with pytest.raises(CompileError, match="undefined symbol: sinf"):
        link(one_launch(), {"add:4": importing}, "host")
    with mlir_context(), pytest.raises(CompileError, match=r"LLVM rejected.*func\.func"):
        emit_object(ir.Module.parse("func.func @f() { return }"), machine("host"))


def test_a_kernels_code_does_not_depend_on_those_compiled_before_it():
    def softmax(x):
        e = np.exp(x @ x.T)
        return e / e.sum(0)

    sources = list(compiling.plan_of(fy.trace(softmax, Spec((40, 24)))).kernels.values())

    def codes(order):
        return {x: driver.compile_kernel(x, "host", Options()).code for x in order}

    with ThreadPoolExecutor(1) as new_thread:  # which has contexts of its own
        assert codes(sources) == new_thread.submit(codes, sources[::-1]).result()


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_the_jit_links_objects_that_lie_far_apart():
    libc, size = ctypes.CDLL(None), 3 * 2**30
    libc.mmap.restype = ctypes.c_void_p

    def reserve(length):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        return libc.mmap(None, ctypes.c_size_t(length), 0, flags, -1, ctypes.c_long(0)), length

    def release(start, length):
        libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(length))

    source = next(iter(compiling.plan_of(fy.trace(np.negative, SPEC)).kernels.values()))
    plan = jit.plan_of(dialect.read(source), source)
    compiled = compiling.compile_kernel(source, "host", Options())
    driver.link_in_process(plan, compiled, "host")
    # Fill every gap, and then open some that each take only one object.
    wide, gap = reserve(64 * size), 3 * mmap.PAGESIZE
    fillers = [reserve(mmap.PAGESIZE)]
    while fillers[-1][0] > wide[0]:
        fillers.append(reserve(mmap.PAGESIZE))
    for index in range(1, 64):
        release(wide[0] + index * size, gap)
    program = driver.link_in_process(plan, compiled, "host")
    Bench(reference.sample_of(dialect.read(source), [])).check(program)
    for mapping in fillers:
        release(*mapping)


def test_thousands_of_steps_run_in_order_with_their_constants():
    constants = bytes(64) + X.tobytes()
    x = Location("constant", 64, 16)
    first = launch("add", 4, at("input"), x, at("output"))
    rest = [launch("add", 4, at("output"), x, at("output"))] * 4999
    plan = plan_of([SPEC], [SPEC], [first, *rest], constants=constants)
    assert runtime.load(*build(plan, "x"))(X).tolist() == (5001 * X).tolist()


@pytest.mark.parametrize(
    "target",
    [
        "x86-64-v3",
        *(
            pytest.param(target, marks=pytest.mark.slow)
            for target in ("aarch64", "arm64-macos", "x86-64-v3-windows")
        ),
    ],
)
def test_rebuilding_from_nothing_in_another_place_gives_the_same_bytes(
    target, tmp_path, monkeypatch
):
    first, _ = layer(4, target)
    monkeypatch.setattr(native, "SOURCES", shutil.copytree(native.SOURCES, tmp_path / "sources"))
    monkeypatch.setattr(native, "parts", native.build)
    kernel.cache_clear()
    second, _ = layer.__wrapped__(4, target)
    assert second.manifest.to_bytes() == first.manifest.to_bytes()
    assert second.blobs == first.blobs
    assert len(first.blob("runner")) < 100_000


def test_libraries_are_of_their_platform():
    for target, processor in ("x86-64-v2", 62), ("aarch64", 183):
        artifact, _ = layer(4, target)
        for role in "library", "runtime", "runner":
            assert struct.unpack_from("<4s14xH", artifact.blob(role)) == (b"\x7fELF", processor)
            versions = re.findall(rb"GLIBC_2\.(\d+)", artifact.blob(role))
            assert max(map(int, versions), default=0) <= 17
        assert b"libc.so" not in artifact.blob("library")
    library = layer(4, "arm64-macos")[0].blob("library")
    assert struct.unpack_from("<II4xI", library) == (0xFEEDFACF, 0x0100000C, 6)  # an arm64 dylib
    assert b"\xfa\xde\x0c\xc0" in library  # signed, as macOS requires


def test_the_built_runtime_is_kept_on_disk_and_heals(tmp_path, monkeypatch):
    platform = targets.this_platform()
    real, builds = native.parts(platform), []
    monkeypatch.setattr(native, "build", lambda name: builds.append(name) or real)
    (tmp_path / "not a folder").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "not a folder"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    in_a_new_process = native.parts.__wrapped__
    assert in_a_new_process(platform) == in_a_new_process(platform) == real and len(builds) == 1
    (path,) = tmp_path.glob("*/*.zip")
    path.write_bytes(path.read_bytes().replace(b"FUSERY_OK", b"FUSERY_KO"))
    assert in_a_new_process(platform) == in_a_new_process(platform) == real and len(builds) == 2


def test_plans_kernels_and_manifests_survive_json():
    index = at("arena", 64)
    steps = [Check((index, index), 5, (0,)), *one_launch().run]
    plan = plan_of([SPEC], [SPEC], steps, constants=b"\xff\0", donated=((0, 0),), arena_bytes=128)
    assert plan_format.decode_plan(plan_format.encode_plan(plan)) == plan
    compiled = kernel("add:4", "host")
    assert plan_format.decode_kernel(plan_format.encode_kernel(compiled)) == compiled
    manifest = build(plan, "x")[0].manifest
    assert Manifest.from_bytes(manifest.to_bytes()) == manifest


def test_the_toolchain_digest_follows_the_source_and_not_its_place(tmp_path):
    copy = shutil.copytree(native.SOURCES, tmp_path / "copy")
    assert toolchain.source_digest(copy) == toolchain.source_digest(native.SOURCES)
    (copy / "pool.c").write_text("")
    assert toolchain.source_digest(copy) != toolchain.source_digest(native.SOURCES)
