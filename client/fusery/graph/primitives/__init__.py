"""The primitives. Each has a type rule and a NumPy evaluation; nothing broadcasts or promotes."""

from fusery.graph.primitives.assertions import Assert
from fusery.graph.primitives.boxes import Suppress
from fusery.graph.primitives.derivatives import (
    Derivative,
    Gradient,
    StopGradient,
    StraightThrough,
    Tangent,
    Watch,
)
from fusery.graph.primitives.elementwise import (
    BINARY,
    COMPARE,
    UNARY,
    Binary,
    Bitcast,
    Cast,
    Compare,
    Elementwise,
    Select,
    Unary,
)
from fusery.graph.primitives.fourier import Fourier
from fusery.graph.primitives.indexing import Gather, Scatter
from fusery.graph.primitives.leaves import Blank, Constant, Input, Iota
from fusery.graph.primitives.linalg import Factor, PseudoInverse, Solve
from fusery.graph.primitives.movement import (
    Broadcast,
    Concat,
    Reshape,
    SetSlice,
    Slice,
    Transpose,
)
from fusery.graph.primitives.pairs import Pairs
from fusery.graph.primitives.reductions import ArgSort, MatMul, Reduce, Scan, identity
from fusery.graph.primitives.results import Result
from fusery.graph.primitives.sizes import DefineSize, Require, SizeValue
from fusery.graph.primitives.windows import Conv, Pool, Windows

__all__ = [
    "BINARY",
    "COMPARE",
    "UNARY",
    "ArgSort",
    "Assert",
    "Binary",
    "Bitcast",
    "Blank",
    "Broadcast",
    "Cast",
    "Compare",
    "Concat",
    "Constant",
    "Conv",
    "DefineSize",
    "Derivative",
    "Elementwise",
    "Factor",
    "Fourier",
    "Gather",
    "Gradient",
    "Input",
    "Iota",
    "MatMul",
    "Pairs",
    "Pool",
    "PseudoInverse",
    "Reduce",
    "Require",
    "Reshape",
    "Result",
    "Scan",
    "Scatter",
    "Select",
    "SetSlice",
    "SizeValue",
    "Slice",
    "Solve",
    "StopGradient",
    "StraightThrough",
    "Suppress",
    "Tangent",
    "Transpose",
    "Unary",
    "Watch",
    "Windows",
    "identity",
]
