"""Programs put together from LLVM IR by hand, to test the linker and the runtime on their own."""

import hashlib
from functools import cache

from fusery import runtime
from fusery.graph import Binding, Port, Spec
from fusery_compiler.driver import link
from fusery_compiler.ir.plan import Check, CompiledKernel, Launch, Location, Plan
from fusery_compiler.llvm import emit_object
from fusery_compiler.machines import machine

# What each kernel does in task %i. Its operands are %a, %b and %c.
BODIES = {
    "add": """
        %pa = getelementptr float, ptr %a, i64 %i
        %pb = getelementptr float, ptr %b, i64 %i
        %pc = getelementptr float, ptr %c, i64 %i
        %x = load float, ptr %pa
        %y = load float, ptr %pb
        %z = fadd float %x, %y
        store volatile float %z, ptr %scratch
        %kept = load volatile float, ptr %scratch
        store float %kept, ptr %pc""",
    "copy16": """
        %pa = getelementptr i16, ptr %a, i64 %i
        %pc = getelementptr i16, ptr %c, i64 %i
        %x = load i16, ptr %pa
        store i16 %x, ptr %pc""",
    "address": """
        %x = ptrtoint ptr %a to i64
        store i64 %x, ptr %c""",
    "pick": """
        %index = load i64, ptr %b
        %pa = getelementptr float, ptr %a, i64 %index
        %x = load float, ptr %pa
        store float %x, ptr %c""",
    # Sets a[1], and waits for someone else to set a[0].
    "wait": """
        %started = getelementptr i64, ptr %a, i64 1
        store volatile i64 1, ptr %started
        br label %again
    again:
        %flag = load volatile i64, ptr %a
        %set = icmp ne i64 %flag, 0
        br i1 %set, label %go, label %again
    go:""",
}
LOOP = """
define void @{symbol}(ptr %operands, ptr %scratch, i64 %begin, i64 %end) {{
entry:
    %second = getelementptr ptr, ptr %operands, i64 1
    %third = getelementptr ptr, ptr %operands, i64 2
    %a = load ptr, ptr %operands
    %b = load ptr, ptr %second
    %c = load ptr, ptr %third
    br label %task
task:
    %i = phi i64 [%begin, %entry], [%next, %latch]
    {body}
    br label %latch
latch:
    %next = add i64 %i, 1
    %more = icmp slt i64 %next, %end
    br i1 %more, label %task, label %done
done:
    ret void
}}
"""


@cache
def kernel(name, target):
    """The kernel named `body:tasks`."""
    body, tasks = name.split(":")
    symbol = "k_" + hashlib.sha256(name.encode()).hexdigest()[:12]
    code = emit_object(LOOP.format(symbol=symbol, body=BODIES[body]), machine(target))
    return CompiledKernel(symbol, code, int(tasks), scratch_bytes=4)


def at(space, index=0):
    return Location(space, index, 4)


def launch(body, tasks, a, b, c):
    return Launch(f"{body}:{tasks}", (a, b, c), (False, False, True), body)


def plan_of(inputs, outputs, run, **rest):
    fields = {"weights": (), "donated": (), "prepare": (), "constants": b""}
    fields |= {"arena_bytes": 0, "prepare_arena_bytes": 0, "prepared_bytes": 0} | rest
    steps = [step for step in (*fields["prepare"], *run) if isinstance(step, Launch)]
    kernels = {step.kernel: "" for step in steps}
    return Plan(tuple(inputs), outputs=tuple(outputs), kernels=kernels, run=tuple(run), **fields)


def build(plan, names, target="host", **nesting):
    """An artifact, and a binding that gives its slots these names."""
    artifact = link(plan, {name: kernel(name, target) for name in plan.kernels}, target)
    ports = [
        Port(name, spec, slot in plan.weights, slot)
        for slot, (name, spec) in enumerate(zip(names, plan.inputs, strict=True))
    ]
    outputs = tuple(f"output_{index}" for index in range(len(plan.outputs)))
    return artifact, Binding(tuple(ports), outputs, **nesting)


@cache
def adder(size, target="host", donated=()):
    """x + y."""
    spec = Spec((size,))
    step = launch("add", size, at("input", 0), at("input", 1), at("output"))
    return build(plan_of([spec, spec], [spec], [step], donated=donated), "xy", target)


def load_adder(size, **options):
    return runtime.load(*adder(size, **options))


@cache
def layer(size, target="host", names=("x", "w", "b")):
    """x + 3 * w + b, where 3 * w is prepared and b is read as it is."""
    spec = Spec((size,))
    x, w, b = (at("input", slot) for slot in range(3))
    plan = plan_of(
        [spec] * 3,
        [spec],
        [
            launch("add", size, x, at("prepared"), at("arena")),
            launch("add", size, at("arena"), b, at("output")),
        ],
        weights=(1, 2),
        prepare=(
            launch("add", size, w, w, at("arena")),
            launch("add", size, at("arena"), w, at("prepared")),
        ),
        arena_bytes=spec.nbytes,
        prepare_arena_bytes=spec.nbytes,
        prepared_bytes=spec.nbytes,
    )
    return build(plan, names, target)


@cache
def picker(target="host"):
    """table[index], for a table of 5."""
    index = at("input", 1)
    steps = [Check((index, index), 5, (1,)), launch("pick", 1, at("input"), index, at("output"))]
    plan = plan_of([Spec((5,)), Spec((), "int64")], [Spec(())], steps)
    return build(plan, ["table", "index"], target)
