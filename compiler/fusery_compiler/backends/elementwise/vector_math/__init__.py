"""Our own mathematical functions, on float32 and float64 scalars and vectors.

Every one is within 4 ulp over its whole domain, with or without fused multiply-add, and a lane's
result never depends on its neighbours.
"""

from fusery_compiler.backends.elementwise.library import Algorithm
from fusery_compiler.backends.elementwise.vector_math import (
    division,
    exponentials,
    inverse_trigonometry,
    logarithms,
    powers,
    trigonometry,
)

FUNCTIONS: dict[str, Algorithm] = {
    "math.exp": exponentials.exp,
    "math.exp2": exponentials.exp2,
    "math.expm1": exponentials.expm1,
    "math.sinh": exponentials.sinh,
    "math.cosh": exponentials.cosh,
    "math.tanh": exponentials.tanh,
    "math.erf": exponentials.erf,
    "math.log": logarithms.log,
    "math.log2": logarithms.log2,
    "math.log10": logarithms.log10,
    "math.log1p": logarithms.log1p,
    "math.asinh": logarithms.asinh,
    "math.acosh": logarithms.acosh,
    "math.atanh": logarithms.atanh,
    "math.sin": trigonometry.sin,
    "math.cos": trigonometry.cos,
    "math.tan": trigonometry.tan,
    "math.asin": inverse_trigonometry.asin,
    "math.acos": inverse_trigonometry.acos,
    "math.atan": inverse_trigonometry.atan,
    "math.atan2": inverse_trigonometry.atan2,
    "math.powf": powers.power,
    "math.ipowi": powers.integer_power,
    "math.cbrt": powers.cbrt,
    "arith.remf": division.fmod,
}
