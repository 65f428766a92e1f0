"""A kernel's arrays: its own, its block's, and its operands.

An operand is bound to a descriptor. One that is too large for that on some device, or one too many,
is reached by its address, which the runtime writes in the launch's record.
"""

from collections.abc import Sequence
from functools import cached_property

from fusery_compiler.backends.gpu.hardware import VECTOR_BYTES
from fusery_compiler.backends.vulkan.scalars import Scalars
from fusery_compiler.backends.vulkan.spirv import DTYPES, Id, Module
from fusery_compiler.backends.vulkan.words import Capability, Decoration, MemoryAccess, Storage

LARGEST_BOUND_BYTES = 2**27  # what Vulkan promises of maxStorageBufferRange
MOST_BOUND = 23  # with the record, as many storage buffers as the least of common GPUs has
_NARROW_ACCESS = {1: Capability.StorageBuffer8BitAccess, 2: Capability.StorageBuffer16BitAccess}


def bytes_of(type: str) -> int:
    return DTYPES[type].itemsize


def _bound(module: Module, block: Id, binding: int) -> Id:
    variable = module.variable(Storage.StorageBuffer, block)
    module.decorate(variable, Decoration.DescriptorSet, 0)
    module.decorate(variable, Decoration.Binding, binding)
    return variable


class Record:
    """Binding 0, the `record` of native/vulkan/driver.h."""

    def __init__(self, module: Module) -> None:
        self._module, self._address = module, module.type("i32", 2)

    @cached_property
    def _variable(self) -> Id:
        members = [(0, self._module.type("i32")), (8, self._address)]
        return _bound(self._module, self._module.block(members, stride=8), 0)

    def _place(self, type: Id, *path: int) -> Id:
        module, variable = self._module, self._variable
        pointer = module.pointer(Storage.StorageBuffer, type)
        return module.op("AccessChain", pointer, variable, *map(module.constant, path))

    def address(self, operand: int) -> Id:
        self._module.capabilities.add(Capability.PhysicalStorageBufferAddresses)
        return self._module.op("Load", self._address, self._place(self._address, 1, operand))

    def note_cut_short(self) -> None:
        module = self._module
        module.do("Store", self._place(module.type("i32"), 0), module.constant(1))


class Local:
    """An array of a thread or of a block. Drivers join adjacent accesses to it themselves."""

    widest = 1

    def __init__(self, module: Module, storage: Storage, element: str, size: int) -> None:
        self._module, self._element = module, module.type(element)
        array = module.declare("TypeArray", self._element, module.constant(max(size, 1)))
        self._variable = module.variable(storage, array)
        self._pointer = module.pointer(storage, self._element)

    def _place(self, at: Id) -> Id:
        return self._module.op("AccessChain", self._pointer, self._variable, at)

    def load(self, at: Id, count: int = 1) -> list[Id]:
        return [self._module.op("Load", self._element, self._place(at))]

    def store(self, at: Id, values: Sequence[Id]) -> None:
        self._module.do("Store", self._place(at), *values)


class Operand:
    """It is declared once for each width of access. Narrow lanes travel together in words."""

    def __init__(self, scalars: Scalars, element: str, binding: int, address: Id | None) -> None:
        self._scalars, self._module, self._element = scalars, scalars.module, element
        self._binding, self._address = binding, address
        self._storage = Storage.PhysicalStorageBuffer if address else Storage.StorageBuffer
        self.widest = VECTOR_BYTES // bytes_of(element)
        self._blocks: dict[int, Id] = {}  # by the elements in an access, as are the variables
        self._variables: dict[int, Id] = {}
        self._is_read = self._is_written = False

    def _unit(self, count: int) -> tuple[str, int]:
        """What moves `count` elements: a type, and how many of that."""
        nbytes = count * bytes_of(self._element)
        type = self._element if bytes_of(self._element) >= 4 else f"i{8 * min(nbytes, 4)}"
        return type, nbytes // bytes_of(type)

    def _declare(self, count: int, unit: Id) -> None:
        module, nbytes = self._module, count * bytes_of(self._element)
        module.capabilities.update(filter(None, [_NARROW_ACCESS.get(nbytes)]))
        self._blocks[count] = block = module.block([(0, unit)], nbytes)
        if not self._address:
            self._variables[count] = _bound(module, block, self._binding)
            module.decorate(self._variables[count], Decoration.Aliased)  # as operands may be

    def _place(self, at: Id, count: int) -> tuple[Id, tuple[int, ...]]:
        """A pointer to `count` elements, and the flags of an access through it."""
        module, unit = self._module, self._module.type(*self._unit(count))
        if count not in self._blocks:
            self._declare(count, unit)
        if count > 1:
            shift = module.constant(count.bit_length() - 1)
            at = module.op("ShiftRightLogical", self._scalars.index, at, shift)
        flags: tuple[int, ...] = ()
        if self._address:
            whole = module.pointer(self._storage, self._blocks[count])
            start = module.op("Bitcast", whole, self._address)
            flags = MemoryAccess.Aligned, count * bytes_of(self._element)
        else:
            start = self._variables[count]
        pointer = module.pointer(self._storage, unit)
        return module.op("AccessChain", pointer, start, module.constant(0), at), flags

    def load(self, at: Id, count: int) -> list[Id]:
        self._is_read = True
        module, (type, lanes) = self._module, self._unit(count)
        place, flags = self._place(at, count)
        parts = [module.op("Load", module.type(type, lanes), place, *flags)]
        if lanes > 1:
            parts = [module.op("CompositeExtract", type, *parts, i) for i in range(lanes)]
        if lanes == count:
            return parts
        return [
            module.op("UConvert", self._element, module.op("ShiftRightLogical", type, word, shift))
            for word in parts
            for shift in self._shifts(type)
        ]

    def store(self, at: Id, values: Sequence[Id]) -> None:
        self._is_written = True
        module, (type, lanes) = self._module, self._unit(len(values))
        if lanes < len(values):
            each = len(values) // lanes
            parts = [self._word(type, values[i * each : (i + 1) * each]) for i in range(lanes)]
        else:
            parts = list(values)
        if lanes > 1:
            parts = [module.op("CompositeConstruct", module.type(type, lanes), *parts)]
        place, flags = self._place(at, len(values))
        module.do("Store", place, *parts, *flags)

    def _shifts(self, word: str) -> list[Id]:
        bits = range(0, 8 * bytes_of(word), 8 * bytes_of(self._element))
        return [self._module.constant(shift) for shift in bits]

    def _word(self, type: str, values: Sequence[Id]) -> Id:
        module = self._module
        word, *others = (
            module.op("ShiftLeftLogical", type, module.op("UConvert", type, value), shift)
            for value, shift in zip(values, self._shifts(type))
        )
        for other in others:
            word = module.op("BitwiseOr", type, word, other)
        return word

    def finish(self) -> None:
        """Say how it was used. What one stage writes, other threads of the block may read."""
        for block in self._blocks.values():
            if not self._is_written:
                self._module.decorate(block, Decoration.NonWritable, member=0)
            elif self._is_read:
                self._module.decorate(block, Decoration.Coherent, member=0)
