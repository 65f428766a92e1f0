"""The numbers that the specification of SPIR-V gives to what we use of it, under its names."""

from enum import IntEnum

MAGIC, VERSION = 0x07230203, 0x00010500  # SPIR-V 1.5, which is that of Vulkan 1.2

_RUNS_OF_OPCODES = {
    11: "ExtInstImport ExtInst",
    14: "MemoryModel EntryPoint ExecutionMode Capability",
    19: "TypeVoid TypeBool TypeInt TypeFloat TypeVector",
    28: "TypeArray TypeRuntimeArray TypeStruct",
    32: "TypePointer TypeFunction",
    41: "ConstantTrue ConstantFalse Constant",
    50: "SpecConstant",
    54: "Function FunctionParameter FunctionEnd FunctionCall",
    59: "Variable",
    61: "Load Store",
    65: "AccessChain",
    71: "Decorate MemberDecorate",
    80: "CompositeConstruct CompositeExtract",
    109: "ConvertFToU ConvertFToS ConvertSToF ConvertUToF UConvert SConvert FConvert",
    124: "Bitcast",
    127: "FNegate IAdd FAdd ISub FSub IMul FMul UDiv SDiv FDiv UMod",
    151: "UMulExtended",
    156: "IsNan",
    165: "LogicalNotEqual LogicalOr LogicalAnd LogicalNot Select IEqual INotEqual",
    172: "UGreaterThan SGreaterThan UGreaterThanEqual SGreaterThanEqual",
    176: "ULessThan SLessThan ULessThanEqual SLessThanEqual",
    180: "FOrdEqual FUnordEqual FOrdNotEqual FUnordNotEqual",
    184: "FOrdLessThan FUnordLessThan FOrdGreaterThan FUnordGreaterThan",
    188: "FOrdLessThanEqual FUnordLessThanEqual FOrdGreaterThanEqual FUnordGreaterThanEqual",
    194: "ShiftRightLogical ShiftRightArithmetic ShiftLeftLogical BitwiseOr BitwiseXor BitwiseAnd",
    224: "ControlBarrier",
    246: "LoopMerge SelectionMerge Label Branch BranchConditional",
    253: "Return ReturnValue",
    346: "GroupNonUniformShuffleXor",
}
OPCODES = {
    name: number
    for first, names in _RUNS_OF_OPCODES.items()
    for number, name in enumerate(names.split(), first)
}


class Capability(IntEnum):
    """native/vulkan/kernels.c reads these, to learn what a kernel needs of the device."""

    Shader = 1
    Float64 = 10
    Int64 = 11
    Int16 = 22
    Int8 = 39
    GroupNonUniformShuffle = 65
    StorageBuffer16BitAccess = 4433
    StorageBuffer8BitAccess = 4448
    DenormPreserve = 4464
    SignedZeroInfNanPreserve = 4466
    RoundingModeRTE = 4467
    PhysicalStorageBufferAddresses = 5347


class Model(IntEnum):
    """Of addressing, of memory and of execution."""

    Logical = 0
    GLSL450 = 1
    GLCompute = 5
    PhysicalStorageBuffer64 = 5348


class Mode(IntEnum):
    LocalSize = 17
    DenormPreserve = 4459
    SignedZeroInfNanPreserve = 4461
    RoundingModeRTE = 4462


class Storage(IntEnum):
    Input = 1
    Workgroup = 4
    Function = 7
    StorageBuffer = 12
    PhysicalStorageBuffer = 5349


class Decoration(IntEnum):
    SpecId = 1
    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    Aliased = 20
    Coherent = 23
    NonWritable = 24
    Binding = 33
    DescriptorSet = 34
    Offset = 35
    NoContraction = 42


class BuiltIn(IntEnum):
    WorkgroupId = 26
    LocalInvocationIndex = 29
    SubgroupId = 40
    SubgroupLocalInvocationId = 41


class LoopControl(IntEnum):
    Unroll = 1
    DontUnroll = 2
    PartialCount = 0x100


class MemoryAccess(IntEnum):
    Aligned = 2


class Glsl(IntEnum):
    """The instructions of GLSL.std.450."""

    RoundEven = 2
    Trunc = 3
    Floor = 8
    Ceil = 9
    Sqrt = 31
    UMin = 38
    SMin = 39
    UMax = 41
    SMax = 42
    Fma = 50
