"""A thread's place in a launch, and how it waits for the others and trades values with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from fusery_compiler.backends.gpu.hardware import THREADS, steps
from fusery_compiler.backends.vulkan.memory import Local, Record, bytes_of
from fusery_compiler.backends.vulkan.scalars import Scalars
from fusery_compiler.backends.vulkan.spirv import Id
from fusery_compiler.backends.vulkan.words import (
    BuiltIn,
    Capability,
    Decoration,
    LoopControl,
    Storage,
)

MOST_GROUPS = 65_535  # what Vulkan promises along each axis of a launch
_SUBGROUP_SIZE, _CAPS_LOOPS = range(2)  # the `settings` of native/vulkan/driver.h
_WORKGROUP, _SUBGROUP = 2, 3  # scopes
_ALL_MEMORY = 0x8 | 0x40 | 0x100  # acquire and release, in buffers and in shared memory


def grid_of(blocks: int) -> tuple[int, int]:
    """The columns and rows of a launch, which may have a few blocks to spare."""
    rows = max(steps(blocks, MOST_GROUPS), 1)
    return steps(blocks, rows), rows


class Threads:
    """With `subgroups`, the code needs a device that has shuffles, and that fills its subgroups."""

    def __init__(self, scalars: Scalars, subgroups: bool) -> None:
        self._scalars, self._module, self._subgroups = scalars, scalars.module, subgroups
        self.record = Record(self._module)
        self.shared_bytes = 0
        self.suits_subgroups = self.has_loops = False

    def _built_in(self, which: BuiltIn, lanes: int = 1) -> Id:
        module = self._module
        variable = module.variable(Storage.Input, type := module.type("i32", lanes))
        module.decorate(variable, Decoration.BuiltIn, which)
        return module.op("Load", type, variable)

    @contextmanager
    def launch(self, blocks: int) -> Iterator[None]:
        """Around the kernel's body, in which `block` and `id` are this thread's, as i32."""
        module, (columns, rows) = self._module, grid_of(blocks)
        group = self._built_in(BuiltIn.WorkgroupId, 3)
        x, y, zero = (module.op("CompositeExtract", "i32", group, axis) for axis in range(3))
        self.block = x
        if rows > 1:
            above = module.op("IMul", "i32", y, module.constant(columns))
            self.block = module.op("IAdd", "i32", above, x)
        if self._subgroups:  # nothing says that a subgroup has consecutive local indices
            module.capabilities.add(Capability.GroupNonUniformShuffle)
            self._subgroup_size = module.setting(_SUBGROUP_SIZE)
            places = BuiltIn.SubgroupLocalInvocationId, BuiltIn.SubgroupId
            lane, subgroup = map(self._built_in, places)
            self._first_id = module.op("IMul", "i32", subgroup, self._subgroup_size)
            self.id = module.op("IAdd", "i32", self._first_id, lane)
        else:
            self.id = self._built_in(BuiltIn.LocalInvocationIndex)
        if columns * rows == blocks:
            yield
        else:
            with module.when(module.op("ULessThan", "i1", self.block, module.constant(blocks))):
                yield
        if self.has_loops:
            self._check_loops(zero)

    def _check_loops(self, zero: Id) -> None:
        """After 65,535 turns in all, llvmpipe silently ends each of a thread's loops after one.

        So count to two, from a `zero` that the driver cannot know.
        """
        module = self._module
        nothing, one, two = map(module.constant, range(3))
        with module.when(module.op("INotEqual", "i1", module.setting(_CAPS_LOOPS), nothing)):
            count = module.variable(Storage.Function, module.type("i32"))
            module.do("Store", count, zero)
            with module.loop(LoopControl.DontUnroll) as go_on_if:
                so_far = module.op("Load", "i32", count)
                go_on_if(module.op("ULessThan", "i1", so_far, two))
                module.do("Store", count, module.op("IAdd", "i32", so_far, one))
            with module.when(module.op("ULessThan", "i1", module.op("Load", "i32", count), two)):
                self.record.note_cut_short()

    def quotient(self, divisor: int) -> Id:
        """`id // divisor`, for a power of two. A driver sees where a whole subgroup has the same,
        and then loads once for all its threads what they would each have fetched."""
        self.suits_subgroups = True
        module, dividend, size = self._module, self.id, self._module.constant(divisor)
        if self._subgroups:
            is_same = module.op("ULessThanEqual", "i1", self._subgroup_size, size)
            dividend = module.op("Select", "i32", is_same, self._first_id, self.id)
        return module.op("UDiv", "i32", dividend, size)

    def shared(self, element: str, size: int) -> Local:
        self.shared_bytes += size * bytes_of(element)
        return Local(self._module, Storage.Workgroup, element, size)

    def barrier(self) -> None:
        operands = map(self._module.constant, (_WORKGROUP, _WORKGROUP, _ALL_MEMORY))
        self._module.do("ControlBarrier", *operands)

    def shuffle(self, value: Id, type: str, distance: Id) -> Id:
        """The value of the thread whose id differs in the bits of `distance`. All must come here.

        It travels as words, which every subgroup can exchange.
        """
        self.suits_subgroups = True
        module, convert = self._module, self._scalars.convert
        if type == "i1" or bytes_of(type) <= 4:
            how = "Bitcast" if type == "f32" else "UConvert"
            word = self._exchange(convert(how, value, type, "i32"), distance)
            return convert(how, word, "i32", type)
        pair = module.op("Bitcast", module.type("i32", 2), value)
        words = [module.op("CompositeExtract", "i32", pair, i) for i in range(2)]
        words = [self._exchange(word, distance) for word in words]
        return module.op(
            "Bitcast", type, module.op("CompositeConstruct", module.type("i32", 2), *words)
        )

    def _exchange(self, word: Id, distance: Id) -> Id:
        if not self._subgroups:
            return self._by_memory(word, distance)
        module = self._module
        result = module.variable(Storage.Function, module.type("i32"))
        with module.when(module.op("ULessThan", "i1", distance, self._subgroup_size)) as otherwise:
            operands = module.constant(_SUBGROUP), word, distance
            module.do("Store", result, module.op("GroupNonUniformShuffleXor", "i32", *operands))
            otherwise()
            module.do("Store", result, self._by_memory(word, distance))
        return module.op("Load", "i32", result)

    @cached_property
    def _slots(self) -> Local:
        return self.shared("i32", THREADS)

    def _by_memory(self, word: Id, distance: Id) -> Id:
        self._slots.store(self.id, [word])
        self.barrier()
        (other,) = self._slots.load(self._module.op("BitwiseXor", "i32", self.id, distance))
        self.barrier()
        return other
