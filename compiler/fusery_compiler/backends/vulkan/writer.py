"""Writes a `gpu.func` as a compute shader.

A value is held as an array of ids, one for each lane. What a loop or a branch passes on goes
through variables, which drivers turn back into registers.

Upstream's conversion to SPIR-V will not do: it has no strided views and no wide loads, and nothing
in it keeps a driver from contracting a multiply and an add.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from mlir import ir

from fusery.graph.spec import Array
from fusery_compiler.backends.gpu import vectors
from fusery_compiler.backends.gpu.hardware import THREADS
from fusery_compiler.backends.gpu.vectors import lanes, shape_of
from fusery_compiler.backends.vulkan import memory
from fusery_compiler.backends.vulkan.memory import Local, Operand
from fusery_compiler.backends.vulkan.scalars import Scalars
from fusery_compiler.backends.vulkan.spirv import Id, Module
from fusery_compiler.backends.vulkan.threads import Threads
from fusery_compiler.backends.vulkan.words import LoopControl, Storage

Rule: TypeAlias = Callable[["Shader", Any], Sequence[Any]]  # gives the op's results
_RULES: dict[str, Rule] = {}


@dataclass(frozen=True)
class _View:
    array: Local | Operand
    offset: Id
    strides: tuple[int, ...] = (1,)


class Shader:
    """`index` is the integer type of addresses. `bound` lists the operands with descriptors."""

    def __init__(self, function: Any, blocks: int, index: str, subgroups: bool) -> None:
        self.module = module = Module(THREADS)
        self.scalars = Scalars(module, index)
        self.threads = Threads(self.scalars, subgroups)
        self.values: dict[Any, Any] = {}
        self.bound: list[int] = []
        self.zero = module.constant(0, index)
        body = function.regions[0].blocks[0]
        with module.function(module.main, module.declare("TypeVoid"), []):
            with self.threads.launch(blocks):
                operands = [self._operand(*each) for each in enumerate(body.arguments)]
                self.block(body, [_View(operand, self.zero) for operand in operands])
            module.do("Return")
        for operand in operands:
            operand.finish()
        self._write_library()

    def _operand(self, number: int, argument: Any) -> Operand:
        element = self.scalars.type_of(argument)
        nbytes = argument.type.shape[0] * memory.bytes_of(element)
        if nbytes > memory.LARGEST_BOUND_BYTES or len(self.bound) == memory.MOST_BOUND:
            return Operand(self.scalars, element, 0, self.threads.record.address(number))
        self.bound.append(number)
        return Operand(self.scalars, element, len(self.bound), None)

    def _write_library(self) -> None:
        """Writing one function may add others to the library."""
        module, called, written = self.module, self.scalars.functions, set[str]()
        while called.keys() - written:
            library = ir.Module.parse(str(self.scalars.library.emit))
            for function in library.body:
                if (name := function.sym_name.value) in written:
                    continue
                written.add(name)
                body, result = function.regions[0].blocks[0], str(function.type.results[0])
                types = [module.type(str(x.type)) for x in body.arguments]
                with module.function(called[name], module.type(result), types) as parameters:
                    (value,) = self.block(body, [lanes([x]) for x in parameters])
                    module.do("ReturnValue", value.item())

    def block(self, block: Any, arguments: Sequence[Any] = ()) -> list[Array]:
        """Write its ops. Returns what the last one passes on."""
        self.values.update(zip(block.arguments, arguments))
        *body, last = (view.operation for view in block.operations)
        for op in body:
            self.values.update(zip(op.results, _RULES.get(op.name, _elementwise)(self, op)))
        return self.all(last.operands)

    def all(self, values: Sequence[Any]) -> list[Any]:
        return [self.values[value] for value in values]

    def scalar(self, value: Any) -> Id:
        result: Id = self.values[value].item()
        return result

    def at(self, view: _View, indices: Sequence[Any]) -> _View:
        """Indices are values of the function, or numbers."""
        offset = view.offset
        for index, stride in zip(indices, view.strides):
            step = index if isinstance(index, int) else self.scalar(index)
            offset = self.scalars.sum(offset, step, stride)
        return replace(view, offset=offset)


class _Cells:
    """A variable for each lane of some values."""

    def __init__(self, shader: Shader, like: Sequence[Any]) -> None:
        self._module = module = shader.module
        self._types = [module.type(shader.scalars.type_of(value)) for value in like]
        self._shapes = [shape_of(value.type) for value in like]
        self._variables = [
            [module.variable(Storage.Function, type) for _ in range(math.prod(shape))]
            for type, shape in zip(self._types, self._shapes)
        ]

    def store(self, values: Sequence[Array]) -> None:
        for variables, value in zip(self._variables, values, strict=True):
            for variable, lane in zip(variables, value.flat):
                self._module.do("Store", variable, lane)

    def load(self) -> list[Array]:
        return [
            lanes([self._module.op("Load", type, variable) for variable in variables], shape)
            for type, shape, variables in zip(self._types, self._shapes, self._variables)
        ]


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _elementwise(shader: Shader, op: Any) -> list[Array]:
    scalars, shape = shader.scalars, shape_of(op.result.type)
    types = scalars.type_of(op.operands[len(op.operands) - 1]), scalars.type_of(op.result)
    each = list(zip(*(np.broadcast_to(x, shape).flat for x in shader.all(op.operands))))
    results = {operands: scalars.apply(op, operands, *types) for operands in dict.fromkeys(each)}
    return [lanes([results[operands] for operands in each], shape)]


@_rule("arith.constant", "vector.step")
def _constant(shader: Shader, op: Any) -> list[Array]:
    type, shape = shader.scalars.type_of(op.result), shape_of(op.result.type)
    numbers = range(*shape) if op.name == "vector.step" else vectors.numbers_of(op)
    return [lanes([shader.module.constant(number, type) for number in numbers], shape)]


@_rule("ub.poison")  # which is only ever the padding of a whole read
def _nothing(shader: Shader, op: Any) -> list[None]:
    return [None]


@_rule("arith.mului_extended")
def _long_product(shader: Shader, op: Any) -> list[Array]:
    module, type = shader.module, shader.scalars.type_of(op.results[0])
    pair = module.declare("TypeStruct", module.type(type), module.type(type))
    both = module.op("UMulExtended", pair, *map(shader.scalar, op.operands))
    return [lanes([module.op("CompositeExtract", type, both, half)]) for half in range(2)]


@_rule("func.call")
def _call(shader: Shader, op: Any) -> list[Array]:
    callee, type = shader.scalars.functions[op.attributes["callee"].value], str(op.result.type)
    return [
        lanes([shader.module.op("FunctionCall", type, callee, *map(shader.scalar, op.operands))])
    ]


def _unrolling(op: Any, begin: int | None, end: int | None) -> tuple[int, ...]:
    """A loop over private memory must be unrolled whole, if that is to stay in registers."""
    times = op.attributes["unroll"].value if "unroll" in op.attributes else math.inf
    if begin is not None and end is not None and times >= end:
        return (LoopControl.Unroll,)
    return (
        (LoopControl.PartialCount, int(times))
        if 1 < times < math.inf
        else (LoopControl.DontUnroll,)
    )


@_rule("scf.for")
def _for(shader: Shader, op: Any) -> list[Array]:
    module, body = shader.module, op.regions[0].blocks[0]
    begin, end, step, *initial = shader.all(op.operands)
    state, shader.threads.has_loops = _Cells(shader, body.arguments), True
    state.store([begin, *initial])
    known_ends = (module.integers.get(x.item()) for x in (begin, end))
    with module.loop(*_unrolling(op, *known_ends)) as go_on_if:
        index, *carried = state.load()
        go_on_if(module.op("SLessThan", "i1", index.item(), end.item()))
        carried = shader.block(body, [index, *carried])
        state.store([lanes([shader.scalars.sum(index.item(), step.item())]), *carried])
    return state.load()[1:] if initial else []


@_rule("scf.while")
def _while(shader: Shader, op: Any) -> list[Array]:
    test, body = (region.blocks[0] for region in op.regions)
    state = _Cells(shader, test.arguments)
    state.store(shader.all(op.operands))
    with shader.module.loop(LoopControl.DontUnroll) as go_on_if:
        condition, *passed = shader.block(test, state.load())
        go_on_if(condition.item())
        state.store(shader.block(body, passed))
    return passed


@_rule("scf.if")
def _if(shader: Shader, op: Any) -> list[Array]:
    results, (yes, no) = _Cells(shader, op.results), op.regions
    with shader.module.when(shader.scalar(op.operands[0])) as otherwise:
        results.store(shader.block(yes.blocks[0]))
        otherwise()
        for block in no.blocks:
            results.store(shader.block(block))
    return results.load()


@_rule("gpu.block_id", "gpu.thread_id")
def _id(shader: Shader, op: Any) -> list[Array]:
    number = shader.threads.block if op.name == "gpu.block_id" else shader.threads.id
    return [lanes([shader.scalars.convert("UConvert", number, "i32", shader.scalars.index)])]


@_rule("arith.divui")
def _quotient(shader: Shader, op: Any) -> list[Array]:
    scalars, (dividend, divisor) = shader.scalars, op.operands
    if isinstance(dividend, ir.OpResult) and dividend.owner.name == "gpu.thread_id":
        known = shader.module.integers.get(shader.scalar(divisor), 0)
        if known.bit_count() == 1:
            quotient = shader.threads.quotient(known)
            return [lanes([scalars.convert("UConvert", quotient, "i32", scalars.index)])]
    return _elementwise(shader, op)


@_rule("gpu.barrier")
def _barrier(shader: Shader, op: Any) -> list[Array]:
    shader.threads.barrier()
    return []


@_rule("gpu.shuffle")
def _shuffle(shader: Shader, op: Any) -> list[Array]:
    value, distance, _ = map(shader.scalar, op.operands)
    return [lanes([shader.threads.shuffle(value, shader.scalars.type_of(op.results[0]), distance)])]


@_rule("memref.alloc", "memref.alloca")
def _allocate(shader: Shader, op: Any) -> list[_View]:
    element, (size,) = shader.scalars.type_of(op.result), op.result.type.shape
    if op.name == "memref.alloc":
        return [_View(shader.threads.shared(element, size), shader.zero)]
    return [_View(Local(shader.module, Storage.Function, element, size), shader.zero)]


@_rule("memref.assume_alignment", "memref.cast")
def _same(shader: Shader, op: Any) -> list[_View]:
    return shader.all(op.operands)


@_rule("memref.reinterpret_cast", "memref.subview")
def _view(shader: Shader, op: Any) -> list[_View]:
    view = shader.values[op.operands[0]]
    if op.name == "memref.reinterpret_cast":
        view = _View(view.array, shader.zero)
    strides, _ = op.result.type.get_strides_and_offset()
    return [replace(shader.at(view, vectors.offsets_of(op)), strides=tuple(strides))]


@_rule("memref.load", "vector.load", "vector.transfer_read")
def _load(shader: Shader, op: Any) -> list[Array]:
    (memref, *indices), shape = op.operands, shape_of(op.result.type)
    view, loaded = shader.at(shader.values[memref], indices[: memref.type.rank]), dict[int, Id]()
    steps = vectors.lane_steps(op, view.strides, shape)
    for run in vectors.runs(steps, view.array.widest):
        loaded.update(zip(run, view.array.load(shader.scalars.sum(view.offset, run[0]), len(run))))
    return [lanes([loaded[step] for step in steps], shape)]


@_rule("memref.store", "vector.store", "vector.transfer_write")
def _store(shader: Shader, op: Any) -> list[Array]:
    value, memref, *indices = op.operands
    view = shader.at(shader.values[memref], indices[: memref.type.rank])
    steps = vectors.lane_steps(op, view.strides, shape_of(value.type))
    stored = dict(zip(steps, shader.values[value].flat))
    for run in vectors.runs(steps, view.array.widest):
        view.array.store(shader.scalars.sum(view.offset, run[0]), [stored[step] for step in run])
    return []


@_rule(*vectors.REARRANGEMENTS)
def _rearrange(shader: Shader, op: Any) -> list[Array]:
    source, *positions = shader.all(op.operands)
    if not positions:
        return [vectors.REARRANGEMENTS[op.name](op, source)]
    # A look-up in a short table of constants.
    module, (chosen, *others), wanted = shader.module, source.flat, positions[0].item()
    for number, lane in enumerate(others, 1):
        is_it = module.op("IEqual", "i1", wanted, module.constant(number, shader.scalars.index))
        chosen = module.op("Select", shader.scalars.type_of(op.result), is_it, lane, chosen)
    return [lanes([chosen])]
